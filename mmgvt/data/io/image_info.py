"""Reading the properties of many image files at once."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Callable, Iterable, NamedTuple, Sequence, TypeVar

import numpy as np
from PIL import Image

from ...utils.progress import track
from ..findings import Defect
from ..records import Size
from . import jpeg
from .images import EXIF_ORIENTATION, channels_of, is_deep, open_image, read_array

_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_BATCH = 256  # files that a process reads at a time, at most
_MAX_SERIAL_JOBS = 200  # for fewer files, starting processes does not pay
_MAX_PROCESSES = 16
_HASHED_BYTES = 1 << 14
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


def _signature(grey: Image.Image) -> Signature:
    lowest, highest = grey.getextrema()
    if lowest == highest:
        return Signature(b'', b'')
    dct = _COSINES @ np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BOX), np.float32) @ _COSINES.T * _EMPHASIS
    scaled = (dct * (127 / (np.abs(dct).max() + 1e-9))).round().astype(np.int8)
    return Signature(hashlib.blake2b(grey.tobytes(), digest_size=8).digest(), scaled.tobytes())


class ImageInfo(NamedTuple):
    size: Size  # as shown, after any EXIF rotation
    is_transposed: bool  # whether EXIF swaps the two
    channels: int
    is_8_bit: bool  # and not an array
    signature: Signature
    split_hash: bytes  # a digest of the file's size and middle, which no decoder's version changes


def _split_hash(path: Path) -> bytes:
    with open(path, 'rb') as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size // 2 - _HASHED_BYTES // 2))
        return hashlib.blake2b(b'%d' % size + file.read(_HASHED_BYTES), digest_size=8).digest()


def read_image_info(path: Path) -> ImageInfo:
    """Reads an image's properties. It decodes the whole file, since a damaged file may have a good header."""
    array = read_array(path)
    if array is not None:
        grey = Image.fromarray(array.mean(2, dtype=np.float32))
        return ImageInfo(grey.size, False, array.shape[2], False, _signature(grey), _split_hash(path))
    with open_image(path) as image:
        (width, height), channels = image.size, channels_of(image)
        is_transposed = image.getexif().get(EXIF_ORIENTATION, 1) in _QUARTER_TURNS and image.format != 'TIFF'
        small = jpeg.decode_small(path) if image.format in ('JPEG', 'MPO') and jpeg.can_find_damage() else None
        if small is None:
            image.draft('L', (1, 1))  # a JPEG then decodes at an eighth of its size
            grey = image.convert('F' if is_deep(image) else 'L')
        else:
            grey = Image.fromarray(small)
        size = (height, width) if is_transposed else (width, height)
        return ImageInfo(size, is_transposed, channels, not is_deep(image), _signature(grey), _split_hash(path))


def _result_or_defect(function: Callable[[Job], Result], job: Job) -> Result | Defect:
    try:
        return function(job)
    except Defect as defect:
        return defect
    except Exception as error:  # decoders raise all kinds; each becomes that file's defect
        detail = str(error) or type(error).__name__
        return Defect('Files are damaged or unreadable', detail, 'Copy them again, or remove them and their labels.')


def map_files(function: Callable[[Job], Result], jobs: Sequence[Job], what: str) -> list[Result | Defect]:
    """Returns `function` of each job, or the `Defect` that it failed with. Many jobs run in several processes."""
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
