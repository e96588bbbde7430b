"""Turns pixels into a network's input."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor, nn

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


class Normalizer(nn.Module):
    """Normalises (B, channels, H, W) pixels by `mean` and `std`. RGB is reversed first if `bgr`."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD, bgr: bool = False
    ) -> None:
        super().__init__()
        self.bgr = bgr
        for name, values in dict(mean=mean, std=std).items():
            self.register_buffer(name, torch.tensor(values).float()[:, None, None], persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.to(self.mean.device)
        return ((pixels.flip(1) if self.bgr else pixels) - self.mean) / self.std
