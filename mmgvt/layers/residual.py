"""Drop path, and the sum of a branch and its shortcut."""

from __future__ import annotations

import torch
from torch import Tensor


def drop_path_masks(x: Tensor, rate: float, count: int) -> tuple[Tensor, ...]:
    """Draws `count` (B, 1, 1, 1) masks, each of which drops a branch for whole images and keeps its mean."""
    return x.new_empty(count, x.shape[0], 1, 1, 1).bernoulli_(1 - rate).div_(1 - rate).unbind()


def add_branch(
    x: Tensor, branch: Tensor, shortcut_scale: Tensor | None, layer_scale: Tensor | None, mask: Tensor | None
) -> Tensor:
    """Returns shortcut_scale * x + layer_scale * mask * branch. A factor that is None counts as 1."""
    if shortcut_scale is not None:
        x = x * shortcut_scale
    factor = layer_scale if mask is None else mask if layer_scale is None else layer_scale * mask
    return x + branch if factor is None else torch.addcmul(x, branch, factor)
