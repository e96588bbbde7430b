"""A classifier's result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ..viz.drawing import draw_objects, draw_title, palette
from .base import caption
from .ranked import RankedResult

TOP_CLASSES = 5


@dataclass(eq=False)
class ClassificationResult(RankedResult):
    """The five likeliest classes, in order. `class_ids` are indices into `classes`."""

    class_ids: np.ndarray
    scores: np.ndarray

    def draw(self, width: int | None = None) -> Image.Image:
        if not len(self):
            return draw_objects(self._rgb_image(), [], width)
        colour = palette(len(self.classes))[self.class_ids[0]]
        return draw_title(self._rgb_image(), caption(self.names[0], self.scores[0]), colour, width)

    def _summary(self) -> dict[str, Any]:
        return dict(classes=[dict(name=name, score=score) for name, score in zip(self.names, self.scores.tolist())])

    def to_coco(self, image_id: int | str = 0) -> list[dict[str, Any]]:
        """Returns one entry for each of the likeliest classes, with its index in `classes` as its category id."""
        pairs = zip(self.class_ids.tolist(), self.scores.tolist())
        return [dict(image_id=image_id, category_id=index, score=score) for index, score in pairs]

    def to_supervision(self) -> Any:
        from supervision import Classifications

        return Classifications(self.class_ids, self.scores)
