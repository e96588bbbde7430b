"""Reading the properties of many image files at once."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable, Iterable, NamedTuple, Sequence, TypeVar

import numpy as np
from PIL import Image

from ...utils.progress import track
from ...utils.remedies import import_problem
from ..findings import Defect
from ..records import Size
from .images import read_raster
from .model_input import as_values, range_of, without_transparency

_DECODED_SIDE = 48  # a JPEG is decoded small, but with enough pixels to hash as a PNG of it would
_BATCH = 256  # files that a process reads at a time, at most
_MAX_SERIAL_JOBS = 200  # for fewer files, starting processes does not pay
_MAX_PROCESSES = 16
_HASHED_BYTES = 1 << 14
_LFS_START = b'version https://git-lfs.'
_SIDE, FREQUENCIES = 16, 8  # of the thumbnail, and of the part of its cosine transform that is kept
_COSINES = np.cos(np.pi * np.arange(FREQUENCIES)[:, None] * (np.arange(_SIDE) + 0.5) / _SIDE).astype(np.float32)
_RANKS = np.arange(FREQUENCIES, dtype=np.float32)
_EMPHASIS = np.hypot(_RANKS[:, None], _RANKS)  # fine detail is faint, and tells photos apart best

Job = TypeVar('Job')
Result = TypeVar('Result')


class Signature(NamedTuple):
    """Two hashes of an image. Both are empty for an image of one flat tone, which is a duplicate of nothing."""

    digest: bytes  # of the exact pixels
    phash: bytes  # a perceptual hash, which resizing and compressing hardly change


def grey_of(pixels: np.ndarray) -> Image.Image:
    """Returns the brightness of (H, W, C) pixels. A pixel without a value is as dark as the darkest."""
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).convert('L')
    grey = pixels.mean(2, dtype=np.float32)
    return Image.fromarray(np.nan_to_num(grey, nan=np.nan_to_num(np.fmin.reduce(grey, None))))


def _signature(pixels: np.ndarray) -> Signature:
    grey = grey_of(pixels)
    lowest, highest = grey.getextrema()
    if lowest == highest:
        return Signature(b'', b'')
    dct = _COSINES @ np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BOX), np.float32) @ _COSINES.T * _EMPHASIS
    scaled = (dct * (127 / (np.abs(dct).max() + 1e-9))).round().astype(np.int8)
    return Signature(hashlib.blake2b(pixels.tobytes(), digest_size=8).digest(), scaled.tobytes())


class ImageInfo(NamedTuple):
    size: Size  # as shown, after any EXIF rotation
    is_transposed: bool  # whether EXIF swaps the two
    channels: int  # without an alpha channel that is mere transparency
    stored_channels: int  # with it
    dtype: str
    value_range: tuple[float, float] | None  # of the pixels that have a value; None if the image is 8-bit, or has none
    nodata: float | None  # as the file's tag gives it
    has_missing: bool  # whether some pixels have no value
    signature: Signature
    split_hash: bytes  # a digest of the file's size and middle, which no decoder's version changes

    @property
    def is_8_bit(self) -> bool:
        return self.dtype == 'uint8'


def _split_hash(path: Path) -> bytes:
    with open(path, 'rb') as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size // 2 - _HASHED_BYTES // 2))
        return hashlib.blake2b(b'%d' % size + file.read(_HASHED_BYTES), digest_size=8).digest()


def read_image_info(path: Path) -> ImageInfo:
    """Reads an image's properties. It decodes the whole file, since a damaged file may have a good header."""
    raster = read_raster(path, _DECODED_SIDE)
    bands = without_transparency(raster)
    pixels, (height, width, stored_channels) = as_values(bands, raster.nodata), raster.pixels.shape
    is_8_bit = pixels.dtype == np.uint8
    return ImageInfo(
        size=raster.full_size or (width, height),
        is_transposed=raster.is_transposed,
        channels=pixels.shape[2],
        stored_channels=stored_channels,
        dtype='uint8' if is_8_bit else bands.dtype.name,
        value_range=None if is_8_bit else range_of(pixels),
        nodata=None if is_8_bit else raster.nodata,
        has_missing=not is_8_bit and bool(np.isnan(pixels).any()),
        signature=_signature(pixels),
        split_hash=_split_hash(path),
    )


def _is_lfs_pointer(path: Path) -> bool:
    with suppress(OSError), open(path, 'rb') as file:
        return file.read(len(_LFS_START)) == _LFS_START
    return False


def _result_or_defect(function: Callable[[Job], Result], job: Job) -> Result | Defect:
    try:
        return function(job)
    except ImportError as error:
        return Defect('Files need a package that is missing', error, import_problem(error) or '')
    except Exception as error:  # decoders raise all kinds; each becomes that file's defect
        if isinstance(job, Path) and _is_lfs_pointer(job):
            return Defect("Files are Git LFS's pointers, and not their content", remedy='Run `git lfs pull`.')
        if isinstance(error, Defect):
            return error
        detail = str(error) or type(error).__name__
        return Defect('Files are damaged or unreadable', detail, 'Copy them again, or remove them and their labels.')


def map_files(function: Callable[[Job], Result], jobs: Sequence[Job], what: str) -> list[Result | Defect]:
    """Returns `function` of each job, or the `Defect` that it failed with. Many jobs run in several processes."""
    if not jobs:
        return []
    processes = min(os.cpu_count() or 1, _MAX_PROCESSES)
    with ProcessPoolExecutor(processes) as pool:
        attempt, batch = partial(_result_or_defect, function), min(_BATCH, len(jobs) // (4 * processes) + 1)
        results = pool.map(attempt, jobs, chunksize=batch) if len(jobs) > _MAX_SERIAL_JOBS else map(attempt, jobs)
        return [result for _, result in zip(track(jobs, f'Reading {len(jobs)} {what}'), results)]


class ImageInfoCache:
    """Reads each of a folder's images once, however many formats ask for it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._known: dict[Path, ImageInfo | Defect] = {}

    def __getitem__(self, image: Path) -> ImageInfo:
        """Returns the properties of an image that `read` has found readable."""
        info = self._known[image]
        assert isinstance(info, ImageInfo)
        return info

    def read(self, images: Iterable[Path]) -> dict[Path, ImageInfo | Defect]:
        """Returns each image's properties, or the reason why it cannot be read."""
        images = list(dict.fromkeys(images))
        new = [image for image in images if image not in self._known]
        self._known.update(zip(new, map_files(read_image_info, [self._root / image for image in new], 'images')))
        return {image: self._known[image] for image in images}
