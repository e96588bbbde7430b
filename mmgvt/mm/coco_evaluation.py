"""COCO's matching and precision curves, and its encoding of masks: by hotcoco if installed, or else by pycocotools.

Both give the same bits. pycocotools keeps every step in which they could differ, such as drawing the labels' polygons.
"""

from __future__ import annotations

import math
from functools import lru_cache
from importlib import import_module
from numbers import Integral
from typing import Any, Iterable, Sequence

import numpy as np

from ..utils.packages import can_import, installed_version

_HOTCOCO = (1, 3)  # the first release that we have compared with pycocotools


@lru_cache(maxsize=None)
def fast_evaluator() -> Any:
    """Returns the hotcoco module, or None if it is missing, broken or too old."""
    return import_module('hotcoco') if installed_version('hotcoco') >= _HOTCOCO and can_import('hotcoco') else None


def encode_mask(mask: np.ndarray) -> dict[str, Any]:
    """Returns an (H, W) mask of booleans in COCO's compressed RLE, with the counts as bytes."""
    import cv2
    from pycocotools import mask as rle

    by_columns = cv2.transpose(np.asarray(mask, bool).view(np.uint8)).T  # several times as fast as NumPy's copy
    return (fast_evaluator().mask if fast_evaluator() else rle).encode(by_columns)


def _are_integers(ids: Iterable[object], lowest: int) -> bool:
    return all(isinstance(each, Integral) and lowest <= int(each) < 2**63 for each in ids)


def unsupported_reason(truth: Any, detections: Sequence[dict]) -> str | None:
    """Returns why hotcoco cannot stand in for pycocotools on these labels and detections, or None if it can."""
    if not fast_evaluator():
        return "hotcoco 1.3 or later is not installed (mmgvt's extra `coco`)"
    if not _are_integers([*truth.imgs, *truth.cats], 0):
        return 'the ids of the images and the categories are not all integers from 0 up'
    if not _are_integers(truth.anns, 1):
        return 'the ids of the annotations are not all integers from 1 up'
    if not math.isfinite(sum(each['score'] + sum(each.get('bbox', ())) for each in detections)):
        return 'some boxes or scores are not finite'
    return None


def _labels(truth: Any, params: Any) -> dict[str, list[dict]]:
    """Returns the fields that scoring reads. hotcoco is stricter than pycocotools about the others."""
    annotations = []
    for each in truth.loadAnns(truth.getAnnIds(imgIds=params.imgIds, catIds=params.catIds)):
        if params.iouType == 'segm':
            each['segmentation'] = truth.annToRLE(each)  # kept for the next validation, as COCOeval keeps it
        shape = 'segmentation' if params.iouType == 'segm' else 'bbox'
        fields = {key: each[key] for key in ('id', 'image_id', 'category_id', 'area', shape)}
        annotations.append(dict(fields, iscrowd=int(each['iscrowd'])))
    return dict(
        images=[dict(id=key) for key in truth.imgs],
        categories=[dict(id=key, name=str(key)) for key in truth.cats],
        annotations=annotations,
    )


def fast_curves(truth: Any, detections: list[dict], params: Any) -> dict[str, np.ndarray]:
    """Returns the `precision` and `recall` of `COCOeval.eval`, computed by hotcoco.

    Args:
        truth: The labels, as pycocotools' `COCO`.
        detections: The entries of a COCO results file.
        params: pycocotools' `Params`.
    """
    hotcoco = fast_evaluator()
    labels = hotcoco.COCO(_labels(truth, params))
    evaluation = hotcoco.COCOeval(labels, labels.loadRes(detections), params.iouType)
    for name in 'imgIds', 'catIds', 'iouThrs', 'maxDets':
        setattr(evaluation.params, name, np.asarray(getattr(params, name)).tolist())
    evaluation.params.useCats = bool(params.useCats)
    evaluation.evaluate()
    evaluation.accumulate()
    return {key: np.asarray(evaluation.eval[key]) for key in ('precision', 'recall')}
