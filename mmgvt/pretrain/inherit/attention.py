"""Initialises a group's attention from the donor's heads that matter most to that group."""

from __future__ import annotations

from typing import NamedTuple, Sequence, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import GlobalAttention, GroupedLinear
from ..donor import BIAS_TABLE, window_table
from ..regression import Affine, covariance, matrix_power, ridge, rows
from .donor_layers import DonorLayer, FitTarget, subsample
from .layers import set_group


class Heads(NamedTuple):
    """Heads of the student's size that read a group's tokens. The first axis of each tensor counts them."""

    q: Affine
    k: Affine
    v: Affine
    table: Tensor
    write: Tensor  # (heads, the group's width, head size): what the donor does with the mixed values
    importance: Tensor


def find_attention(mixer: nn.Module) -> nn.Module | None:
    """Returns the part of a mixer that has queries, keys and values, or None."""
    for module in mixer.modules():
        has_qkv = isinstance(getattr(module, 'qkv', None), GroupedLinear) and hasattr(module, 'heads')
        if has_qkv or isinstance(module, GlobalAttention):
            return module
    return None


def inherit_heads(attention: nn.Module, group: int, normed: Tensor, target: FitTarget, basis: Tensor) -> Tensor:
    """Sets one group's queries, keys, values and bias table. Returns the prior for its output projection.

    `normed` holds the group's tokens, and `basis` maps the donor's channels to the group's.
    """
    is_packed = hasattr(attention, 'qkv')
    readers: list[GroupedLinear] = [getattr(attention, name) for name in (['qkv'] if is_packed else ['q', 'kv'])]
    count = cast(int, attention.heads)
    size = sum(layer.out_features for layer in readers) // 3 // count
    intercept = readers[0].bias is not None
    candidates = [_candidate_heads(donor, normed, basis, size, intercept) for donor in target.donor_layers]
    importance = torch.cat([heads.importance for heads in candidates])
    chosen, is_new = target.selector.take((is_packed, group, len(importance)), importance, count)

    def pick(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))[chosen]

    maps = [[getattr(heads, name) for heads in candidates] for name in 'qkv']
    weight = torch.cat([pick([each.weight for each in part]).flatten(0, 1) for part in maps])
    bias = torch.cat([pick([each.bias for each in part]).flatten() for part in maps])
    sizes = [layer.out_features for layer in readers]
    for layer, layer_weight, layer_bias in zip(readers, weight.split(sizes), bias.split(sizes)):
        set_group(layer, group, Affine(layer_weight, layer_bias))
    _set_bias_table(attention, group, pick([heads.table for heads in candidates]))
    return (pick([heads.write for heads in candidates]) * is_new[:, None, None]).transpose(0, 1).flatten(1)


def _candidate_heads(donor: DonorLayer, normed: Tensor, basis: Tensor, size: int, intercept: bool) -> Heads:
    """Splits each of the donor's heads into heads of `size` channels, which attend alike and share out its values."""
    assert donor.table is not None and donor.variance_kept is not None
    heads, cov, mean = len(donor.table), covariance(subsample(normed)), rows(normed).mean(0)
    packed = ridge(normed, donor.normed, intercept=intercept).then(*donor.read)
    weights, biases = packed.weight.view(3, heads, -1, normed.shape[3]), packed.bias.view(3, heads, -1)
    q, k, v = map(Affine, weights, biases)
    q_cov, k_cov, v_cov = weights @ cov @ weights.mT
    q_mean = q.weight @ mean + q.bias  # the keys' mean moves all of a query's scores alike, and so does not count
    q_moment = q_cov + q_mean[..., None] * q_mean[:, None]

    # The queries and keys of the student's size whose products come nearest to the donor's.
    left, strengths, right = torch.linalg.svd(matrix_power(q_moment, 0.5) @ matrix_power(k_cov, 0.5))
    gains = (strengths * (size / weights.shape[2]) ** 0.5).sqrt()[..., None]
    q = q.then(_slices(gains * left.mT @ matrix_power(q_moment, -0.5), size)[:, 0])
    k = k.then(_slices(gains * right @ matrix_power(k_cov, -0.5), size)[:, 0])

    # The values, in the order of what they add to this group.
    write = (basis @ donor.write).view(len(basis), heads, -1).transpose(0, 1)
    left, strengths, right = torch.linalg.svd(write @ matrix_power(v_cov, 0.5), full_matrices=False)
    to_values = _slices(right @ matrix_power(v_cov, -0.5), size)
    write = _slices((left * strengths[:, None]).mT, size).mT
    v = Affine(v.weight[:, None], -(v.weight @ mean)[:, None] * intercept).then(to_values)
    importance = write.square().sum((2, 3)) * donor.variance_kept[:, None]

    def for_each_slice(x: Tensor) -> Tensor:
        return x.repeat_interleave(to_values.shape[1], 0)

    return Heads(
        q=Affine(*map(for_each_slice, q)),
        k=Affine(*map(for_each_slice, Affine(k.weight, -(k.weight @ mean) * intercept))),
        v=Affine(v.weight.flatten(0, 1), v.bias.flatten(0, 1)),
        table=for_each_slice(donor.table),
        write=write.flatten(0, 1),
        importance=importance.flatten(),
    )


def _slices(matrices: Tensor, size: int) -> Tensor:
    """Cuts (heads, rows, columns) into (heads, slices, size, columns), and pads the last slice with zeros."""
    return F.pad(matrices, (0, 0, 0, -matrices.shape[1] % size)).unflatten(1, (-1, size))


def _set_bias_table(attention: nn.Module, group: int, tables: Tensor) -> None:
    """Copies the donor's bias of each offset to one group. Offsets beyond the donor's table take its edge values."""
    table = getattr(attention, BIAS_TABLE, None)
    if table is None:
        return
    side = table.shape[1] if table.dim() == 3 else round(len(table) ** 0.5)
    offsets = torch.arange(side, device=table.device) - side // 2
    indices = (offsets + tables.shape[1] // 2).clamp(0, tables.shape[1] - 1)
    tables, heads = tables[:, indices][:, :, indices], slice(group * len(tables), (group + 1) * len(tables))
    if table.dim() == 3:
        table[heads] = tables
    else:
        table[:, heads] = window_table(tables)
