"""Gives a group's attention the donor's heads that add most to the directions which it follows."""

from __future__ import annotations

from typing import NamedTuple, Sequence, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import GlobalAttention, GroupedLinear
from ..donor import TABLE, window_table
from ..regression import Affine, covariance, matrix_power, ridge, rows
from .layers import put
from .sources import Choices, Source, sample_of


class Heads(NamedTuple):
    """Heads of the student's size that read a group's tokens. The first axis of each tensor counts them."""

    q: Affine
    k: Affine
    v: Affine
    table: Tensor
    write: Tensor  # (heads, the group's width, head size): what the donor does with the mixed values
    worth: Tensor


def find_attention(mixer: nn.Module) -> nn.Module | None:
    """The part of a mixer that has queries, keys and values, if any has."""
    for module in mixer.modules():
        has_qkv = isinstance(getattr(module, 'qkv', None), GroupedLinear) and hasattr(module, 'heads')
        if has_qkv or isinstance(module, GlobalAttention):
            return module
    return None


def inherit_heads(
    attention: nn.Module, group: int, normed: Tensor, sources: Sequence[Source], basis: Tensor, choices: Choices
) -> Tensor:
    """Sets one group's queries, keys, values and bias table. Returns the prior for its output projection.

    `normed` holds the group's tokens, and `basis` maps the donor's channels to the group's.
    """
    is_packed = hasattr(attention, 'qkv')
    readers: list[GroupedLinear] = [getattr(attention, name) for name in (['qkv'] if is_packed else ['q', 'kv'])]
    count = cast(int, attention.heads)
    size = sum(layer.out_features for layer in readers) // 3 // count
    offered = [_narrowed(source, normed, basis, size, readers[0].bias is not None) for source in sources]
    worth = torch.cat([heads.worth for heads in offered])
    chosen, new = choices.take((is_packed, group, len(worth)), worth, count)

    def pick(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))[chosen]

    maps = [[getattr(heads, name) for heads in offered] for name in 'qkv']
    weight = torch.cat([pick([each.weight for each in part]).flatten(0, 1) for part in maps])
    bias = torch.cat([pick([each.bias for each in part]).flatten() for part in maps])
    sizes = [layer.out_features for layer in readers]
    for layer, own_weight, own_bias in zip(readers, weight.split(sizes), bias.split(sizes)):
        put(layer, group, Affine(own_weight, own_bias))
    _put_table(attention, group, pick([heads.table for heads in offered]))
    return (pick([heads.write for heads in offered]) * new[:, None, None]).transpose(0, 1).flatten(1)


def _narrowed(source: Source, normed: Tensor, basis: Tensor, size: int, intercept: bool) -> Heads:
    """A wide head is offered as several narrow ones. They attend alike, and each carries a slice of its values."""
    assert source.table is not None and source.kept is not None
    heads, spread, mean = len(source.table), covariance(sample_of(normed)), rows(normed).mean(0)
    packed = ridge(normed, source.normed, intercept=intercept).then(*source.read)
    weights, biases = packed.weight.view(3, heads, -1, normed.shape[3]), packed.bias.view(3, heads, -1)
    q, k, v = map(Affine, weights, biases)
    q_spread, k_spread, v_spread = weights @ spread @ weights.mT
    q_mean = q.weight @ mean + q.bias  # the keys' mean moves all of a query's scores alike, and so does not count
    q_moment = q_spread + q_mean[..., None] * q_mean[:, None]

    # The queries and keys of the student's size whose products come nearest to the donor's.
    left, strengths, right = torch.linalg.svd(matrix_power(q_moment, 0.5) @ matrix_power(k_spread, 0.5))
    gains = (strengths * (size / weights.shape[2]) ** 0.5).sqrt()[..., None]
    q = q.then(_slices(gains * left.mT @ matrix_power(q_moment, -0.5), size)[:, 0])
    k = k.then(_slices(gains * right @ matrix_power(k_spread, -0.5), size)[:, 0])

    # The values, in the order of what they add to this group.
    write = (basis @ source.write).view(len(basis), heads, -1).transpose(0, 1)
    left, strengths, right = torch.linalg.svd(write @ matrix_power(v_spread, 0.5), full_matrices=False)
    to_values = _slices(right @ matrix_power(v_spread, -0.5), size)
    write = _slices((left * strengths[:, None]).mT, size).mT
    v = Affine(v.weight[:, None], -(v.weight @ mean)[:, None] * intercept).then(to_values)
    worth = write.square().sum((2, 3)) * source.kept[:, None]

    def for_each_slice(x: Tensor) -> Tensor:
        return x.repeat_interleave(to_values.shape[1], 0)

    return Heads(
        q=Affine(*map(for_each_slice, q)),
        k=Affine(*map(for_each_slice, Affine(k.weight, -(k.weight @ mean) * intercept))),
        v=Affine(v.weight.flatten(0, 1), v.bias.flatten(0, 1)),
        table=for_each_slice(source.table),
        write=write.flatten(0, 1),
        worth=worth.flatten(),
    )


def _slices(matrices: Tensor, size: int) -> Tensor:
    """(heads, rows, columns) to (heads, slices, size, columns). The last slice is filled up with zeros."""
    return F.pad(matrices, (0, 0, 0, -matrices.shape[1] % size)).unflatten(1, (-1, size))


def _put_table(attention: nn.Module, group: int, tables: Tensor) -> None:
    """Each offset keeps its bias. Offsets beyond the donor's table take its edge's."""
    own = getattr(attention, TABLE, None)
    if own is None:
        return
    side = own.shape[1] if own.dim() == 3 else round(len(own) ** 0.5)
    offsets = torch.arange(side, device=own.device) - side // 2
    places = (offsets + tables.shape[1] // 2).clamp(0, tables.shape[1] - 1)
    tables, heads = tables[:, places][:, :, places], slice(group * len(tables), (group + 1) * len(tables))
    if own.dim() == 3:
        own[heads] = tables
    else:
        own[:, heads] = window_table(tables)
