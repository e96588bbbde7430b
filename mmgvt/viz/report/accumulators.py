"""Accumulating a validation's hits and misses by class. Each rank has an accumulator, and they are then merged."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, Mapping, Sequence

import numpy as np

from ..drawing import SCORE_THRESHOLD

IOU_THRESHOLD = 0.5
_RECALLS = np.linspace(0, 1, 101)  # at which COCO reads a precision
_THRESHOLDS = np.arange(1, 100) / 100  # among which the best is sought
_CURVES_SHOWN, _MATRIX_SIDE = 7, 24


class Accumulator(ABC):
    """A subclass's `add` takes one image, and returns its quality from 0 to 1, or None if it has none."""

    quality: str  # the name of that figure

    @abstractmethod
    def merge(self, other: Any) -> None:
        """Adds another rank's images."""

    @abstractmethod
    def details(self, classes: Sequence[str], metrics: Mapping[str, float]) -> dict[str, Any]:
        """Returns the `columns` and `rows` of the class table, and a confusion `matrix` or a detector's curves."""


def _percent(part: float, whole: float) -> float | None:
    return 100 * float(part) / float(whole) if whole else None


class ConfusionMatrix(Accumulator):
    """A confusion matrix, in pixels or in images. Of many classes, the page shows those with the most mistakes."""

    def __init__(self, unit: str, quality: str) -> None:
        self.unit, self.quality = unit, quality
        self.counts: Counter[tuple[int, int]] = Counter()

    def add(self, pairs: Mapping[tuple[int, int], int]) -> float | None:
        """Adds one image's counts of (true, predicted) classes, and returns the mean IoU of the classes among them."""
        self.counts.update(pairs)
        true, predicted = _totals(pairs)
        shared = {label: pairs.get((label, label), 0) for label in true + predicted}
        ious = [count / (true[label] + predicted[label] - count) for label, count in shared.items()]
        return float(np.mean(ious)) if ious else None

    def merge(self, other: ConfusionMatrix) -> None:
        self.counts.update(other.counts)

    def details(self, classes: Sequence[str], metrics: Mapping[str, float]) -> dict[str, Any]:
        true, predicted = _totals(self.counts)
        rows, mistakes = [], {}
        for label, name in enumerate(classes):
            right = self.counts[label, label]
            mistakes[label] = true[label] + predicted[label] - 2 * right
            wholes = right + mistakes[label], predicted[label], true[label]
            rows.append([name, true[label], *(_percent(right, whole) for whole in wholes)])
        shown = sorted(sorted(mistakes, key=lambda label: -mistakes[label])[:_MATRIX_SIDE])
        shares = [[_percent(self.counts[row, column], true[row]) for column in shown] for row in shown]
        matrix = dict(names=[classes[label] for label in shown], shares=shares, is_whole=len(shown) == len(classes))
        return dict(columns=[self.unit, 'IoU', 'Precision', 'Recall'], rows=rows, matrix=matrix)


def _totals(pairs: Mapping[tuple[int, int], int]) -> tuple[Counter[int], Counter[int]]:
    true: Counter[int] = Counter()
    predicted: Counter[int] = Counter()
    for (label, guess), count in pairs.items():
        true[label] += count
        predicted[guess] += count
    return true, predicted


def _precision_by_recall(hits: np.ndarray, objects: int) -> np.ndarray:
    """Returns COCO's interpolated precision curve. `hits` says of each detection, by score, whether it is right."""
    right = hits.cumsum()
    best_later = np.maximum.accumulate((right / np.arange(1, len(hits) + 1))[::-1])[::-1]
    return np.append(best_later, 0)[np.searchsorted(right / objects, _RECALLS)]


def _f1_by_threshold(detections: np.ndarray, objects: int, thresholds: np.ndarray) -> np.ndarray:
    """Returns the F1 score, in percent, of the detections at or above each threshold. The highest score is first."""
    kept = np.searchsorted(-detections[:, 1], -thresholds, 'right')
    return 200 * np.append(0, detections[:, 2].cumsum())[kept] / np.maximum(kept + objects, 1)


def _middle_of_peak(values: np.ndarray) -> int:
    """Returns the index of the highest value. Of a level stretch it is the middle, the farthest from both falls."""
    highest = np.flatnonzero(values == values.max())
    widest = max(np.split(highest, np.flatnonzero(np.diff(highest) > 1) + 1), key=len)
    return int(widest[len(widest) // 2])


class DetectionMatches(Accumulator):
    """Detections, matched to objects by their boxes as COCO does at an IoU of 0.5.

    `score_floor` is the score under which the model reports nothing, so that no lower threshold can be judged.
    """

    quality = 'F1'

    def __init__(self, score_floor: float = 0) -> None:
        self.thresholds = _THRESHOLDS[min(score_floor, _THRESHOLDS[-1]) <= _THRESHOLDS]
        self.detections = [np.zeros((0, 3))]  # class, score, and whether it found an object
        self.objects: Counter[int] = Counter()

    def add(self, found: np.ndarray, labelled: np.ndarray) -> float | None:
        """Adds one image, and returns its F1 score.

        Each row is x, y, width, height and a class, followed in `found` by a score and in `labelled` by a crowd flag.
        """
        from pycocotools import mask as rle

        found, is_crowd = found[np.argsort(-found[:, 5], kind='stable')], labelled[:, 5] > 0
        ious = np.reshape(rle.iou(found[:, :4], labelled[:, :4], is_crowd.tolist()), (len(found), len(labelled)))
        ious[~np.isfinite(found[:, :4]).all(1)] = 0
        ious = np.where((found[:, 4:5] == labelled[:, 4]) & (ious >= IOU_THRESHOLD), ious, 0)
        is_free, hits = ~is_crowd, np.zeros(len(found), bool)
        for row in np.flatnonzero(ious.any(1)):
            hits[row] = (ious[row] * is_free).any()
            is_free[(ious[row] * is_free).argmax()] &= not hits[row]
        counted = hits | ~ious[:, is_crowd].any(1)
        self.detections.append(np.column_stack([found[:, 4:], hits])[counted])
        self.objects.update(labelled[~is_crowd, 4].astype(int).tolist())
        is_confident = counted & (found[:, 5] >= SCORE_THRESHOLD)
        total = is_confident.sum() + (~is_crowd).sum()
        return float(2 * hits[is_confident].sum() / total) if total else None

    def merge(self, other: DetectionMatches) -> None:
        self.detections += other.detections
        self.objects.update(other.objects)

    def details(self, classes: Sequence[str], metrics: Mapping[str, float]) -> dict[str, Any]:
        """Returns the table, with each class's AP if `metrics` has it, and curves for the commonest classes.

        `best_f1` holds the `score_thr` with the best `f1` over all objects. It is None if no object was found.
        """
        detections = np.concatenate(self.detections)
        detections = detections[np.argsort(-detections[:, 1], kind='stable')]
        f1 = _f1_by_threshold(detections, sum(self.objects.values()), self.thresholds)
        peak = _middle_of_peak(f1)
        best = dict(score_thr=float(self.thresholds[peak]), f1=float(f1[peak])) if f1[peak] else None
        detections = detections[np.argsort(detections[:, 0], kind='stable')]
        by_class = np.split(detections, np.searchsorted(detections[:, 0], np.arange(1, len(classes) + 1)))
        kinds = {'Box AP': 'coco/{}_precision', 'Mask AP': 'coco/{}_segm_precision'}
        kinds = {title: key for title, key in kinds.items() if key.format(classes[0]) in metrics}
        rows, curves = [], {}
        for label, name in enumerate(classes):
            of_class, objects = by_class[label], self.objects[label]
            confident = of_class[of_class[:, 1] >= (best['score_thr'] if best else SCORE_THRESHOLD), 2]
            if objects:
                curves[label] = 100 * _precision_by_recall(of_class[:, 2], objects)
            scored = [100 * metrics.get(key.format(name), np.nan) if objects else None for key in kinds.values()]
            at_half = float(curves[label].mean()) if objects else None
            precision_and_recall = _percent(confident.sum(), len(confident)), _percent(confident.sum(), objects)
            rows.append([name, objects, *scored, at_half, *precision_and_recall])
        commonest = [label for label, _ in self.objects.most_common(_CURVES_SHOWN)]
        lines = [(classes[label], curves[label]) for label in commonest]
        lines += [('mean of all classes', np.mean(list(curves.values()), 0))] if len(curves) > 1 else []
        precision = [(name, np.column_stack([100 * _RECALLS, curve]).tolist()) for name, curve in lines]
        f1_lines = [
            (classes[label], _f1_by_threshold(by_class[label], self.objects[label], self.thresholds))
            for label in commonest
        ]
        f1_lines += [('all objects', f1)] if len(classes) > 1 else []
        return dict(
            columns=['Objects', *kinds, 'Box AP50', 'Precision', 'Recall'],
            rows=rows,
            precision=precision,
            f1=[(name, np.column_stack([self.thresholds, curve]).tolist()) for name, curve in f1_lines],
            best_f1=best,
        )
