"""Packing the parameters of a run of blocks into the few tensors that the Triton kernels take."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence, Union

import torch
from torch import Tensor

from ..blocks import DropPathMasks
from ..layers.gate import GATE_OFFSET
from ..ops.torch_state import is_compiling
from ..ops.triton.operators import PackedBlocks
from .parts import (
    Block,
    DenseMixer,
    FeedForward,
    FFNHalf,
    Gate,
    Linear,
    MixerHalf,
    NeighborhoodMixer,
    Norm,
    WindowMixer,
)

Piece = Union[Tensor, Callable[[], Tensor]]  # a parameter, or a function that derives a tensor from one in each call


def bias_of(layer: Linear | Norm) -> Tensor:
    """The layer's bias, or zeros if it has none."""
    return layer.weight.new_zeros(layer.weight.shape[0]) if layer.bias is None else layer.bias


def table_of(mixer: NeighborhoodMixer | WindowMixer) -> Tensor:
    """The mixer's position bias, as (groups * heads, entries)."""
    return mixer.table.t() if isinstance(mixer, WindowMixer) else mixer.table.flatten(1)


def _bias(layer: Linear | Norm) -> Piece:
    return partial(bias_of, layer) if layer.bias is None else layer.bias


def _tensor(piece: Piece) -> Tensor:
    return piece() if callable(piece) else piece


def _interleave(q: Piece, kv: Piece, groups: int) -> Tensor:
    return torch.cat([_tensor(q).reshape(groups, -1), _tensor(kv).reshape(groups, -1)], 1)


def _interleaved(q: Piece, kv: Piece, groups: int) -> list[Piece]:
    """Each global group's q and kv side by side, as a local group's qkv is."""
    return [q, kv] if groups == 1 else [partial(_interleave, q, kv, groups)]


def _for_each_unit(scalars: Tensor, hidden: int) -> Tensor:
    return scalars[:, None].expand(-1, hidden)


def _mixer_pieces(half: MixerHalf) -> tuple[list[Piece], list[Piece]]:
    """The mixer's part of a block's `linears` and `vectors`."""
    local, global_, norm = half.local_mixer, half.global_mixer, half.norm
    assert isinstance(norm, Norm)
    qkv_weights: list[Piece] = []
    qkv_biases, projections = [], []
    if isinstance(local, (NeighborhoodMixer, WindowMixer)):
        qkv_weights, qkv_biases, projections = [local.qkv.weight], [_bias(local.qkv)], [local.proj]
    if isinstance(global_, DenseMixer):
        qkv_weights += _interleaved(global_.q.weight, global_.kv.weight, half.global_groups)
        qkv_biases += _interleaved(_bias(global_.q), _bias(global_.kv), half.global_groups)
        projections.append(global_.proj)
    linears = [*qkv_weights, *qkv_biases, *(layer.weight for layer in projections)]
    return linears, [norm.weight, _bias(norm), *(_bias(layer) for layer in projections)]


def _ffn_pieces(half: FFNHalf) -> tuple[list[Piece], list[Piece]]:
    """The FFN's part of a block's `linears` and `vectors`."""
    norm, ffn = half.norm, half.ffn
    assert isinstance(norm, Norm) and isinstance(ffn, FeedForward)
    star = [partial(_for_each_unit, x, ffn.fc2.weight.shape[1]) for x in ffn.star_relu or ()]
    shortcut = [] if half.shortcut_scale is None else [half.shortcut_scale]
    linears = [ffn.fc1.weight, _bias(ffn.fc1), *star, ffn.fc2.weight]
    return linears, [norm.weight, _bias(norm), _bias(ffn.fc2), *shortcut]


class _Concatenate(torch.autograd.Function):
    """Flattens and concatenates tensors in one autograd node. `flatten` would add a node for each matrix."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.shapes = [x.shape for x in tensors]
        return torch.cat([x if len(shape) == 1 else x.flatten() for x, shape in zip(tensors, ctx.shapes)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        parts = grad.split_with_sizes([shape.numel() for shape in ctx.shapes])
        return tuple([x if len(shape) == 1 else x.view(*shape) for x, shape in zip(parts, ctx.shapes)])


def _concatenated(pieces: Sequence[Piece]) -> Tensor:
    tensors = [piece() if callable(piece) else piece for piece in pieces]
    return torch.cat([x.flatten() for x in tensors]) if is_compiling() else _Concatenate.apply(*tensors)


def _factors(listed: Sequence[Tensor | None]) -> Tensor | None:
    """A row for each factor, with ones for those that are None. None if all are."""
    present = [x for x in listed if x is not None]
    if not present:
        return None
    ones = None if len(present) == len(listed) else torch.ones_like(present[0])
    return torch.cat([ones if x is None else x for x in listed]).view(len(listed), -1)  # type: ignore[misc]


class Packer:
    """Knows the order of some blocks' parameters, and packs them anew in each call, so that no copy goes stale.

    Without `with_mixer`, it packs only the blocks' FFN halves and gates.
    """

    def __init__(self, blocks: Sequence[Block], with_mixer: bool) -> None:
        self.with_mixer = with_mixer
        self.linears: list[Piece] = []
        self.vectors: list[Piece] = []
        self.tables: list[Piece] = []
        self.scales: list[Tensor | None] = []
        for block in blocks:
            for linears, vectors in ([_mixer_pieces(block.mixer)] if with_mixer else []) + [_ffn_pieces(block.ffn)]:
                self.linears += linears
                self.vectors += vectors
            local = block.mixer.local_mixer
            if with_mixer and isinstance(local, (NeighborhoodMixer, WindowMixer)):
                self.tables.append(partial(table_of, local) if isinstance(local, WindowMixer) else local.table)
            self.scales += [block.mixer.layer_scale if with_mixer else None, block.ffn.layer_scale]
        self.gates = [block.gate for block in blocks if isinstance(block.gate, Gate)]

    def pack(self, masks: Sequence[DropPathMasks]) -> PackedBlocks:
        """The parameters as they are now, with this call's drop-path masks."""
        gates = self.gates
        return PackedBlocks(
            linears=_concatenated(self.linears),
            tables=torch.cat([_tensor(table) for table in self.tables]).flatten(1) if self.tables else None,
            vectors=_concatenated(self.vectors),
            scales=_factors(self.scales),
            gate_weights=torch.cat([gate.weight for gate in gates]).contiguous() if gates else None,
            gate_biases=torch.cat([gate.bias for gate in gates]) + GATE_OFFSET if gates else None,
            masks=_factors([x for mask in masks for x in (mask.mixer if self.with_mixer else None, mask.ffn)]),
        )
