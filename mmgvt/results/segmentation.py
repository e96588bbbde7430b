"""A segmentor's result."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Sequence

import numpy as np
from PIL import Image

from ..data.io.images import COLOUR, unpack_colours
from ..viz.drawing import draw_regions
from .base import Result


@dataclass(eq=False)
class SegmentationResult(Result):
    """A class for each pixel.

    Attributes:
        class_ids: (H, W) indices into `classes`.
        values: For each of `classes`, its value in the training masks.
        colours: (classes, 3), for drawing.
    """

    class_ids: np.ndarray
    values: Sequence[int] = field(repr=False)
    colours: np.ndarray = field(repr=False)

    @cached_property
    def labels(self) -> np.ndarray:
        """The label map: (H, W) in the values of the training masks, or (H, W, 3) if those were colours."""
        values = np.array(self.values)
        table = unpack_colours(values) if values.max() >= COLOUR else values.astype(np.min_scalar_type(values.max()))
        return table[self.class_ids]

    @property
    def names(self) -> list[str]:
        """The names of the classes that the image shows."""
        return [self.classes[index] for index in np.unique(self.class_ids)]

    def draw(self, width: int | None = None) -> Image.Image:
        return draw_regions(self._rgb_image(), self.class_ids, self.classes, self.colours, width)

    def _summary(self) -> dict[str, Any]:
        counts = np.bincount(self.class_ids.ravel()).tolist()
        return dict(pixels={name: count for name, count in zip(self.classes, counts) if count})

    def label_colours(self) -> np.ndarray:
        """Returns (classes, 3) bytes: the colours of the training masks if those had colours, or else `colours`."""
        values = np.array(self.values)
        return unpack_colours(values) if values.max() >= COLOUR else self.colours[: len(values)]

    def encoded_masks(self) -> dict[int, dict[str, Any]]:
        """Returns the mask of each class that the image shows, in COCO's RLE, by class id."""
        from pycocotools import mask as rle

        by_column = np.asfortranarray(self.class_ids)
        masks = {index: rle.encode((by_column == index).view(np.uint8)) for index in np.unique(by_column).tolist()}
        return {index: dict(size=mask['size'], counts=mask['counts'].decode()) for index, mask in masks.items()}

    def to_coco(self, image_id: int | str = 0) -> list[dict[str, Any]]:
        """Returns one mask for each class, as for COCO's stuff. Its id is its mask value, or for colours its index."""
        ids = [value if value < COLOUR else index for index, value in enumerate(self.values)]
        masks = self.encoded_masks().items()
        return [dict(image_id=image_id, category_id=ids[index], segmentation=mask, score=1.0) for index, mask in masks]

    def to_supervision(self) -> Any:
        """Returns `supervision.Detections`, with one mask for each class."""
        from supervision import Detections, mask_to_xyxy

        shown = np.unique(self.class_ids).astype(int)
        masks = self.class_ids == shown[:, None, None]
        return Detections(mask_to_xyxy(masks), masks, class_id=shown, data=dict(class_name=np.array(self.names, str)))
