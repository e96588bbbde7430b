"""mmdet's CocoMetric, faster and with its faults corrected. `substitutions.coco_metric` puts it in that one's place."""

from __future__ import annotations

import logging
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from typing import Any, Sequence

import numpy as np
import torch
from mmengine.evaluator import BaseMetric
from mmengine.logging import MessageHub, print_log
from mmengine.registry import METRICS

from . import coco_evaluation, compat
from .terminal import log_file_only

COCO_MAX_DETS = 100  # detections of one class in one image, beyond which COCO's mAP does not look
NAME = 'GVTCocoMetric'
_AP_ITEMS = ('mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l')
_AR_ITEMS = ('AR@100', 'AR@300', 'AR@1000', 'AR_s@1000', 'AR_m@1000', 'AR_l@1000')
_ITEMS = _AP_ITEMS + _AR_ITEMS  # mmdet's names for `COCOeval.stats`
_ID_ZERO = 'pycocotools counts a match with the annotation of id 0 as a miss. Number the annotations from 1.'
_NOTHING: dict[str, list] = dict(labels=[], bboxes=[], scores=[])


def _with_encoded_masks(sample: dict) -> dict:
    found = sample['pred_instances']
    masks = found.get('masks')
    if not isinstance(masks, torch.Tensor) or masks.dtype != torch.bool:
        return sample
    encoded = [coco_evaluation.encode_mask(mask) for mask in masks.cpu().numpy()]
    return {**sample, 'pred_instances': {**found, 'masks': encoded}}


def _detections(predictions: Sequence[dict], category_ids: Sequence[int], kind: str) -> list[dict]:
    """Returns the entries of a COCO results file. Masks come without boxes, so that their own areas count."""
    detections = []
    for found in (each for each in predictions if len(each['labels'])):
        if kind != 'segm':
            boxes = found['bboxes'].astype(np.float64)
            key, shapes, scores = (
                'bbox',
                np.hstack([boxes[:, :2], boxes[:, 2:4] - boxes[:, :2]]).tolist(),
                found['scores'],
            )
        elif 'masks' in found:
            key, shapes, scores = 'segmentation', found['masks'], found.get('mask_scores', found['scores'])
        else:
            raise KeyError("The metric includes 'segm', but the model predicts no masks")
        detections += [
            {'image_id': found['img_id'], 'category_id': category_ids[label], 'score': score, key: shape}
            for label, score, shape in zip(found['labels'].tolist(), scores.tolist(), shapes)
        ]
    return detections


def _mean(precision: np.ndarray, default: float = np.nan) -> float:
    """Averages the measured precisions. COCO marks those of a class with no objects as -1."""
    return precision[precision > -1].mean() if (precision > -1).any() else default


def _class_aps(evaluation: Any) -> np.ndarray:
    """Returns each category's `_AP_ITEMS`, at the highest cap on detections."""
    thresholds, rows = evaluation.params.iouThrs, []
    for precision in np.moveaxis(evaluation.eval['precision'][..., -1], 2, 0):  # threshold, recall, area
        at_iou = [precision[np.isclose(thresholds, iou), :, 0] for iou in (0.5, 0.75)]
        by_area = np.moveaxis(precision, 2, 0)
        rows.append([_mean(each) for each in (by_area[0], *at_iou, *by_area[1:])])
    return np.round(rows, 3)


@METRICS.register_module(name=NAME)
def coco_metric(max_dets: int | None = None, **settings: Any) -> BaseMetric:
    """Builds a CocoMetric that scores with hotcoco, if that is installed.

    Unlike in mmdet's, finding nothing scores 0, a class's mask AP does not replace its box AP, and classes get their
    own APs in whatever order the annotation file lists them.

    Args:
        max_dets: The detections for each image that every AP counts. pycocotools always counts 100 for its mAP.
        settings: Those of mmdet's CocoMetric.
    """
    from mmdet.datasets import api_wrappers
    from mmdet.evaluation import CocoMetric
    from terminaltables import AsciiTable

    class GVTCocoMetric(CocoMetric):
        metrics: list[str]

        def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
            super().process(data_batch, [_with_encoded_masks(sample) for sample in data_samples])

        def compute_metrics(self, results: list) -> dict[str, float]:
            is_training = 'max_iters' in MessageHub.get_current_instance().runtime_info
            with log_file_only() if is_training else nullcontext():  # a run shows one line for each validation
                with redirect_stdout(StringIO()):
                    scores = self._prepare(results)
                for kind in self.metrics:
                    if kind != 'proposal_fast' and not self.format_only:
                        scores.update(self._scores(kind, [prediction for _, prediction in results]))
            return scores

        def _prepare(self, results: list) -> dict[str, float]:
            """Has mmdet gather the labels, write any files that were asked for, and score `proposal_fast`."""
            kinds, self.metrics = self.metrics, [kind for kind in self.metrics if kind == 'proposal_fast']
            if self.outfile_prefix is None and not self.metrics:  # it would dump the predictions in vain
                results = [(labels, _NOTHING) for labels, _ in results]
            try:
                return dict(super().compute_metrics(results))
            finally:
                self.metrics = kinds

        def _scores(self, kind: str, predictions: list[dict]) -> dict[str, float]:
            prefix, items = ('', _AR_ITEMS) if kind == 'proposal' else (f'{kind}_', _AP_ITEMS)
            items = items if self.metric_items is None else self.metric_items
            if not (detections := _detections(predictions, self.cat_ids, kind)):
                return {prefix + item: 0.0 for item in items}
            evaluation = self._evaluate(kind, detections)
            with redirect_stdout(StringIO()) as printed:
                evaluation.summarize()
            stats, lines = dict(zip(_ITEMS, evaluation.stats)), printed.getvalue().splitlines()
            if max_dets:  # pycocotools' first figure ignores the cap
                stats['mAP'], lines = _mean(evaluation.eval['precision'][..., 0, -1], -1), lines[1:]
            print_log('\n'.join([f"COCO's summary of {kind}:", *lines]), 'current')
            if kind == 'proposal':
                return {item: round(float(stats[item]), 3) for item in items}  # mmdet rounds these as Python does
            scores = self._scores_by_class(kind, evaluation) if self.classwise else {}
            print_log(f'{kind}_mAP_copypaste: ' + ' '.join(f'{stats[item]:.3f}' for item in _AP_ITEMS), 'current')
            return {**scores, **{prefix + item: float(np.round(stats[item], 3)) for item in items}}

        def _evaluate(self, kind: str, detections: list[dict]) -> Any:
            """Returns pycocotools' COCOeval, ready to summarize."""
            truth = compat.ground_truth_of(self)
            if unknown := {each['image_id'] for each in detections} - set(truth.imgs):
                raise ValueError(f"The metric's annotation file has no image with the id {unknown.pop()!r}")
            evaluator = api_wrappers.COCOevalMP if settings.get('use_mp_eval') else api_wrappers.COCOeval
            evaluation = evaluator(truth, None, 'segm' if kind == 'segm' else 'bbox')
            params = evaluation.params
            params.imgIds, params.iouThrs, params.maxDets = self.img_ids, self.iou_thrs, sorted(self.proposal_nums)
            params.useCats, params.catIds = (0, self.cat_ids) if kind == 'proposal' else (1, sorted(self.cat_ids))
            if not (reason := coco_evaluation.unsupported_reason(truth, detections)):
                evaluation.eval = coco_evaluation.fast_curves(truth, detections, params)
                return evaluation
            print_log(f'Scoring {kind} with the slower pycocotools, since {reason}.', 'current')
            if 0 in truth.anns:
                print_log(_ID_ZERO, 'current', logging.WARNING)
            with redirect_stdout(StringIO()):
                evaluation.cocoDt = truth.loadRes(detections)
                evaluation.evaluate()
                evaluation.accumulate()
            return evaluation

        def _scores_by_class(self, kind: str, evaluation: Any) -> dict[str, float]:
            """Logs the table of the classes' APs, and returns its first column."""
            names = [compat.ground_truth_of(self).cats[key]['name'] for key in evaluation.params.catIds]
            rows = [[name, *aps] for name, aps in zip(names, _class_aps(evaluation).tolist())]
            print_log('\n' + AsciiTable([['category', *_AP_ITEMS], *rows]).table, 'current')
            suffix = '_segm' if kind == 'segm' and 'bbox' in self.metrics else ''
            return {f'{name}{suffix}_precision': ap for name, ap, *_ in rows}

    if unknown := [item for item in settings.get('metric_items') or () if item not in _ITEMS]:
        raise KeyError(f'metric_items has {unknown[0]!r}, which is not one of {", ".join(_ITEMS)}')
    if max_dets:
        lowest = min(COCO_MAX_DETS, max_dets)
        settings.update(classwise=True, proposal_nums=(lowest, (lowest + max_dets) // 2, max_dets))
    if settings.get('iou_thrs') is not None:  # pycocotools fails on a list under NumPy 2
        settings['iou_thrs'] = np.atleast_1d(settings['iou_thrs'])
    return GVTCocoMetric(**settings)
