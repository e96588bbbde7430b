"""`ModelInput`, which records the pixels that a model was trained on, and converts any image to them or refuses it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple, Sequence, Union

import numpy as np
from PIL import Image

from ...errors import InputError
from .images import Raster, from_pillow, read_raster

ImageSource = Union[str, os.PathLike, np.ndarray, Image.Image]

USUAL_NODATA = (-9999, -32767, -32768)  # each marks a missing value if it is an image's lowest
MAX_VALUE = 1e30  # GIS tools mark missing values with the ends of float32's range
_MAX_OUTSIDE = 0.01  # the share of an image's values that may lie far outside the model's range, as hot pixels do
_MIN_UNSCALED_PEAK = 8  # if every training image reached this, an image that stays under 1 has been rescaled


def without_transparency(raster: Raster) -> np.ndarray:
    """Returns the pixels without an alpha channel, unless that is a band of data: varied, and mostly half-clear."""
    if not raster.has_alpha:
        return raster.pixels
    alpha = raster.pixels[..., -1]
    is_band = raster.pixels.shape[2] == 4 and ((alpha != 0) & (alpha != alpha.max())).mean() > 0.5
    return raster.pixels if is_band else raster.pixels[..., :-1]


def as_values(pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    """Returns 8-bit pixels as bytes, and any others as new float32 values with NaN wherever a value is missing."""
    if pixels.dtype.kind == 'b' or pixels.dtype == np.uint8:
        return pixels * np.uint8(255) if pixels.dtype.kind == 'b' else pixels
    with np.errstate(over='ignore'):
        values = pixels.astype(np.float32)
        values[~(np.abs(values) < MAX_VALUE)] = np.nan
        if nodata is not None:
            values[values == np.float32(nodata)] = np.nan
    if (lowest := np.fmin.reduce(values, None)) in USUAL_NODATA:
        values[values == lowest] = np.nan
    return values


def range_of(values: np.ndarray) -> tuple[float, float] | None:
    """Returns the lowest and the highest value that is not NaN, or None if there is none."""
    low, high = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
    return None if np.isnan(low) else (low, high)


def _raster_of(image: ImageSource, strict: bool) -> Raster:
    if isinstance(image, Image.Image):
        is_untouched = getattr(image, 'tile', None) and not image.tell() and not getattr(image, 'decoderconfig', ())
        if is_untouched and os.path.isfile(name := getattr(image, 'filename', '')):
            return read_raster(Path(os.fsdecode(name)), strict=strict)  # Pillow would drop low bytes and bands
        return from_pillow(image)
    if isinstance(image, (str, os.PathLike)):
        return read_raster(Path(image).expanduser(), strict=strict)
    if not isinstance(image, np.ndarray):
        raise InputError(f'An image is a path, a PIL image or a NumPy array, not a {type(image).__name__}')
    if image.ndim not in (2, 3) or not image.size or image.dtype.kind not in 'buif':
        raise InputError(f'An image is numbers of shape (height, width, channels), got {image.dtype} {image.shape}')
    if np.ma.is_masked(image) and image.dtype != np.uint8:  # as rasterio gives nodata
        return Raster(np.atleast_3d(np.ma.filled(image.astype(np.float32), np.nan)))
    return Raster(np.atleast_3d(np.array(image)))  # a copy, since a camera fills the same array again


class ModelInput(NamedTuple):
    """The pixels that a model was trained on. The default is 8-bit colour.

    Attributes:
        channels: Their number. Colours are in RGB order.
        dtype: The training images' type, by its NumPy name. None if that is not known.
        value_range: The lowest and the highest value in the data.
        nodata: The value that marks a missing pixel in an image that has no nodata tag itself.
        min_peak: The largest magnitude in the darkest image of the data.
    """

    channels: int = 3
    dtype: str | None = 'uint8'
    value_range: Sequence[float] = (0, 255)
    nodata: float | None = None
    min_peak: float = 0

    def __str__(self) -> str:
        low, high = self.value_range
        return f'{self.channels} channel(s) of {self.dtype or "values"} from {low:g} to {high:g}'

    def to_dict(self) -> dict[str, Any]:
        """Returns plain data, for a config or for JSON. `ModelInput(**data)` is its inverse."""
        return dict(self._asdict(), value_range=list(self.value_range))

    def convert(self, image: ImageSource, strict: bool = True) -> np.ndarray:
        """Returns a file, a PIL image, an RGB array or a video frame as (H, W, channels) pixels for the model.

        An 8-bit model gets uint8. Any other gets float32, with NaN wherever a value is missing. Grey and colour are
        converted to each other, and transparency is dropped. Values are never rescaled, since an image does not say
        what its full scale is: a 16-bit file often holds 12 bits. Without `strict`, damage inside a JPEG passes.

        Raises:
            InputError: If the image is damaged, or its channels, its type or its values are not the model's.
        """
        name = os.fspath(image) if isinstance(image, (str, os.PathLike)) else 'the image'
        try:
            raster = _raster_of(image, strict)
        except (InputError, ImportError, MemoryError):
            raise
        except Exception as error:  # decoders raise all kinds
            raise InputError(f'Cannot read {name}: {error}') from error
        values = as_values(raster.pixels, self.nodata if raster.nodata is None else raster.nodata)
        pixels = self._with_channels(values, raster.has_alpha)
        if pixels is None:
            difference: str | None = f'has shape {values.shape}, not (height, width, {self.channels})'
        else:
            difference = self._difference(pixels, raster.pixels.dtype)
        if difference or pixels is None:
            raise InputError(f'The model takes {self}, and {name} {difference}.')
        return pixels

    def _with_channels(self, pixels: np.ndarray, has_alpha: bool) -> np.ndarray | None:
        is_8_bit = pixels.dtype == np.uint8
        if pixels.shape[2] != self.channels and (has_alpha or (is_8_bit and pixels.shape[2] == 4)):
            pixels = pixels[..., :-1]
        change = pixels.shape[2], self.channels
        if change == (1, 3) and is_8_bit:
            return pixels.repeat(3, 2)
        if change == (3, 1) and is_8_bit:
            return np.array(Image.fromarray(pixels).convert('L'))[..., None]
        if change == (3, 1) and all(np.array_equal(pixels[..., 0], pixels[..., i], equal_nan=True) for i in (1, 2)):
            return pixels[..., :1]
        return pixels if pixels.shape[2] == self.channels else None

    def _difference(self, pixels: np.ndarray, stored: np.dtype) -> str | None:
        """Says how an image's values are unlike the model's, or returns None if they fit."""
        if self.dtype == 'uint8' and pixels.dtype == np.uint8:
            return None
        found = range_of(pixels)
        difference = f'has {stored.name}' + (f' from {found[0]:g} to {found[1]:g}' if found else '')
        difference += '. Scale and convert it as the training images were'
        if self.dtype == 'uint8' or (self.dtype and pixels.dtype == np.uint8):
            return difference
        if found is None:
            return None
        (low, high), peak = self.value_range, max(map(abs, found))
        lowest, highest = 2 * low - high, 2 * high - low
        is_outside = found[0] < lowest or found[1] > highest
        if is_outside and ((pixels < lowest) | (pixels > highest)).mean() > _MAX_OUTSIDE:
            return difference
        is_rescaled = stored.kind == 'f' and found[0] < found[1] and peak <= 1 and self.min_peak >= _MIN_UNSCALED_PEAK
        return difference if is_rescaled else None


def read_pixels(path: Path) -> np.ndarray:
    """Reads an image for showing, as (H, W, C) with all its bands. A missing value is NaN."""
    raster = read_raster(path, strict=False)
    return as_values(without_transparency(raster), raster.nodata)
