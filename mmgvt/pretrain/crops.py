"""Square crops of unlabelled images, for inheriting and for both distillation loops. It needs only torch."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.io.model_input import ModelInput

CropSource = Callable[[int], Tensor]  # draws that many new crops, as (B, channels, size, size) pixels

_MAX_ASPECT_RATIO = 4 / 3
_MIN_AREA = 0.3  # the share of its image that a random crop covers, at least
_CENTER_SHARE = 0.9  # of the shorter side, as Swin is scored
_FEW_IMAGES = 100  # below this, crops are also recoloured and zoomed further in
_MIN_AREA_OF_FEW, _COLOR_JITTER = 0.08, 0.25
_MAX_THREADS = 8


def read_rgb(path: Path) -> Tensor:
    """Reads an image as (3, H, W) RGB bytes."""
    return torch.from_numpy(np.array(ModelInput().convert(path, strict=False))).permute(2, 0, 1)


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))


def _resize(image: Tensor, size: int) -> Tensor:
    resized = F.interpolate(image[None].float(), (size, size), mode='bicubic', antialias=True)[0]
    return resized.round().clamp(0, 255).byte() if image.dtype == torch.uint8 else resized


def random_crop(image: Tensor, size: int, side: float | None = None, min_area: float = _MIN_AREA) -> Tensor:
    """Returns a random part of a (C, H, W) image, resized to `size` x `size` and flipped at random.

    The part is about `side` pixels across. By default it covers a random share of the image, from `min_area` up.
    """
    side = min(side or math.sqrt(_uniform(min_area, 1) * image.shape[1:].numel()), *image.shape[1:])
    stretch = _MAX_ASPECT_RATIO ** _uniform(-0.5, 0.5)
    height = max(1, min(round(side * stretch), image.shape[1]))
    width = max(1, min(round(side / stretch), image.shape[2]))
    top, left = int(torch.randint(image.shape[1] - height + 1, ())), int(torch.randint(image.shape[2] - width + 1, ()))
    crop = _resize(image[:, top : top + height, left : left + width], size)
    return crop.flip(2) if torch.rand(()) < 0.5 else crop


def center_crop(image: Tensor, size: int) -> Tensor:
    """Returns the middle of a (C, H, W) image, resized to `size` x `size`."""
    side = max(1, round(_CENTER_SHARE * min(image.shape[1:])))
    top, left = (image.shape[1] - side) // 2, (image.shape[2] - side) // 2
    return _resize(image[:, top : top + side, left : left + side], size)


def load_center_crops(paths: Sequence[Path], size: int) -> Tensor:
    return torch.stack([center_crop(read_rgb(path), size) for path in paths])


def _color_jitter(image: Tensor) -> Tensor:
    gain = 1 + _COLOR_JITTER * (_uniform(-1, 1) + 0.5 * (2 * torch.rand(3, 1, 1) - 1))
    return (image * gain).clamp(0, 255).byte()


def _shuffled_images(paths: Sequence[Path]) -> Iterator[Tensor]:
    """Yields the images without end, reshuffled after each pass. Only a few are in memory at once."""
    threads = min(torch.get_num_threads(), _MAX_THREADS)
    while True:
        order = [paths[index] for index in torch.randperm(len(paths)).tolist()]
        for start in range(0, len(order), threads):
            with ThreadPoolExecutor(threads) as pool:
                images = list(pool.map(read_rgb, order[start : start + threads]))
            yield from images


def crop_source(crops: Iterator[Tensor]) -> CropSource:
    """Returns a function that draws batches of any size from an endless stream of crops."""
    return lambda count: torch.stack(list(islice(crops, count)))


def folder_crops(paths: Sequence[Path], size: int) -> CropSource:
    """Returns a source of random RGB crops of image files."""
    images = _shuffled_images(paths)
    if len(paths) >= _FEW_IMAGES:
        return crop_source(random_crop(image, size) for image in images)
    return crop_source(_color_jitter(random_crop(image, size, min_area=_MIN_AREA_OF_FEW)) for image in images)
