"""A detector's result."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Sequence

import numpy as np
from PIL import Image

from ..data.records import Mask
from ..data.validate.geometry import decode_mask
from ..viz.drawing import Mark, draw_objects
from .base import caption
from .ranked import RankedResult


@dataclass(eq=False)
class DetectionResult(RankedResult):
    """The objects of one image, the highest score first. It can be indexed, as in `result[result.scores > 0.8]`.

    Attributes:
        boxes: (N, 4): left, top, right and bottom, in the image's pixels.
        scores: (N,).
        class_ids: (N,) indices into `classes`.
        encoded_masks: Each mask in COCO's RLE; None if the model has no masks.
        category_ids: For each of `classes`, its id in the COCO file that the model was trained on.
    """

    boxes: np.ndarray
    scores: np.ndarray
    class_ids: np.ndarray
    encoded_masks: Sequence[Mask | None] | None = field(repr=False)
    category_ids: Sequence[int] = field(repr=False)

    def _keep(self, rows: np.ndarray) -> None:
        super()._keep(rows)
        self.boxes = self.boxes[rows]
        self.encoded_masks = self.encoded_masks and [self.encoded_masks[row] for row in rows]
        vars(self).pop('masks', None)

    @cached_property
    def masks(self) -> np.ndarray | None:
        """(N, H, W) booleans, decoded when they are first asked for; None if the model has no masks."""
        if self.encoded_masks is None:
            return None
        masks = np.zeros((len(self), self.height, self.width), bool)
        for mask, encoded in zip(masks, self.encoded_masks):
            mask[:] = decode_mask(encoded or [], (self.width, self.height))
        return masks

    def objects(self) -> list[tuple[int, float, list[float], Mask | None]]:
        """Returns each object's class id, score, box and encoded mask."""
        masks = self.encoded_masks or [None] * len(self)
        return list(zip(self.class_ids.tolist(), self.scores.tolist(), self.boxes.tolist(), masks))

    def draw(self, width: int | None = None) -> Image.Image:
        marks = [Mark(box, caption(self.classes[label], score), mask) for label, score, box, mask in self.objects()]
        return draw_objects(self._rgb_image(), marks, width)

    def _summary(self) -> dict[str, Any]:
        objects = [
            dict(name=self.classes[label], score=score, box_xyxy=box, **(dict(mask=mask) if mask else {}))
            for label, score, box, mask in self.objects()
        ]
        return dict(objects=objects)

    def to_coco(self, image_id: int | str = 0) -> list[dict[str, Any]]:
        """Returns one entry for each object, with the category ids of the training data."""
        entries: list[dict[str, Any]] = []
        for label, score, (left, top, right, bottom), mask in self.objects():
            box = [left, top, right - left, bottom - top]
            entries.append(dict(image_id=image_id, category_id=self.category_ids[label], bbox=box, score=score))
            entries[-1].update(dict(segmentation=mask) if mask else {})
        return entries

    def to_supervision(self) -> Any:
        """Returns `supervision.Detections`, with the names as its `class_name`."""
        from supervision import Detections

        names = dict(class_name=np.array(self.names, str))
        return Detections(self.boxes, self.masks, confidence=self.scores, class_id=self.class_ids, data=names)
