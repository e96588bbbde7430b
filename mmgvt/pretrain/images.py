"""Square crops of unlabelled images, as (channels, size, size) tensors."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.io.images import read_pixels
from ..errors import InputError

SMALLEST_AREA = 0.3  # of its image, that a random crop covers
_MOST_STRETCH = 4 / 3
_CENTRE_SHARE = 0.9  # of the shorter side, as Swin is scored
FEW_IMAGES = 100  # below this, crops are also recoloured and zoomed further in
_SMALLEST_AREA_OF_FEW, _RECOLOURING = 0.08, 0.25


def read_colour(path: Path) -> Tensor:
    """(3, H, W) RGB bytes."""
    try:
        return torch.from_numpy(np.array(read_pixels(path, 3))).permute(2, 0, 1)
    except (OSError, ValueError) as error:
        raise InputError(f'Cannot read {path}: {error}') from error


def _between(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))


def _resized(image: Tensor, size: int) -> Tensor:
    resized = F.interpolate(image[None].float(), (size, size), mode='bicubic', antialias=True)[0]
    return resized.round().clamp(0, 255).byte() if image.dtype == torch.uint8 else resized


def random_window(image: Tensor, side: float, size: int) -> Tensor:
    """A random part of the image, about `side` pixels across, resized and flipped at random."""
    stretch = _MOST_STRETCH ** _between(-0.5, 0.5)
    side = min(side, *image.shape[1:])
    height, width = (
        max(1, min(round(side * factor), most)) for factor, most in zip((stretch, 1 / stretch), image.shape[1:])
    )
    top, left = int(torch.randint(image.shape[1] - height + 1, ())), int(torch.randint(image.shape[2] - width + 1, ()))
    window = _resized(image[:, top : top + height, left : left + width], size)
    return window.flip(2) if torch.rand(()) < 0.5 else window


def random_crop(image: Tensor, size: int, smallest_area: float = SMALLEST_AREA) -> Tensor:
    """A window that covers a random share of the image."""
    return random_window(image, math.sqrt(_between(smallest_area, 1) * image.shape[1:].numel()), size)


def centre_crop(image: Tensor, size: int) -> Tensor:
    """The middle of the image, for scoring."""
    side = max(1, round(_CENTRE_SHARE * min(image.shape[1:])))
    top, left = (image.shape[1] - side) // 2, (image.shape[2] - side) // 2
    return _resized(image[:, top : top + side, left : left + side], size)


def centre_crops(paths: Sequence[Path], size: int) -> Tensor:
    """A batch of `centre_crop`s."""
    return torch.stack([centre_crop(read_colour(path), size) for path in paths])


def _recoloured(image: Tensor) -> Tensor:
    gain = 1 + _RECOLOURING * (_between(-1, 1) + 0.5 * (2 * torch.rand(3, 1, 1) - 1))
    return (image * gain).clamp(0, 255).byte()


class FolderCrops:
    """Draws batches of random crops of some files. Every file has its turn before any has a second."""

    def __init__(self, paths: Sequence[Path], size: int) -> None:
        self._paths, self._size = paths, size
        self._order = self._in_turn()

    def _in_turn(self) -> Iterator[Path]:
        while True:
            yield from (self._paths[index] for index in torch.randperm(len(self._paths)).tolist())

    def _crop(self, image: Tensor) -> Tensor:
        if len(self._paths) >= FEW_IMAGES:
            return random_crop(image, self._size)
        return _recoloured(random_crop(image, self._size, _SMALLEST_AREA_OF_FEW))

    def __call__(self, count: int) -> Tensor:
        """(count, 3, size, size) RGB bytes. Only a few whole images are in memory at once."""
        crops: list[Tensor] = []
        threads = min(torch.get_num_threads(), 8)
        with ThreadPoolExecutor(threads) as pool:
            while len(crops) < count:
                crops += map(self._crop, pool.map(read_colour, islice(self._order, min(threads, count - len(crops)))))
        return torch.stack(crops)
