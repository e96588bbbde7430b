"""The donor's heads and hidden units, from which a student chooses, and the tokens that they read."""

from __future__ import annotations

from typing import NamedTuple, Sequence, cast

import torch
from torch import Tensor

from ...blocks import GroupedBlock
from ...blocks.swin import WindowMixer
from ...layers import FFN, GroupedLinear
from ..donor import BIAS_TABLE, neighborhood_table
from ..regression import EPS, Affine, rows
from .layers import bypassed, in_batches

_REUSE_PENALTY = 0.05  # multiplies the importance of a head or a unit each time that a group takes it
_TOKENS_FOR_VARIANCES = 4096


class DonorLayer(NamedTuple):
    """The attention or the FFN of a donor's block, which computes write(mix(read(normed)))."""

    normed: Tensor  # the input's tokens, after the norm
    read: Affine  # qkv or fc1
    write: Tensor  # the weight of proj or fc2, with the layer scale
    table: Tensor | None = None  # attention's position bias, in NAT's layout
    variance_kept: Tensor | None = None  # for each head, the share of its values' variance that is left after mixing


class Selector:
    """Chooses heads or hidden units for each group, and prefers those that the group has not taken yet."""

    def __init__(self) -> None:
        self.counts: dict[object, Tensor] = {}

    def take(self, group: object, importance: Tensor, number: int) -> tuple[Tensor, Tensor]:
        """Returns the indices of the `number` most important, and for each whether it is new to the group."""
        counts = self.counts.setdefault(group, torch.zeros_like(importance))
        chosen, is_new = [], []
        while number > 0:
            chosen.append((importance * _REUSE_PENALTY**counts).topk(min(number, len(importance))).indices)
            is_new.append(counts[chosen[-1]] == 0)
            counts[chosen[-1]] += 1
            number -= len(chosen[-1])
        return torch.cat(chosen), torch.cat(is_new)


class FitTarget(NamedTuple):
    """The donor's layers that one sublayer is fitted from, and the tokens that it should give."""

    donor_layers: Sequence[DonorLayer]
    selector: Selector
    basis: Tensor  # from the donor's channels to the student's
    tokens: Tensor  # as they should be after the sublayer
    scales: Tensor  # for each token's error: the next norm will divide by the token's size


def subsample(x: Tensor, tokens: int = _TOKENS_FOR_VARIANCES) -> Tensor:
    """Returns evenly spaced crops of the (B, H, W, C) maps `x`, enough to hold `tokens` tokens."""
    return x[:: max(1, x.shape[:3].numel() // tokens)]


def _affine(layer: GroupedLinear) -> Affine:
    assert layer.bias is not None
    return Affine(layer.weight, layer.bias)


def _scaled(weight: Tensor, layer_scale: Tensor | None) -> Tensor:
    return weight if layer_scale is None else weight * layer_scale[:, None]


def donor_attention(block: GroupedBlock, state: Tensor) -> DonorLayer:
    """Returns the attention of a donor's block, whose input is `state`."""
    mixer, normed = cast(WindowMixer, block.local_mixer), block.norm1(state)  # NAT's has the same layers
    table = neighborhood_table(getattr(mixer, BIAS_TABLE))
    sample = subsample(normed)[..., None, :]
    with bypassed(mixer, 'proj'):
        mixed = in_batches(mixer, sample)
    values = mixer.qkv(sample).chunk(3, 4)[2]
    after, before = (rows(x).var(0).view(len(table), -1).sum(1) for x in (mixed, values))
    variance_kept = after / (before + EPS)
    return DonorLayer(normed, _affine(mixer.qkv), _scaled(mixer.proj.weight, block.gamma1), table, variance_kept)


def donor_ffn(block: GroupedBlock, state: Tensor) -> DonorLayer:
    """Returns the FFN of a donor's block, whose input is `state`."""
    ffn = cast(FFN, block.ffn)
    return DonorLayer(block.norm2(state), _affine(ffn.fc1), _scaled(ffn.fc2.weight, block.gamma2))
