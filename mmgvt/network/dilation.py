"""Dilates a stage, whatever its blocks are.

A downsampler keeps every second position. Run on the map and on its three copies shifted by one position, the stage
gives all four phases, and together they fill a map of the input's size. A dilated convolution works the same way, so
the weights keep their meaning and every fast path serves.
"""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from .. import ops


def _shifted(x: Tensor, axis: int) -> Tensor:
    """Shifts a map by one position along `axis`, and repeats the last position."""
    length = x.shape[axis]
    return x.index_select(axis, torch.arange(1, length + 1, device=x.device).clamp(max=length - 1))


def shifted_copies(x: Tensor) -> Tensor:
    """Stacks a (B, H, W, C) map with its copies shifted across, down and both ways, to (4 B, H, W, C)."""
    lower = _shifted(x, 1)
    return torch.cat([x, _shifted(x, 2), lower, _shifted(lower, 2)])


def interleaved(x: Tensor, sizes: Sequence[Sequence[int]]) -> Tensor:
    """Joins the phases again. `sizes` has the (H, W) of each map of which shifted copies were made, in order."""
    for size in reversed(sizes):
        copies, height, width, channels = x.shape
        phases = x.reshape(2, 2, copies // 4, height, width, channels).permute(2, 3, 0, 4, 1, 5)
        x = ops.crop(phases.reshape(copies // 4, 2 * height, 2 * width, channels), *size)
    return x
