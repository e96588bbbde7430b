"""Keeps decoded images on disk during a run, so that a tile costs its own pixels and not its whole image's."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import uuid
import warnings
import weakref
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Callable, Sequence

import cv2
import numpy as np

from ...data.records import Size

Reader = Callable[[Path], np.ndarray]

_MAX_RESIZED_CHANNELS = 4  # that OpenCV averages at once


def _shrunk(pixels: np.ndarray, size: Size) -> np.ndarray:
    if size == pixels.shape[1::-1]:
        return pixels
    parts = np.split(pixels, range(_MAX_RESIZED_CHANNELS, pixels.shape[2], _MAX_RESIZED_CHANNELS), 2)
    return np.dstack([cv2.resize(np.ascontiguousarray(part), size, interpolation=cv2.INTER_AREA) for part in parts])


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not one of its workers
        shutil.rmtree(folder, ignore_errors=True)


class PixelCache:
    """A temporary folder of images as .npy files, which a dataloader's workers share.

    It leaves half of the disk's free space alone. Beyond that, images are decoded for each tile.
    """

    def __init__(self) -> None:
        self.folder = Path(tempfile.gettempdir(), f'mmgvt-tiles-{uuid.uuid4().hex}')
        self._reserve = shutil.disk_usage(self.folder.parent).free // 2
        weakref.finalize(self, _remove, self.folder, os.getpid())

    def clear(self) -> None:
        _remove(self.folder, os.getpid())

    def _file(self, image: Path, size: Size) -> Path:
        return self.folder / f'{hashlib.sha256(os.fsencode(image)).hexdigest()[:32]}_{size[0]}x{size[1]}.npy'

    def load(self, image: Path, read: Reader, sizes: Sequence[Size], level: int) -> np.ndarray:
        """Returns an image at `sizes[level]`, as a memory map if it can. One decoding stores it at all `sizes`."""
        with suppress(OSError):
            return np.load(self._file(image, sizes[level]), mmap_mode='r')
        pixels = np.ascontiguousarray(read(image))
        if shutil.disk_usage(self.folder.parent).free - pixels.nbytes < self._reserve:
            warnings.warn(f'{self.folder.parent} is too full, so tiles load slowly. Set TMPDIR.', stacklevel=1)
            return _shrunk(pixels, sizes[level])
        levels = list(accumulate(sizes, _shrunk, initial=pixels))[1:]  # each is made from the one before
        partial = self.folder / f'{uuid.uuid4().hex}.npy'
        with suppress(OSError):  # a full disk only costs time
            self.folder.mkdir(0o700, exist_ok=True)
            for size, each in zip(sizes, levels):
                np.save(partial, each)
                partial.replace(self._file(image, size))
        return levels[level]
