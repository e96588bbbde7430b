"""COCO's JSON, in the folders that CVAT imports as COCO 1.0."""

from __future__ import annotations

import json
from pathlib import Path, PurePath
from typing import Any, Sequence

from ...data.io import rle
from ...data.validate.geometry import box_iou
from ..detection import DetectionResult
from ..segmentation import SegmentationResult
from .base import DatasetWriter, Files
from .shapes import Shape, box_around, is_background

_MIN_IOU = 0.5  # of a box with its mask's, under which a reader takes the pair for broken


class CocoWriter(DatasetWriter):
    name, image_folder = 'coco', 'images/default/'

    def __init__(self, folder: Path, images: Sequence[Path], classes: Sequence[str]) -> None:
        super().__init__(folder, images, classes)
        self._labels: dict[PurePath, tuple[int, int, list[Shape]]] = {}
        self._category_ids: dict[int, int] = {}

    def label_files(self, name: PurePath, result: DetectionResult | SegmentationResult, shapes: list[Shape]) -> Files:
        """Keeps the shapes for the one file. The ids are the training data's, unless one is 0, which CVAT drops."""
        self._labels[name] = result.width, result.height, shapes
        if isinstance(result, SegmentationResult):
            self._category_ids = {n: n + 1 for n, text in enumerate(self.classes) if not is_background(text)}
        elif all(isinstance(number, int) and number > 0 for number in result.category_ids):
            self._category_ids = dict(enumerate(result.category_ids))
        else:
            self._category_ids = {number: number + 1 for number in range(len(self.classes))}
        return {}

    def _annotation(self, shape: Shape, pixels: int) -> dict[str, Any]:
        entry: dict[str, Any] = dict(category_id=self._category_ids[shape.class_id], bbox=shape.box, iscrowd=0)
        entry.update({} if shape.score is None else dict(score=shape.score))
        if shape.mask is None:
            return dict(entry, segmentation=[], area=round(shape.box[2] * shape.box[3], 2))
        if box_iou(shape.box, around := box_around(shape.mask)) < _MIN_IOU:
            self.changes["have a mask that fills little of their box, and got the mask's box"] += 1
            entry.update(bbox=around)
        return dict(entry, segmentation=shape.mask, area=int(rle.runs_of(shape.mask['counts'], pixels)[1::2].sum()))

    def index_files(self) -> Files:
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id, name in enumerate(self.added, 1):
            width, height, shapes = self._labels[name]
            images.append(dict(id=image_id, file_name=str(name), width=width, height=height))
            for shape in shapes:
                entry = self._annotation(shape, width * height)
                annotations.append(dict(id=len(annotations) + 1, image_id=image_id, **entry))
        categories = [dict(id=key, name=self.classes[n], supercategory='') for n, key in self._category_ids.items()]
        info = dict(description='Labels that a model predicted')
        document = dict(info=info, licenses=[], categories=categories, images=images, annotations=annotations)
        return {'annotations/instances_default.json': json.dumps(document).encode()}
