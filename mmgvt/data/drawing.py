"""Colours for classes, and masks and captions on pictures."""

from __future__ import annotations

import colorsys
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

import numpy as np
from PIL import Image, ImageDraw

from .images import read_pixels

Picture = Image.Image

SCORE_THRESHOLD = 0.3
JPEG_QUALITY = 90
_GOLDEN_ANGLE = 0.381966  # of a turn
_PIXELS_PER_LINE_WIDTH = 400
_SIDE_PER_LINE_WIDTH, _ROOM_FOR_TEXT = 16, 32  # pixels of a box
_BLACK_AND_WHITE_PERCENTILES = (1, 99)


class Caption(NamedTuple):
    """A box, with its class and score in the corner."""

    box: list[float]  # left, top, right, bottom
    label: int
    score: float | None = None


def palette(count: int) -> list[tuple[int, ...]]:
    """Hues a golden angle apart, so that neighbouring classes differ most."""
    colours = (colorsys.hsv_to_rgb(index * _GOLDEN_ANGLE % 1, 0.85, 1 - 0.25 * (index % 3)) for index in range(count))
    return [tuple(round(255 * part) for part in colour) for colour in colours]


def class_colours(meta: Mapping[str, Sequence]) -> np.ndarray:
    """(classes, 3): the dataset's own palette, if it has a whole one."""
    colours, count = meta.get('palette'), len(meta['classes'])
    return np.array(colours if isinstance(colours, list) and len(colours) >= count else palette(count), np.uint8)


def visible_pixels(path: Path) -> np.ndarray:
    """(H, W, 3) bytes to draw on, for an image of any depth and any number of channels."""
    pixels = read_pixels(path)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    if pixels.dtype != np.uint8:
        low, high = np.percentile(pixels, _BLACK_AND_WHITE_PERCENTILES)
        pixels = np.clip((pixels - low) / ((high - low) or 1), 0, 1) * 255
    return np.array(pixels, np.uint8, order='C')


def tint(pixels: np.ndarray, where: np.ndarray | slice, colours: np.ndarray) -> None:
    """Mixes `colours` into some of the pixels, in place."""
    pixels[where] = pixels[where] // 2 + colours // 2


def with_captions(
    pixels: np.ndarray, captions: Sequence[Caption], names: Sequence[str], colours: np.ndarray
) -> Picture:
    """A picture of (H, W, 3) `pixels`, with the captions drawn in order."""
    picture = Image.fromarray(pixels)
    pen, width = ImageDraw.Draw(picture), 1 + min(picture.size) // _PIXELS_PER_LINE_WIDTH
    for box, label, score in captions:
        caption = names[label] + ('' if score is None else f' {score:.2f}')
        side = min(box[2] - box[0], box[3] - box[1])
        pen.rectangle(
            box, outline=tuple(colours[label].tolist()), width=int(np.clip(side // _SIDE_PER_LINE_WIDTH, 1, width))
        )
        left = box[2] if side < _ROOM_FOR_TEXT else box[0]  # beside a small box, and not over it
        pen.text((left + 2, box[1]), caption, 'white', stroke_width=1, stroke_fill='black')
    return picture
