"""mmdet's CocoMetric, with its faults corrected. It replaces that metric unless `substitutions.coco_metric` is off."""

from __future__ import annotations

import re
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric
from mmengine.logging import MessageHub, print_log
from mmengine.registry import METRICS

from . import compat
from .terminal import log_file_only

COCO_MAX_DETS = 100  # detections of one class in one image, beyond which COCO's mAP does not look
NAME = 'GVTCocoMetric'
_ITEMS = ('mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l')
_MAP_AT_100 = re.compile(r'.*\(AP\).*0\.50:0\.95 \| area= +all \| maxDets=100 .*\n')  # a line that ignores max_dets
_BY_CLASS = '_precision'  # follows a class's name, in the key of its AP


@METRICS.register_module(name=NAME)
def coco_metric(max_dets: int | None = None, **settings: Any) -> BaseMetric:
    """Builds a CocoMetric in which finding nothing scores 0, and a class's mask AP does not replace its box AP.

    Args:
        max_dets: The detections for each image that every AP counts. pycocotools always counts 100 for its mAP.
        settings: Those of mmdet's CocoMetric.
    """
    from mmdet.evaluation import CocoMetric

    class GVTCocoMetric(CocoMetric):
        metrics: list[str]
        format_only: bool
        cat_ids: list[int] | None

        def compute_metrics(self, results: list) -> dict[str, float]:
            self._sort_categories(results)
            kinds, scores = self.metrics, {}
            is_training = 'max_iters' in MessageHub.get_current_instance().runtime_info
            with log_file_only() if is_training else nullcontext():  # a run shows one line for each validation
                with redirect_stdout(StringIO()) as printed:
                    for self.metrics in [[kind] for kind in kinds] if self.classwise else [kinds]:  # noqa: B020
                        scores.update(self._scores(results, has_boxes='bbox' in kinds))
                summary = _MAP_AT_100.sub('', printed.getvalue()) if max_dets else printed.getvalue()
                print_log(f"COCO's summary:\n{summary.rstrip()}", 'current')
            self.metrics = kinds
            return scores

        def _sort_categories(self, results: list) -> None:
            """Renumbers the labels by category id. pycocotools uses that order, and mmdet would misname the classes."""
            if (coco := compat.ground_truth_of(self)) is not None:
                model_ids = coco.get_cat_ids(cat_names=self.dataset_meta['classes'])
                self.cat_ids = sorted(model_ids)
                for _, prediction in results:
                    prediction['labels'] = np.searchsorted(self.cat_ids, model_ids)[prediction['labels']]

        def _scores(self, results: list, has_boxes: bool) -> dict[str, float]:
            kinds = [kind for kind in self.metrics if kind in ('bbox', 'segm')]
            if kinds and not self.format_only and not any(len(prediction['labels']) for _, prediction in results):
                self.format_only = True  # it still writes any files that were asked for
                super().compute_metrics(results)
                self.format_only = False
                return {f'{kind}_{item}': 0.0 for kind in kinds for item in self.metric_items or _ITEMS}
            scores = super().compute_metrics(results)
            by_class = [key for key in scores if key.endswith(_BY_CLASS)]
            if max_dets and by_class:
                scores[f'{kinds[0]}_mAP'] = round(float(np.nanmean([scores[key] for key in by_class])), 3)
            if has_boxes and kinds == ['segm']:
                masks = {f'{key[: -len(_BY_CLASS)]}_segm{_BY_CLASS}': scores[key] for key in by_class}
                return {**masks, **{key: value for key, value in scores.items() if key not in by_class}}
            return scores

    caps = (
        dict(classwise=True, proposal_nums=(COCO_MAX_DETS, (COCO_MAX_DETS + max_dets) // 2, max_dets))
        if max_dets
        else {}
    )
    if settings.get('iou_thrs') is not None:  # pycocotools fails on a list under NumPy 2
        settings['iou_thrs'] = np.atleast_1d(settings['iou_thrs'])
    return GVTCocoMetric(**{**settings, **caps})
