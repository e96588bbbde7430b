"""Deciding from their pixels whether two image files show the same photo."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
from PIL import Image

from ..io.image_info import grey_of
from ..io.images import read_raster
from ..io.model_input import as_values, without_transparency

_SIDE = 384  # the longest at which images are held; they are compared at half of that
_COLOUR_SIDE = 8
_MAX_GAIN = 2  # by which a copy may be brighter or darker
# What compression and resizing may change, in levels of 255: anywhere, at an edge by a share of its contrast, on
# average, and in the colour of a patch. A small object that only one image has changes more.
_NOISE, _EDGE_SHARE, _MEAN_ERROR, _COLOUR_ERROR = 10, 0.3, 3, 12
_CLIPPED_ERROR, _MIN_UNCLIPPED = 8, 0.2  # what clipped tones may change on average, and the share that must be left
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_MIN_MATCHES, _MIN_OVERLAP, _MIN_CORRELATION = 8, 0.3, 0.9  # of a copy that was cropped or turned by any angle
_MIN_MOVEMENT = 0.03  # of the image's side; less is the shaking of a fixed camera


class _Thumbnail(NamedTuple):
    grey: np.ndarray  # (H, W), from 0 to 255
    colour: np.ndarray  # (8, 8, 3), each patch's difference from grey
    bands: np.ndarray  # (H, W, 3), those of an 8-bit colour image, or else its grey


def _resized(grey: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    image = Image.fromarray(np.ascontiguousarray(grey, np.float32))
    return np.asarray(image.resize((max(1, shape[1]), max(1, shape[0])), Image.Resampling.BILINEAR))


def _resized_bands(bands: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    image = Image.fromarray(np.ascontiguousarray(bands))
    return np.asarray(image.resize((max(1, shape[1]), max(1, shape[0])), Image.Resampling.BILINEAR))


def _thumbnail(path: Path) -> _Thumbnail:
    raster = read_raster(path, _SIDE)
    pixels = as_values(without_transparency(raster), raster.nodata)
    grey = np.asarray(grey_of(pixels), np.float32)
    colour: np.ndarray = np.zeros((_COLOUR_SIDE, _COLOUR_SIDE, 3))
    if pixels.dtype != np.uint8:
        grey = (grey - grey.min()) * (255 / (np.ptp(grey) or 1))
    elif pixels.shape[2] == 3:
        colour = np.asarray(Image.fromarray(pixels).resize(colour.shape[:2], Image.Resampling.BILINEAR), float)
    factor = min(1, _SIDE / max(grey.shape))
    grey = _resized(grey, [round(side * factor) for side in grey.shape])
    is_colour = pixels.dtype == np.uint8 and pixels.shape[2] == 3
    bands = _resized_bands(pixels if is_colour else np.dstack([grey.round().astype(np.uint8)] * 3), grey.shape)
    return _Thumbnail(grey, colour - colour.mean(2, keepdims=True), bands)


def _orientations(image: _Thumbnail) -> Iterator[_Thumbnail]:
    for mirrored in image, _Thumbnail(*map(np.fliplr, image)):
        yield from (_Thumbnail(*(np.rot90(each, turns) for each in mirrored)) for turns in range(4))


def _local_contrast(grey: np.ndarray) -> np.ndarray:
    padded, (height, width) = np.pad(grey, 1, 'edge'), grey.shape
    return np.ptp([padded[y : y + height, x : x + width] for y in range(3) for x in range(3)], axis=0)


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    """Returns whether two grey images of one size and brightness differ only as saving and resizing would make them."""
    error = np.abs(one - other)
    if error.mean() > _MEAN_ERROR:
        return False
    return bool((error <= _NOISE + _EDGE_SHARE * np.minimum(_local_contrast(one), _local_contrast(other))).all())


def _agree_but_for_clipping(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether two (H, W, 3) images agree in the tones that a change of brightness has clipped in neither."""
    shape = np.minimum(first.shape[:2], second.shape[:2])
    one, other = (_resized_bands(bands, shape).astype(np.float32) for bands in (first, second))
    is_free = (np.minimum(one, other) > _NOISE) & (np.maximum(one, other) < 255 - _NOISE)
    if is_free.mean() < _MIN_UNCLIPPED:
        return False
    gain = one[is_free].std() / (other[is_free].std() or 1)
    offset = one[is_free].mean() - gain * other[is_free].mean()
    lowest, highest = max(0, offset), min(255, 255 * gain + offset)
    greys = (np.clip(bands, lowest, highest) @ _LUMA for bands in (one, gain * other + offset))
    return _agree(*(_resized(grey, shape // 2) for grey in greys))


def _are_alike(first: _Thumbnail, second: _Thumbnail) -> bool:
    """Returns whether two images differ only as saving, resizing and a change of brightness would make them."""
    gain = float(first.grey.std() / (second.grey.std() or 1))
    if not 1 / _MAX_GAIN <= gain <= _MAX_GAIN or np.abs(first.colour - gain * second.colour).max() > _COLOUR_ERROR:
        return False
    shape = np.minimum(first.grey.shape, second.grey.shape) // 2
    one, other = (grey - grey.mean() for grey in (_resized(first.grey, shape), _resized(second.grey, shape)))
    other *= one.std() / (other.std() or 1)
    if np.abs(one - other).mean() > _CLIPPED_ERROR:
        return False
    return _agree(one, other) or _agree_but_for_clipping(first.bands, second.bands)


def _is_moved_copy(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether one grey image is the other, cropped, zoomed or turned. Matched keypoints give the movement."""
    import cv2

    first, second = (_resized(x, [side * _SIDE // max(x.shape) for side in x.shape]) for x in (first, second))
    orb: Any = cv2.ORB.create(fastThreshold=5)
    (points, features), (others, other_features) = (orb.detectAndCompute(np.uint8(x), None) for x in (first, second))
    if min(len(points), len(others)) < _MIN_MATCHES:
        return False
    matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(features, other_features)
    if len(matches) < _MIN_MATCHES:
        return False
    source, target = np.array([[points[x.queryIdx].pt, others[x.trainIdx].pt] for x in matches]).transpose(1, 0, 2)
    movement, is_inlier = cv2.estimateAffine2D(source.copy(), target.copy())
    if movement is None or is_inlier.sum() < _MIN_MATCHES:
        return False
    if np.abs(source - target)[is_inlier.ravel() > 0].max() < _MIN_MOVEMENT * _SIDE:
        return False
    moved: np.ndarray = cv2.warpAffine(first, movement, second.shape[::-1], borderValue=np.nan)
    shared = (moved > 1) & (second > 1)  # turning fills the corners with black
    if shared.mean() < _MIN_OVERLAP or not (moved[shared].std() and second[shared].std()):
        return False
    return bool(np.corrcoef(moved[shared], second[shared])[0, 1] >= _MIN_CORRELATION)


class Comparison(NamedTuple):
    """An image, and the few others that it may be a copy of."""

    image: Path
    lookalikes: Sequence[Path]  # by their perceptual hashes
    namesakes: Sequence[Path]  # whose names suggest an augmentation, which is dearer to rule out


def is_copy(comparison: Comparison) -> bool:
    """Returns whether the image shows the same photo as any of the others."""
    image = _thumbnail(comparison.image)
    for path in dict.fromkeys([*comparison.lookalikes, *comparison.namesakes]):
        other = _thumbnail(path)
        if any(_are_alike(each, other) for each in _orientations(image)):
            return True
        if path in comparison.namesakes and any(_is_moved_copy(x, other.grey) for x in (image.grey, image.grey[::-1])):
            return True
    return False
