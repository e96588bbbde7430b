"""What every result can do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from PIL import Image

from ..data.io.text import to_strict_json
from ..viz.drawing import encode_jpeg

_NOTEBOOK_WIDTHS = (384, 1280)  # the minimum and the maximum


@dataclass(eq=False)
class Result(ABC):
    """A prediction for one `image`, which is a file or (H, W, C) pixels. `classes` names all the model's classes."""

    image: Path | np.ndarray = field(repr=False)
    width: int
    height: int
    classes: Sequence[str] = field(repr=False)

    @abstractmethod
    def draw(self, width: int | None = None) -> Image.Image:
        """Draws the result over its image, and returns a PIL image of that image's size or of `width`."""

    @abstractmethod
    def _summary(self) -> dict[str, Any]:
        """Returns the entries of `to_dict` that belong to this kind of result."""

    @abstractmethod
    def to_coco(self, image_id: int | str = 0) -> list[dict[str, Any]]:
        """Returns entries for a COCO results file."""

    @abstractmethod
    def to_supervision(self) -> Any:
        """Returns the result as a type of Roboflow's supervision, which must be installed."""

    def to_dict(self) -> dict[str, Any]:
        """Returns what `mmgvt predict` writes as JSON. A score or a coordinate that is not finite becomes None."""
        return to_strict_json(dict(width=self.width, height=self.height, **self._summary()))

    def jpeg(self, width: int | None = None) -> bytes:
        """Returns the drawing as the content of a JPEG file."""
        return encode_jpeg(self.draw(width))

    def _repr_jpeg_(self) -> bytes:
        return self.jpeg(int(np.clip(self.width, *_NOTEBOOK_WIDTHS)))


def caption(name: str, score: float) -> str:
    """Returns the text for a class and its score. A ground-truth label has NaN for its score, and shows none."""
    return name if np.isnan(score) else f'{name} {score:.2f}'
