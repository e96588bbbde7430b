"""labelme's JSON, with a file beside each image."""

from __future__ import annotations

import json
from pathlib import PurePath

from ..detection import DetectionResult
from ..segmentation import SegmentationResult
from .base import DatasetWriter, Files, is_one_line, lines
from .shapes import Shape, outlines

_VERSION = '5.0.1'  # of labelme, whose format this is


class LabelmeWriter(DatasetWriter):
    name, image_folder = 'labelme', ''

    def can_name(self, name: str) -> bool:
        return is_one_line(name)

    def label_files(self, name: PurePath, result: DetectionResult | SegmentationResult, shapes: list[Shape]) -> Files:
        """Returns a rectangle for each box, or a polygon for each piece of a mask. Pieces share a `group_id`."""
        entries: list[dict] = []
        for number, (class_id, score, (x, y, width, height), mask) in enumerate(shapes, 1):
            if mask:
                kind, pieces = 'polygon', [piece.tolist() for piece in outlines(mask, (result.width, result.height))]
            else:
                kind, pieces = 'rectangle', [[[x, y], [round(x + width, 2), round(y + height, 2)]]]
            shared = dict(label=self.classes[class_id], group_id=number if len(pieces) > 1 else None, shape_type=kind)
            entries += [dict(shared, flags={}, score=score, points=points) for points in pieces]
        image = dict(imagePath=str(name), imageData=None, imageHeight=result.height, imageWidth=result.width)
        return {f'{name.stem}.json': json.dumps(dict(version=_VERSION, flags={}, shapes=entries, **image)).encode()}

    def index_files(self) -> Files:
        return {'labels.txt': lines(self.classes)}
