"""The one reader of images and label maps, for checking, training and predicting."""

from __future__ import annotations

import math
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence, cast

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from ..findings import Defect
from ..records import Size
from .jpeg import decode_jpeg
from .names import UNREADABLE_SUFFIXES

MAX_PIXELS = 100_000_000
MAX_VALUES = 4 * MAX_PIXELS  # of an array with many channels
COLOUR = 1 << 24  # marks a label as a colour, whose red, green and blue are the three bytes below
UNREADABLE, CONVERT = 'Images are in a format that cannot be read', 'Convert them to JPEG or PNG.'
EXIF_ORIENTATION = 274
_QUARTER_TURNS = (5, 6, 7, 8)  # the orientations that swap width and height
_TIFF_BITS, _TIFF_SAMPLES, _TIFF_FORMAT, _GDAL_NODATA = 258, 277, 339, 42113
_TIFF_ALPHA = ((1,), (2,))  # as the only extra sample
_PNG_DEPTH_BYTE = 24


class Raster(NamedTuple):
    """An image's (H, W, C) pixels, with what its file says about them."""

    pixels: np.ndarray
    has_alpha: bool = False  # the last channel is marked as transparency
    nodata: float | None = None  # GDAL's mark for a pixel without a value
    is_transposed: bool = False  # the file's orientation has swapped width and height
    full_size: Size | None = None  # before any shrinking


def is_unreadable(path: Path) -> bool:
    return path.suffix.lower() in UNREADABLE_SUFFIXES


def require_readable_size(pixels: int, values: int = 0) -> None:
    """Raises a `Defect` if an image is too large, before any memory is taken for it."""
    if pixels > MAX_PIXELS or values > MAX_VALUES:
        what = f'Images have more than {MAX_PIXELS:,} pixels, or {MAX_VALUES:,} values'
        raise Defect(what, f'{max(pixels, values):,}', 'Cut them into smaller ones.')


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Opens an image with Pillow, which reads only its header. Raises a `Defect` for its format or its size."""
    if is_unreadable(path):
        raise Defect(UNREADABLE, path.suffix, CONVERT)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore', Image.DecompressionBombWarning)
            image = Image.open(path)
    except Image.DecompressionBombError:
        require_readable_size(2 * MAX_PIXELS)
        raise
    with image:
        require_readable_size(image.width * image.height)
        yield image


def _turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF or TIFF orientation to (H, W, C) pixels."""
    pixels = pixels.swapaxes(0, 1) if orientation in _QUARTER_TURNS else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _nodata(tag: object) -> float | None:
    with suppress(TypeError, ValueError):
        value = float(cast(str, tag))
        return value if math.isfinite(value) else None
    return None


def _read_npy(path: Path) -> Raster:
    """Reads (H, W), (H, W, C) or (C, H, W). The channels come first if that axis is the shortest, and the last long."""
    array = np.load(path, mmap_mode='r', allow_pickle=False)
    require_readable_size(0, array.size)
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in 'buif':
        raise Defect('Arrays are not images', f'{array.dtype}, {array.shape}', 'Save numbers as (H, W, bands).')
    array = np.atleast_3d(np.array(array))
    return Raster(np.moveaxis(array, 0, 2) if array.shape[0] < min(array.shape[1:]) and array.shape[2] > 4 else array)


def _read_deep_png(path: Path) -> Raster | None:
    """Reads a 16-bit colour PNG, of which Pillow would keep only the high bytes. Returns None for other files."""
    with open_image(path) as image, open(path, 'rb') as file:
        if image.format != 'PNG' or image.mode not in ('RGB', 'RGBA') or file.read(32)[_PNG_DEPTH_BYTE] != 16:
            return None
    import cv2

    array = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    if array is None:
        raise OSError('the PNG data is damaged')
    return Raster(array[..., ::-1])


def _pillow_reads_page(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Returns whether Pillow keeps every value of a TIFF's first page."""
    samples, bits = image.tag_v2.get(_TIFF_SAMPLES, 1), max(image.tag_v2.get(_TIFF_BITS, (1,)))
    kind = 'uif'[min(max(image.tag_v2.get(_TIFF_FORMAT, (1,))), 3) - 1]
    is_plain_band = samples == 1 and f'{kind}{bits}' in ('u16', 'f32') and image.tag_v2.prefix == b'II'
    is_8_bit = kind == 'u' and bits <= 8 and samples == len(image.getbands()) and image.mode != 'RGBX'
    return is_8_bit or is_plain_band


def _read_tiff(path: Path) -> Raster | None:
    """Reads a TIFF's image at full size, with pages of that size as its bands. Returns None to leave it to Pillow."""
    suits_pillow = False
    with suppress(UnidentifiedImageError), open_image(path) as image:
        if not isinstance(image, TiffImagePlugin.TiffImageFile):  # another kind of file under that name
            return None
        suits_pillow = _pillow_reads_page(image)
        if suits_pillow and not image.is_animated:
            return None
    import tifffile

    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        page, axes = cast(Any, series.keyframe), series.axes
        if suits_pillow and series.shape == page.shape:  # the other pages are overviews
            return None
        require_readable_size(page.imagewidth * page.imagelength, series.size)
        if sum(side > 1 for side, axis in zip(series.shape, axes) if axis not in 'YX') > 1:
            raise Defect('TIFFs hold several images', series.shape, 'Save each image as a file of its own.')
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            what = 'TIFFs have a compression that cannot be read'
            raise Defect(what, repr(page.compression), 'pip install imagecodecs, or save them uncompressed.')
        array = np.moveaxis(series.asarray(), (axes.index('Y'), axes.index('X')), (0, 1))
        orientation = int(page.tags.valueof(EXIF_ORIENTATION, 1))
        pixels = _turned(array.reshape(*array.shape[:2], -1), orientation)
        has_alpha = pixels.shape[2] in (2, 4) and tuple(page.extrasamples) in _TIFF_ALPHA
        return Raster(pixels, has_alpha, _nodata(page.tags.valueof(_GDAL_NODATA)), orientation in _QUARTER_TURNS)


def read_array(path: Path) -> Raster | None:
    """Reads what Pillow would refuse or truncate (.npy, deep colour, many bands). Returns None for other files."""
    readers = {'.npy': _read_npy, '.tif': _read_tiff, '.tiff': _read_tiff, '.png': _read_deep_png}
    reader = readers.get(path.suffix.lower())
    return reader(path) if reader else None


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # Pillow turns a TIFF as it loads it
    return ImageOps.exif_transpose(image) if image.getexif().get(EXIF_ORIENTATION, 1) != 1 else image


def from_pillow(stored: Image.Image) -> Raster:
    """Returns a PIL image's pixels: grey of any depth, or RGB, with any alpha channel last."""
    is_transposed = stored.format != 'TIFF' and stored.getexif().get(EXIF_ORIENTATION, 1) in _QUARTER_TURNS
    nodata, image = _nodata(getattr(stored, 'tag_v2', {}).get(_GDAL_NODATA)), _upright(stored)
    if image.mode not in ('L', 'LA', 'RGB', 'RGBA', 'F') and not image.mode.startswith('I'):
        image = image.convert('L' if image.mode == '1' else 'RGB')
    return Raster(np.atleast_3d(np.asarray(image)), image.mode in ('LA', 'RGBA'), nodata, is_transposed)


def read_raster(path: Path, min_side: int = 0, strict: bool = True) -> Raster:
    """Reads an image file, with its EXIF rotation applied and its colours in RGB order.

    Args:
        path: The file.
        min_side: Lets a JPEG shrink to this shorter side, which is faster. `full_size` is then the size as stored.
        strict: Whether damage inside a JPEG is an error.
    """
    if raster := read_array(path):
        return raster
    with open_image(path) as image:
        is_jpeg = strict and image.format in ('JPEG', 'MPO')
        pixels = decode_jpeg(path, image.mode == 'L', min_side) if is_jpeg else None
        if pixels is None or image.mode == 'CMYK':
            return from_pillow(image)
        orientation = image.getexif().get(EXIF_ORIENTATION, 1)
        is_transposed = orientation in _QUARTER_TURNS
        size = (image.height, image.width) if is_transposed else image.size
        return Raster(_turned(pixels, orientation), False, None, is_transposed, size)


def pack_colours(colours: np.ndarray | Sequence[int]) -> np.ndarray:
    """Packs (..., 3) RGB bytes into one label each, with the `COLOUR` bit set."""
    red, green, blue = np.moveaxis(np.asarray(colours).astype(np.uint32), -1, 0)
    return COLOUR | red << 16 | green << 8 | blue


def unpack_colours(labels: np.ndarray | int) -> np.ndarray:
    return np.stack([np.asarray(labels) >> shift & 255 for shift in (16, 8, 0)], -1).astype(np.uint8)


def read_label_map(path: Path, by_colour: bool = False) -> np.ndarray:
    """Reads a mask as (H, W) uint32: grey values, palette indices, or colours as `pack_colours` gives them.

    With `by_colour`, grey masks and masks with a palette give their colours too.
    """
    if raster := read_array(path):
        array = raster.pixels[..., :-1] if raster.has_alpha else raster.pixels
    else:
        with open_image(path) as stored:
            image = _upright(stored)
            array = np.atleast_3d(np.asarray(image.convert('RGB') if by_colour else image))
            array = array[..., :-1] if image.mode in ('LA', 'RGBA') and not by_colour else array
    if array.shape[2] == 3 and array.dtype == np.uint8 and (by_colour or (array != array[..., :1]).any()):
        return pack_colours(array)
    labels = array[..., 0].astype(np.uint16)
    is_exact = array.dtype in (np.uint8, np.uint16) and array.shape[2] == 1
    if not is_exact and (labels[..., None] != array).any():
        raise Defect('Masks hold values that are not labels', '', 'Use one whole number to 65535 for each pixel.')
    return labels.astype(np.uint32)
