"""What every result can do."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from PIL import Image

from ..data.io.model_input import ModelInput
from ..data.io.text import to_strict_json
from ..errors import InputError
from ..viz.drawing import encode_jpeg, to_rgb_image

_NOTEBOOK_WIDTHS = (384, 1280)  # the minimum and the maximum


@dataclass(eq=False)
class Result(ABC):
    """A prediction for one `image`, which is a file or (H, W, C) pixels. `classes` names all the model's classes."""

    image: Path | np.ndarray = field(repr=False)
    width: int
    height: int
    classes: Sequence[str] = field(repr=False)
    _pixels: np.ndarray | None = field(default=None, init=False, repr=False)
    _released: tuple[Path, ModelInput, int] | None = field(default=None, init=False, repr=False)

    def hold_pixels(self, pixels: np.ndarray) -> None:
        """Keeps the pixels that the model saw, so that a drawing no longer depends on their file."""
        self._pixels = pixels

    def release_pixels(self, model_input: ModelInput) -> None:
        """Frees a file's pixels. `draw` then reads the file again, and refuses it if its pixels have changed."""
        if isinstance(self.image, Path) and self._pixels is not None:
            self._released = self.image, model_input, _checksum(self._pixels)
            self._pixels = None

    def _rgb_image(self) -> Image.Image:
        if self._released is None:
            return to_rgb_image(self.image if self._pixels is None else self._pixels)
        path, model_input, checksum = self._released
        if _checksum(pixels := model_input.convert(path)) != checksum:
            raise InputError(f'{path} has changed since the prediction, so the result cannot be drawn on it')
        return to_rgb_image(pixels)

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


def _checksum(pixels: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(pixels).data, zlib.crc32(repr(pixels.shape).encode()))


def caption(name: str, score: float) -> str:
    """Returns the text for a class and its score. A ground-truth label has NaN for its score, and shows none."""
    return name if np.isnan(score) else f'{name} {score:.2f}'
