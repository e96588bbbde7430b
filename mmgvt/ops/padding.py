"""Pads a map to whole windows, and crops it again, without tying a recorded graph to one size."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .torch_state import is_compiling, is_recording


def pad_to_multiple(x: Tensor, step: int) -> Tensor:
    """Pads (B, H, W, ...) with zeros at the bottom and right."""
    down, across = ((step - length % step) % step for length in x.shape[1:3])
    if not is_recording() and down == 0 and across == 0:
        return x
    return F.pad(x, (0, 0) * (x.dim() - 3) + (0, across, 0, down))


def pad_to_at_least(x: Tensor, side: int) -> Tensor:
    """Pads (B, H, W, ...) with zeros at the bottom and right, where it is shorter than `side`."""
    lacking = (side - length for length in x.shape[1:3])  # sizes are tensors while tracing
    down, across = (each.clamp(min=0) if isinstance(each, Tensor) else torch.sym_max(each, 0) for each in lacking)
    return F.pad(x, (0, 0) * (x.dim() - 3) + (0, across, 0, down))


def crop(x: Tensor, height: int, width: int) -> Tensor:
    """Undoes a padding. torch.compile would compile a slice again whenever a padding came to 0."""
    if not is_compiling():
        return x[:, :height, :width]
    rows, columns = (torch.arange(length, device=x.device) for length in (height, width))
    return x.index_select(1, rows).index_select(2, columns)
