"""A detector's result."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Sequence

import numpy as np
from PIL import Image

from ..data.records import Mask
from ..data.validate.geometry import decode_mask
from ..viz.drawing import Mark, draw_objects, to_rgb_image
from .base import Result, caption


@dataclass(eq=False)
class DetectionResult(Result):
    """The objects of one image, the highest score first.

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

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def names(self) -> list[str]:
        """The name of each object's class."""
        return [self.classes[index] for index in self.class_ids]

    @cached_property
    def masks(self) -> np.ndarray | None:
        """(N, H, W) booleans, decoded when they are first asked for; None if the model has no masks."""
        if self.encoded_masks is None:
            return None
        masks = np.zeros((len(self), self.height, self.width), bool)
        for mask, encoded in zip(masks, self.encoded_masks):
            mask[:] = decode_mask(encoded or [], (self.width, self.height))
        return masks

    def _objects(self) -> list[tuple[int, float, list[float], Mask | None]]:
        masks = self.encoded_masks or [None] * len(self)
        return list(zip(self.class_ids.tolist(), self.scores.tolist(), self.boxes.tolist(), masks))

    def draw(self, width: int | None = None) -> Image.Image:
        marks = [Mark(box, caption(self.classes[label], score), mask) for label, score, box, mask in self._objects()]
        return draw_objects(to_rgb_image(self.image), marks, width)

    def _summary(self) -> dict[str, Any]:
        objects = [
            dict(name=self.classes[label], score=score, box_xyxy=box, **(dict(mask=mask) if mask else {}))
            for label, score, box, mask in self._objects()
        ]
        return dict(objects=objects)

    def to_coco(self, image_id: int | str = 0) -> list[dict[str, Any]]:
        """Returns one entry for each object, with the category ids of the training data."""
        entries: list[dict[str, Any]] = []
        for label, score, (left, top, right, bottom), mask in self._objects():
            box = [left, top, right - left, bottom - top]
            entries.append(dict(image_id=image_id, category_id=self.category_ids[label], bbox=box, score=score))
            entries[-1].update(dict(segmentation=mask) if mask else {})
        return entries

    def to_supervision(self) -> Any:
        """Returns `supervision.Detections`, with the names as its `class_name`."""
        from supervision import Detections

        names = dict(class_name=np.array(self.names, str))
        return Detections(self.boxes, self.masks, confidence=self.scores, class_id=self.class_ids, data=names)
