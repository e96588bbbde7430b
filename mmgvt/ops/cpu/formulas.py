"""The fused operators in torch's standard ones, for derivatives of higher order. Maps are rows."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..eager import neighborhood_formula
from ..eager.linear import by_batched_product
from ..padding import pad_to_multiple
from ..parameters import FeedForward, Linear, MaybeTensor, Norm
from ..pooling import pool_to_grid
from .block import BlockInputs, each_mixer
from .interface import Extent
from .maps import rows_to_strips, to_rows
from .mixers import DENSE, WINDOW, Form, MixerInputs

_MASK_PENALTY = 100  # kMaskPenalty


def _linear(x: Tensor, layer: Linear) -> Tensor:
    return by_batched_product(x, layer.weight, layer.bias, x.shape[-2])


def _norm(x: Tensor, norm: Norm) -> Tensor:
    x = F.layer_norm(x, x.shape[2:], eps=norm.eps) * norm.weight.view(x.shape[1:])
    return x if norm.bias is None else x + norm.bias.view(x.shape[1:])


def scaled(x: Tensor, factors: MaybeTensor) -> Tensor:
    """Multiplies each image's rows by one factor, or by (groups, width) factors."""
    if factors is None:
        return x
    by_image = factors[:, None, None, None] if factors.dim() == 1 else factors[:, None]
    return (x.unflatten(0, (len(factors), -1)) * by_image).flatten(0, 1)


def _attention(q: Tensor, k: Tensor, v: Tensor, heads: int, bias: Tensor | float = 0.0) -> Tensor:
    """Computes attention on (..., tokens, groups, channels) tensors."""
    by_head = (x.unflatten(-1, (heads, -1)).flatten(-3, -2).transpose(-3, -2) for x in (q, k, v))
    queries, keys, values = by_head
    weights = (queries @ keys.mT * queries.shape[-1] ** -0.5 + bias).softmax(-1)
    return (weights @ values).transpose(-3, -2).reshape(q.shape)


def _in_windows(qkv: Tensor, table: Tensor, form: Form) -> Tensor:
    side, (_, height, width, _, _) = form.size, qkv.shape
    shifts = [form.step * (length > side) for length in (height, width)]
    order = torch.arange(height * width).view(height, width).roll([-shift for shift in shifts], (0, 1))
    order = order.view(-1, side, width // side, side).transpose(1, 2).reshape(-1, side * side)
    region = 2 * (order // width < shifts[0]) + (order % width < shifts[1])
    cell = (torch.arange(side)[:, None] * (2 * side - 1) + torch.arange(side)).flatten()
    bias = table.t()[:, cell[:, None] - cell + cell[-1]]
    bias = bias - _MASK_PENALTY * (region[:, None, :, None] != region[:, None, None])
    q, k, v = qkv.flatten(1, 2)[:, order].chunk(3, 4)
    mixed = _attention(q, k, v, form.heads, bias).flatten(1, 2)
    return mixed[:, order.flatten().argsort()].unflatten(1, (height, width))


def _mixed(x: Tensor, mixer: MixerInputs) -> Tensor:
    """Computes a mixer on (B, H, W, groups, width), up to its output projection."""
    form, table = mixer.form, mixer.second.weight
    if form.kind == DENSE:
        k, v = _linear(pool_to_grid(x, form.size or None).flatten(1, 2), mixer.second).chunk(2, 3)
        return _attention(_linear(x.flatten(1, 2), mixer.first), k, v, form.heads).unflatten(1, x.shape[1:3])
    if form.kind == WINDOW:
        qkv = _linear(pad_to_multiple(x, form.size), mixer.first)
        return _in_windows(qkv, table, form)[:, : x.shape[1], : x.shape[2]]
    q, k, v = _linear(x, mixer.first).unflatten(4, (3, form.heads, -1)).movedim(4, 0).flatten(4, 5)
    return neighborhood_formula.attend(q, k, v, table, form.size, form.step).reshape(x.shape)


def ffn_half(y: Tensor, mask: MaybeTensor, norm: Norm, ffn: FeedForward) -> Tensor:
    """Returns y + mask * ffn(norm(y)), where the activation is GELU."""
    return y + scaled(_linear(F.gelu(_linear(_norm(y, norm), ffn.fc1)), ffn.fc2), mask)


def block(extent: Extent, given: BlockInputs) -> tuple[Tensor, Tensor]:
    """Returns the output in strips and each image's mean of it, as `block.forward` does."""
    x = scaled(to_rows(given.x, extent), given.gate)
    normed = _norm(x, given.norm1).unflatten(0, extent)
    branches = [_linear(_mixed(normed[:, :, :, span], mixer), mixer.projection) for mixer, span in each_mixer(given)]
    y = x + scaled(torch.cat(branches, 3).flatten(0, 2), given.masks[0])
    out = ffn_half(y, given.masks[1], given.norm2, given.ffn)
    return rows_to_strips(out), out.unflatten(0, (extent.images, -1)).mean(1)
