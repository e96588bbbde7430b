"""Ultralytics' YOLO format, with boxes or with polygons, in the folders that CVAT imports."""

from __future__ import annotations

from pathlib import PurePath

import numpy as np

from ..detection import DetectionResult
from ..segmentation import SegmentationResult
from .base import DatasetWriter, Files, lines
from .shapes import Shape, joined, outlines


class YoloWriter(DatasetWriter):
    name, image_folder = 'yolo', 'images/train/'

    def label_files(self, name: PurePath, result: DetectionResult | SegmentationResult, shapes: list[Shape]) -> Files:
        """Returns a line for each object, or for each piece of a segmentor's class."""
        size, rows = (result.width, result.height), []
        for class_id, _, (x, y, width, height), mask in shapes:
            pieces = outlines(mask, size) if mask else [np.array([[x + width / 2, y + height / 2], [width, height]])]
            for points in [joined(pieces)] if isinstance(result, DetectionResult) else pieces:
                fractions = (points / size).clip(0, 1).ravel()
                rows.append(' '.join([str(class_id), *(f'{value:.7f}' for value in fractions)]))
        return {f'labels/train/{name.stem}.txt': lines(rows)}

    def index_files(self) -> Files:
        import yaml

        # With no `path`, Ultralytics looks beside the file. A `val` of the same images would double them in CVAT.
        settings = dict(train='train.txt', names=dict(enumerate(self.classes)))
        return {
            'data.yaml': yaml.safe_dump(settings, allow_unicode=True, sort_keys=False).encode(),
            'train.txt': lines([f'./{self.image_folder}{name}' for name in self.added]),
        }
