"""A classifier's result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ..viz.drawing import draw_title, palette, to_rgb_image
from .base import Result, caption

TOP_CLASSES = 5


@dataclass(eq=False)
class ClassificationResult(Result):
    """The five likeliest classes, in order. `class_ids` are indices into `classes`."""

    class_ids: np.ndarray
    scores: np.ndarray

    @property
    def names(self) -> list[str]:
        """The names of the likeliest classes."""
        return [self.classes[index] for index in self.class_ids]

    def draw(self, width: int | None = None) -> Image.Image:
        colour = palette(len(self.classes))[self.class_ids[0]]
        return draw_title(to_rgb_image(self.image), caption(self.names[0], self.scores[0]), colour, width)

    def _summary(self) -> dict[str, Any]:
        return dict(classes=[dict(name=name, score=score) for name, score in zip(self.names, self.scores.tolist())])

    def to_coco(self, image_id: int | str = 0) -> list[dict[str, Any]]:
        """Returns one entry for each of the likeliest classes, with its index in `classes` as its category id."""
        pairs = zip(self.class_ids.tolist(), self.scores.tolist())
        return [dict(image_id=image_id, category_id=index, score=score) for index, score in pairs]

    def to_supervision(self) -> Any:
        from supervision import Classifications

        return Classifications(self.class_ids, self.scores)
