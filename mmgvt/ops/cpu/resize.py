"""Bilinear resizing for a frozen segmentor, and its argmax. Nothing here has gradients. Maps are (B, H, W, C)."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernels
from .interface import PANEL
from .maps import empty


def _require_target(x: Tensor, out: Tensor) -> None:
    if x.dim() != 4 or out.dim() != 4 or len(x) != len(out) or not out.is_contiguous():
        raise ValueError(f'A map of {tuple(x.shape)} cannot be added to {tuple(out.shape)} with strides {out.stride()}')


def add_resized(x: Tensor, out: Tensor, align_corners: bool) -> None:
    """Resizes `x`, and adds it to the contiguous `out`."""
    _require_target(x, out)
    if x.shape[3] != out.shape[3]:
        raise ValueError(f'{x.shape[3]} channels cannot be added to {out.shape[3]}')
    kernels.run('add_resized', x.contiguous(), align_corners, out)


def tap_filters(weight: Tensor) -> Tensor:
    """Returns an (outputs, inputs, 3, 3) weight in the form that `add_resized_convolution` takes."""
    panels = F.pad(weight.flatten(2), (0, 0, 0, 0, 0, -len(weight) % PANEL)).unflatten(0, (-1, PANEL))
    return empty(len(panels), weight.shape[2:].numel(), weight.shape[1], PANEL).copy_(panels.permute(0, 3, 2, 1))


def add_resized_convolution(x: Tensor, filters: Tensor, out: Tensor, align_corners: bool, relu: bool) -> None:
    """Adds a 3x3 convolution of the enlarged `x` to the contiguous `out`, and then applies ReLU if `relu` is set."""
    _require_target(x, out)
    if x.shape[1] > out.shape[1] or filters.shape != (-(-out.shape[3] // PANEL), 9, x.shape[3], PANEL):
        raise ValueError(f'The filters do not enlarge {tuple(x.shape)} to {tuple(out.shape)}')
    kernels.run('add_resized_convolution', x.contiguous(), filters.contiguous(), align_corners, relu, out)


def resize_planes(x: Tensor, size: tuple[int, int], align_corners: bool) -> Tensor:
    """Resizes the last two axes of a (B, C, H, W) tensor."""
    out = empty(*x.shape[:2], *size)
    kernels.run(
        'resize_planes', (x if x.stride(3) == 1 else x.contiguous()).flatten(0, 1), align_corners, out.flatten(0, 1)
    )
    return out


def argmax(logits: Tensor) -> Tensor:
    """Returns `logits.argmax(0, keepdim=True)`."""
    labels = torch.empty(logits[:1].shape, dtype=torch.int32, device='cpu')
    kernels.run('argmax', logits.contiguous().view(len(logits), -1), labels.view(-1))
    return labels.long()
