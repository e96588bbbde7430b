"""What every result can do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from ..viz.drawing import Picture, encode_jpeg

_NOTEBOOK_WIDTHS = (384, 1280)  # the least and the most


@dataclass(eq=False)
class Result(ABC):
    """`image` is the file or the (H, W, C) pixels that the model was given, and `classes` has all of its classes."""

    image: Path | np.ndarray = field(repr=False)
    width: int
    height: int
    classes: Sequence[str] = field(repr=False)

    @abstractmethod
    def draw(self, width: int | None = None) -> Picture:
        """A PIL image of the result over its image, at that image's size or at `width`."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """What `mmgvt predict` writes as JSON."""

    @abstractmethod
    def to_coco(self, image_id: int | str = 0) -> list[dict[str, Any]]:
        """Entries for a COCO results file."""

    @abstractmethod
    def to_supervision(self) -> Any:
        """The same for Roboflow's supervision, which must be installed."""

    def jpeg(self, width: int | None = None) -> bytes:
        """`draw`, as a file's content."""
        return encode_jpeg(self.draw(width))

    def _repr_jpeg_(self) -> bytes:
        return self.jpeg(int(np.clip(self.width, *_NOTEBOOK_WIDTHS)))


def caption(name: str, score: float) -> str:
    """A label has NaN for its score, and shows none."""
    return name if np.isnan(score) else f'{name} {score:.2f}'
