"""What the donor's blocks offer a student: their heads and hidden units, and the tokens that those read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from ...blocks import GroupedBlock
from ...blocks.swin import WindowMixer
from ...layers import FFN, GroupedLinear
from ..donor import TABLE, neighborhood_table
from ..regression import TINY, Affine, rows
from .layers import in_batches, left_out

_USED_BEFORE = 0.05  # multiplies the worth of a head or a unit each time that a group takes it
_TOKENS_FOR_VARIANCES = 4096


@dataclass
class Source:
    """Half of a donor's block, which computes write(mix(read(normed)))."""

    normed: Tensor  # the input's tokens, after the norm
    read: Affine  # qkv or fc1
    write: Tensor  # the weight of proj or fc2, with the layer scale
    table: Tensor | None = None  # attention's bias, as NAT keeps it
    kept: Tensor | None = None  # for each head, the share of its values' variance that is left after mixing


@dataclass
class Choices:
    """Counts how often each group has taken each of some sources' heads or units."""

    counts: dict[object, Tensor] = field(default_factory=dict)

    def take(self, group: object, worth: Tensor, number: int) -> tuple[Tensor, Tensor]:
        """The indices of the `number` best, new ones first, and for each whether it is new."""
        counts = self.counts.setdefault(group, torch.zeros_like(worth))
        chosen, new = [], []
        while number > 0:
            chosen.append((worth * _USED_BEFORE**counts).topk(min(number, len(worth))).indices)
            new.append(counts[chosen[-1]] == 0)
            counts[chosen[-1]] += 1
            number -= len(chosen[-1])
        return torch.cat(chosen), torch.cat(new)


def sample_of(x: Tensor, tokens: int = _TOKENS_FOR_VARIANCES) -> Tensor:
    """Enough crops of the maps `x` to have that many tokens, evenly spaced."""
    return x[:: max(1, x.shape[:3].numel() // tokens)]


def _affine(layer: GroupedLinear) -> Affine:
    assert layer.bias is not None
    return Affine(layer.weight, layer.bias)


def _scaled(weight: Tensor, layer_scale: Tensor | None) -> Tensor:
    return weight if layer_scale is None else weight * layer_scale[:, None]


def attention_source(block: GroupedBlock, state: Tensor) -> Source:
    """The first half of a donor's block, whose input is `state`."""
    mixer, normed = cast(WindowMixer, block.local_mixer), block.norm1(state)  # NAT's has the same layers
    table = neighborhood_table(getattr(mixer, TABLE))
    few = sample_of(normed)[..., None, :]
    with left_out(mixer, 'proj'):
        mixed = in_batches(mixer, few)
    values = mixer.qkv(few).chunk(3, 4)[2]
    after, before = (rows(x).var(0).view(len(table), -1).sum(1) for x in (mixed, values))
    return Source(normed, _affine(mixer.qkv), _scaled(mixer.proj.weight, block.gamma1), table, after / (before + TINY))


def ffn_source(block: GroupedBlock, state: Tensor) -> Source:
    """The second half of a donor's block, whose input is `state`."""
    ffn = cast(FFN, block.ffn)
    return Source(block.norm2(state), _affine(ffn.fc1), _scaled(ffn.fc2.weight, block.gamma2))
