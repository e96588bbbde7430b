"""The one reader of images and label maps, for checking, training and predicting."""

from __future__ import annotations

import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator, Sequence, Tuple, cast

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from ..findings import Defect
from .names import UNREADABLE_SUFFIXES

Window = Tuple[int, int, int, int]  # left, top, right, bottom

MAX_PIXELS = 100_000_000
MAX_VALUES = 4 * MAX_PIXELS  # of an array with many channels
COLOUR = 1 << 24  # marks a label as a colour, whose red, green and blue are the three bytes below
UNREADABLE, CONVERT = 'Images are in a format that cannot be read', 'Convert them to JPEG or PNG.'
EXIF_ORIENTATION = 274
_TIFF_BITS, _TIFF_SAMPLES = 258, 277
_PNG_DEPTH_BYTE = 24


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


def _deep_colour_png(path: Path) -> np.ndarray | None:
    """Reads a 16-bit colour PNG, of which Pillow would keep only the high bytes. Returns None for other files."""
    with open_image(path) as image, open(path, 'rb') as file:
        if image.format != 'PNG' or image.mode not in ('RGB', 'RGBA') or file.read(32)[_PNG_DEPTH_BYTE] != 16:
            return None
    import cv2

    array = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    if array is None:
        raise OSError('the PNG data is damaged')
    return array[..., ::-1]


def _deep_tiff(path: Path) -> np.ndarray | None:
    with suppress(UnidentifiedImageError), open_image(path) as any_image:
        if any_image.format != 'TIFF':  # another kind of file under that name
            return None
        image = cast(TiffImagePlugin.TiffImageFile, any_image)
        samples, bits = image.tag_v2.get(_TIFF_SAMPLES, 1), max(image.tag_v2.get(_TIFF_BITS, (1,)))
        if image.n_frames == 1 and samples == len(image.getbands()) and (samples == 1 or bits == 8):
            return None
    import tifffile

    with tifffile.TiffFile(path) as file:
        require_readable_size(0, file.series[0].size)
        return file.asarray()


def read_array(path: Path) -> np.ndarray | None:
    """Reads what Pillow would refuse or truncate (.npy, deep colour, many channels) as (H, W, C), or returns None."""
    suffix, array = path.suffix.lower(), None
    if suffix == '.npy':
        array = np.load(path, mmap_mode='r', allow_pickle=False)
        require_readable_size(0, array.size)
    elif suffix in ('.tif', '.tiff'):
        array = _deep_tiff(path)
    elif suffix == '.png':
        array = _deep_colour_png(path)
    if array is None:
        return None
    if array.ndim not in (2, 3) or not array.size or not np.isfinite(array).all():
        raise ValueError(f'an image needs 2 or 3 axes and finite values; its shape is {array.shape}')
    array = np.atleast_3d(np.array(array))
    return np.moveaxis(array, 0, 2) if array.shape[0] < min(array.shape[1:]) and suffix != '.png' else array


def channels_of(image: Image.Image) -> int:
    """Returns an image's number of channels. An alpha channel counts only if it is used."""
    if image.mode == 'RGBA' and image.getchannel('A').getextrema() != (255, 255):
        return 4
    return 1 if image.mode in ('1', 'L', 'LA', 'F') or image.mode.startswith('I') else 3


def is_deep(image: Image.Image) -> bool:
    """Returns whether an image's values have more than 8 bits."""
    return image.mode == 'F' or image.mode.startswith('I')


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # Pillow turns a TIFF as it loads it
    return ImageOps.exif_transpose(image) if image.getexif().get(EXIF_ORIENTATION, 1) != 1 else image


def read_pixels(path: Path, channels: int | None = None, window: Window | None = None) -> np.ndarray:
    """Reads an image as (H, W, C), with its EXIF rotation applied and its colours in RGB order.

    `channels` converts between grey and colour, and `window` crops the rotated image.
    """
    array = read_array(path)
    if array is not None and window:
        array = array[window[1] : window[3], window[0] : window[2]]
    elif array is None:
        with open_image(path) as stored:
            image = _upright(stored).crop(window) if window else _upright(stored)
            mode = {1: 'L', 3: 'RGB', 4: 'RGBA'}.get(channels or channels_of(image))
            converts = mode not in (None, 'RGBA', image.mode) and not is_deep(image)
            array = np.atleast_3d(np.asarray(image.convert(mode) if converts else image))
    if channels not in (None, array.shape[2]):
        raise ValueError(f'{path} has {array.shape[2]} channel(s), and the model takes {channels}')
    return array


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
    array = read_array(path)
    if array is None:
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
