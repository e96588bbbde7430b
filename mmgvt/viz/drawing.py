"""Drawing objects, regions and captions on images."""

from __future__ import annotations

import colorsys
from io import BytesIO
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence, Tuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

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
    if pixels.dtype != np.uint8:
        finite = pixels[np.isfinite(pixels)]
        low, high = np.percentile(finite, _BLACK_AND_WHITE_PERCENTILES) if finite.size else (0, 1)
        pixels = np.nan_to_num(np.clip((pixels - low) / ((high - low) or 1), 0, 1)) * 255
    return Image.fromarray(np.array(pixels, np.uint8, order='C'))


def encode_jpeg(image: Image.Image) -> bytes:
    """Returns the content of a JPEG file. An image that is too long for that format is shrunk."""
    if max(image.size) > _MAX_JPEG_SIDE:
        image = image.reduce(max(image.size) // _MAX_JPEG_SIDE + 1)
    file = BytesIO()
    image.save(file, 'JPEG', quality=_JPEG_QUALITY)
    return file.getvalue()


def _resized(canvas: Image.Image, width: int | None) -> Image.Image:
    if width is None:
        return canvas.copy()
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


def _decode_cropped(mask: Mask, size: Size) -> tuple[np.ndarray, int, int]:
    """Decodes only the part of an RLE mask inside its box, and returns it with its corner. Whole masks are slow."""
    if not isinstance(mask, dict):
        return decode_mask(mask, size), 0, 0
    runs = rle.runs_of(mask['counts'], size[0] * size[1])
    left, top, width, height = map(int, rle.box_of_runs(runs, size[1]))
    lengths = np.diff(np.clip(runs.cumsum() - left * size[1], 0, width * size[1]), prepend=0)
    columns = np.repeat(np.arange(len(runs)) % 2 == 1, lengths).reshape(width, size[1])
    return columns.T[top : top + height], left, top


def _draw_mask(canvas: Image.Image, mask: Mask, size: Size, colour: Colour, line: int) -> None:
    (patch, left, top), zoom = _decode_cropped(mask, size), canvas.width / size[0]
    if not patch.any():
        return
    stencil = Image.fromarray(patch.astype(np.uint8) * 255)
    stencil = stencil.resize((max(1, round(stencil.width * zoom)), max(1, round(stencil.height * zoom))))
    x, y, right, bottom = stencil.getbbox() or (0, 0, 1, 1)
    stencil = stencil.crop((x - line, y - line, right + line, bottom + line))
    inside, core = np.asarray(stencil) > 127, np.asarray(stencil.filter(ImageFilter.MinFilter(2 * line + 1))) > 127
    opacity = np.where(core, 255 * _OPACITY, 255 * inside).astype(np.uint8)
    canvas.paste(colour, (round(left * zoom) + x - line, round(top * zoom) + y - line), Image.fromarray(opacity))


def draw_objects(image: Image.Image, marks: Sequence[Mark], width: int | None = None) -> Image.Image:
    """Returns a copy, resized to `width`, with each object in a different colour. The first objects go on top."""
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
    """Returns a copy with each pixel tinted by its class and the larger classes named. Unknown ids stay untinted."""
    canvas = _resized(image, width)
    rows, columns = (np.arange(new) * old // new for new, old in zip(canvas.size[::-1], class_ids.shape))
    class_ids = class_ids[rows][:, columns]
    known = class_ids < len(names)
    tinted = Image.blend(canvas, Image.fromarray(colours[np.where(known, class_ids, 0)]), _OPACITY)
    canvas.paste(tinted, mask=Image.fromarray(known))
    step = max(1, min(canvas.size) // _SAMPLED_SIDE)
    sampled = class_ids[::step, ::step]
    for label, count in zip(*np.unique(sampled, return_counts=True)):
        if label < len(names) and count >= _SMALLEST_NAMED_SHARE * sampled.size:
            points = np.argwhere(sampled == label)
            y, x = step * points[np.square(points - np.median(points, 0)).sum(1).argmin()]
            _draw_caption(canvas, names[label], x, y, tuple(colours[label].tolist()))
    return canvas


def draw_title(image: Image.Image, text: str, colour: Colour, width: int | None = None) -> Image.Image:
    """Returns a copy with the text in its top left corner."""
    canvas = _resized(image, width)
    _draw_caption(canvas, text, 0, 0, colour)
    return canvas
