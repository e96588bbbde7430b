"""Drawing objects, regions and captions on images."""

from __future__ import annotations

import colorsys
from io import BytesIO
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence, Tuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..data.io import rle
from ..data.io.model_input import read_pixels
from ..data.io.names import printable
from ..data.records import Mask, Size
from ..data.validate.geometry import decode_mask

Colour = Tuple[int, ...]

SCORE_THRESHOLD = 0.3
_JPEG_QUALITY, _MAX_JPEG_SIDE = 90, 65_500
_MAX_CAPTION_LENGTH = 200
_GOLDEN_ANGLE = 0.381966  # of a turn
_PIXELS_PER_LINE_WIDTH, _PIXELS_PER_TEXT_ZOOM = 400, 900
_SIDE_PER_LINE_WIDTH = 16  # pixels of a box
_BLACK_AND_WHITE_PERCENTILES = (1, 99)
_VALUES_AT_ONCE = 1 << 17
_FAR = 1e6  # pixels; an edge beyond is drawn here, so that Pillow's integers hold it
_OPACITY = 0.45
_LUMA, _LIGHT = (0.3, 0.59, 0.11), 140  # on a lighter colour, text is black
_SMALLEST_NAMED_SHARE, _SAMPLED_SIDE = 0.01, 64


class Mark(NamedTuple):
    box: Sequence[float]  # left, top, right, bottom
    text: str
    mask: Mask | None = None


def palette(count: int) -> list[Colour]:
    """Returns `count` colours whose hues are a golden angle apart, so that neighbours in the list differ most."""
    colours = (colorsys.hsv_to_rgb(index * _GOLDEN_ANGLE % 1, 0.85, 1 - 0.25 * (index % 3)) for index in range(count))
    return [tuple(round(255 * part) for part in colour) for colour in colours]


def class_colours(meta: Mapping[str, Sequence]) -> np.ndarray:
    """Returns (classes, 3) bytes: the dataset's palette if it covers every class, and otherwise `palette`."""
    colours, count = meta.get('palette'), len(meta['classes'])
    return np.array(colours if isinstance(colours, list) and len(colours) >= count else palette(count), np.uint8)


def to_rgb_image(image: Path | np.ndarray) -> Image.Image:
    """Converts a file or (H, W, C) pixels, of any depth and any number of channels, to an 8-bit RGB image."""
    pixels = read_pixels(image) if isinstance(image, Path) else image
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    return Image.fromarray(np.ascontiguousarray(pixels if pixels.dtype == np.uint8 else _stretched(pixels)))


def _stretched(pixels: np.ndarray) -> np.ndarray:
    """Maps values of any type to bytes, from black at their 1st percentile to white at their 99th."""
    step = 1 + int((pixels.size / _VALUES_AT_ONCE) ** 0.5)
    finite = (sample := pixels[::step, ::step])[np.isfinite(sample)].astype(np.float64)
    low, high = np.percentile(finite, _BLACK_AND_WHITE_PERCENTILES) if finite.size else (0, 1)
    stretched, rows = np.empty(pixels.shape, np.uint8), max(1, _VALUES_AT_ONCE // pixels[0].size)
    for top in range(0, len(pixels), rows):
        band = (pixels[top : top + rows] - low) / ((high - low) or 1)
        stretched[top : top + rows] = np.nan_to_num(np.clip(band, 0, 1)) * 255
    return stretched


def encode_jpeg(image: Image.Image) -> bytes:
    """Returns the content of a JPEG file. An image that is too long for that format is shrunk."""
    if max(image.size) > _MAX_JPEG_SIDE:
        image = image.reduce(max(image.size) // _MAX_JPEG_SIDE + 1)
    file = BytesIO()
    image.save(file, 'JPEG', quality=_JPEG_QUALITY)
    return file.getvalue()


def _resized(canvas: Image.Image, width: int | None) -> Image.Image:
    if width is None:
        return canvas
    return canvas.resize((width, max(1, round(canvas.height * width / canvas.width))))


def _draw_caption(canvas: Image.Image, text: str, left: float, bottom: float, colour: Colour) -> None:
    """Writes text on a tag of `colour`, which is moved inside the image if need be."""
    text, draw = printable(str(text))[:_MAX_CAPTION_LENGTH], ImageDraw.Draw(canvas)
    if isinstance(draw.getfont(), ImageFont.ImageFont):  # the bitmap font of a Pillow without FreeType, or before 10.1
        text = text.encode('latin-1', 'backslashreplace').decode('latin-1')
    _, _, width, height = draw.textbbox((0, 0), f'{text}g')
    tag = Image.new('RGB', (int(width) - 2, int(height) + 1), colour)
    ImageDraw.Draw(tag).text((2, 0), text, 'black' if np.dot(colour, _LUMA) > _LIGHT else 'white')
    zoom = 1 + max(canvas.size) // _PIXELS_PER_TEXT_ZOOM
    tag = tag.resize((tag.width * zoom, tag.height * zoom))
    right, bottom = min(int(left) + tag.width, canvas.width), min(int(bottom), canvas.height)
    canvas.paste(tag, (max(0, right - tag.width), max(0, bottom - tag.height)))


def decode_cropped(mask: Mask, size: Size) -> tuple[np.ndarray, int, int]:
    """Decodes only the part of a mask inside its box, and returns it with its corner. Whole masks are slow."""
    if not isinstance(mask, dict):
        polygons = [np.reshape(polygon, (-1, 2)) for polygon in mask]
        points = np.concatenate(polygons or [np.zeros((1, 2))])
        corner, end = np.clip([points.min(0) - 1, points.max(0) + 2], 0, size).astype(int)
        moved: Mask = [(polygon - corner).ravel().tolist() for polygon in polygons]
        width, height = np.maximum(end - corner, 1).tolist()
        return decode_mask(moved, (width, height)), int(corner[0]), int(corner[1])
    runs = rle.runs_of(mask['counts'], size[0] * size[1])
    left, top, width, height = map(int, rle.box_of_runs(runs, size[1]))
    columns, rows = np.divmod(runs.cumsum(), size[1])
    ends = np.clip((columns - left) * height + np.clip(rows - top, 0, height), 0, width * height)
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, np.diff(ends, prepend=0))
    return pixels.reshape(width, height).T, left, top


def _eroded(mask: np.ndarray, radius: int) -> np.ndarray:
    """Returns the pixels that lie more than `radius` inside a mask. Its time hardly depends on the radius."""
    core, done = np.pad(mask, radius), 1
    while step := min(done, 2 * radius + 1 - done):  # each step doubles the square that a pixel stands for
        core = core[step:] & core[:-step]
        core, done = core[:, step:] & core[:, :-step], done + step
    return core


def _draw_mask(canvas: Image.Image, mask: Mask, size: Size, colour: Colour, line: int) -> None:
    (patch, left, top), zoom = decode_cropped(mask, size), canvas.width / size[0]
    if not patch.any():
        return
    if zoom != 1:
        stencil = Image.fromarray(patch * np.uint8(255))
        stencil = stencil.resize((max(1, round(stencil.width * zoom)), max(1, round(stencil.height * zoom))))
        patch = np.asarray(stencil) > 127
    at_once = max(8 * line, _VALUES_AT_ONCE // patch.shape[1])  # bands stay in the processor's cache
    for first in range(0, len(patch), at_once):
        above = min(first, line)
        inside = np.ascontiguousarray(patch[first - above : first + at_once + line])
        opacity = inside * np.uint8(255) - _eroded(inside, line) * np.uint8(255 - int(255 * _OPACITY))
        corner = round(left * zoom), round(top * zoom) + first
        canvas.paste(colour, corner, Image.fromarray(opacity[above : above + at_once]))


def draw_objects(image: Image.Image, marks: Sequence[Mark], width: int | None = None) -> Image.Image:
    """Draws each object in its own colour, the first on top. With `width` it draws on a resized copy of the image."""
    canvas = _resized(image, width)
    zoom, widest = canvas.width / image.width, 1 + min(canvas.size) // _PIXELS_PER_LINE_WIDTH
    marks = [x._replace(box=np.clip(x.box, -_FAR, _FAR).tolist()) for x in marks if not np.isnan(x.box).any()]
    # Colours go from left to right, so that neighbours differ and a video's objects mostly keep theirs.
    ranks = np.argsort(np.argsort([mark.box[0] + mark.box[2] for mark in marks]))
    colours = palette(len(marks))
    coloured = [(mark, colours[rank]) for mark, rank in zip(marks, ranks)][::-1]
    for mark, colour in coloured:
        left, top, right, bottom = (zoom * edge for edge in mark.box)
        line = int(np.clip(min(right - left, bottom - top) // _SIDE_PER_LINE_WIDTH, 1, widest))
        if mark.mask is not None:
            _draw_mask(canvas, mark.mask, image.size, colour, line)
        ImageDraw.Draw(canvas).rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=line)
    for mark, colour in coloured:
        _draw_caption(canvas, mark.text, zoom * mark.box[0], zoom * mark.box[1], colour)
    return canvas


def draw_regions(
    image: Image.Image, class_ids: np.ndarray, names: Sequence[str], colours: np.ndarray, width: int | None = None
) -> Image.Image:
    """Tints each pixel by its class, unless that is unknown, and names the larger classes. `width` resizes first."""
    canvas = _resized(image, width)
    rows, columns = (np.arange(new) * old // new for new, old in zip(canvas.size[::-1], class_ids.shape))
    class_ids = class_ids if class_ids.shape == canvas.size[::-1] else class_ids[rows][:, columns]
    tints = np.zeros((len(names) + 1, 4), np.uint8)  # the last is for unknown ids
    tints[:-1, :3], tints[:-1, 3] = colours[: len(names)], round(255 * _OPACITY)
    at_once = max(1, _VALUES_AT_ONCE // canvas.width)
    for top in range(0, canvas.height, at_once):
        band = Image.fromarray(tints.take(class_ids[top : top + at_once], 0, mode='clip'))
        canvas.paste(band, (0, top), band)
    step = max(1, min(canvas.size) // _SAMPLED_SIDE)
    sampled = class_ids[::step, ::step]
    for label, count in zip(*np.unique(sampled, return_counts=True)):
        if label < len(names) and count >= _SMALLEST_NAMED_SHARE * sampled.size:
            points = np.argwhere(sampled == label)
            y, x = step * points[np.square(points - np.median(points, 0)).sum(1).argmin()]
            _draw_caption(canvas, names[label], x, y, tuple(colours[label].tolist()))
    return canvas


def draw_title(image: Image.Image, text: str, colour: Colour, width: int | None = None) -> Image.Image:
    """Writes the text in the image's top left corner. `width` resizes first."""
    canvas = _resized(image, width)
    _draw_caption(canvas, text, 0, 0, colour)
    return canvas
