"""mmdet's CocoMetric, mended. `GVTRunner` takes it wherever a config names that one."""

from __future__ import annotations

from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log
from mmengine.registry import METRICS

COCO_CAP = 100  # detections of one class in one image, beyond which COCO's mAP does not look
NAME = 'GVTCocoMetric'
SUMMARY = "COCO's summary:"
_ITEMS = ('mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l')
_BY_CLASS = '_precision'  # follows a class's name, in the key of its AP


@METRICS.register_module(name=[NAME, 'CrowdedCocoMetric'])  # a saved config may have either
def coco_metric(most: int | None = None, **settings: Any) -> BaseMetric:
    """A model that finds nothing scores 0, and a class's mask AP does not replace its box AP.

    Args:
        most: Every AP counts up to so many detections. pycocotools fixes its mAP at 100.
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
            with redirect_stdout(StringIO()) as printed:
                for self.metrics in [[kind] for kind in kinds] if self.classwise else [kinds]:  # noqa: B020
                    scores.update(self._scores(results, both='bbox' in kinds))
            self.metrics = kinds
            print_log(f'{SUMMARY}\n{printed.getvalue().rstrip()}', 'current')
            return scores

        def _sort_categories(self, results: list) -> None:
            """pycocotools scores classes in the order of their ids, and mmdet would name them in the model's."""
            if self._coco_api is not None:
                own = self._coco_api.get_cat_ids(cat_names=self.dataset_meta['classes'])
                self.cat_ids = sorted(own)
                for _, found in results:
                    found['labels'] = np.searchsorted(self.cat_ids, own)[found['labels']]

        def _scores(self, results: list, both: bool) -> dict[str, float]:
            kinds = [kind for kind in self.metrics if kind in ('bbox', 'segm')]
            if kinds and not self.format_only and not any(len(found['labels']) for _, found in results):
                self.format_only = True  # it still writes any files that were asked for
                super().compute_metrics(results)
                self.format_only = False
                return {f'{kind}_{item}': 0.0 for kind in kinds for item in self.metric_items or _ITEMS}
            scores = super().compute_metrics(results)
            by_class = [key for key in scores if key.endswith(_BY_CLASS)]
            if most and by_class:
                scores[f'{kinds[0]}_mAP'] = round(float(np.nanmean([scores[key] for key in by_class])), 3)
            if both and kinds == ['segm']:
                masks = {f'{key[: -len(_BY_CLASS)]}_segm{_BY_CLASS}': scores[key] for key in by_class}
                return {**masks, **{key: value for key, value in scores.items() if key not in by_class}}
            return scores

    caps = dict(classwise=True, proposal_nums=(COCO_CAP, (COCO_CAP + most) // 2, most)) if most else {}
    return GVTCocoMetric(**{**settings, **caps})
