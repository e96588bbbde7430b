"""The parameters of a run of blocks, in the order in which the Triton kernels take them."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence, Union

import torch
from torch import Tensor

from ..ops.parameters import FeedForward, Linear, Norm
from ..ops.triton.packing import Layout
from .parts import Block, DenseMixer, FFNHalf, Gate, MixerHalf, NeighborhoodMixer, WindowMixer

Piece = Union[Tensor, Callable[[], Tensor]]  # a parameter, or a function that derives a tensor from one in each call


def bias_of(layer: Linear | Norm) -> Tensor:
    """Returns the layer's bias, or zeros if it has none."""
    return layer.weight.new_zeros(layer.weight.shape[0]) if layer.bias is None else layer.bias


def table_of(mixer: NeighborhoodMixer | WindowMixer) -> Tensor:
    """Returns the mixer's position bias as (groups * heads, entries)."""
    return mixer.table.t() if isinstance(mixer, WindowMixer) else mixer.table.flatten(1)


def _bias(layer: Linear | Norm) -> Piece:
    return partial(bias_of, layer) if layer.bias is None else layer.bias


def _tensor(piece: Piece) -> Tensor:
    return piece if isinstance(piece, Tensor) else piece()


def _interleave(q: Piece, kv: Piece, groups: int) -> Tensor:
    return torch.cat([_tensor(q).reshape(groups, -1), _tensor(kv).reshape(groups, -1)], 1)


def _interleaved(q: Piece, kv: Piece, groups: int) -> list[Piece]:
    """Returns pieces that put each global group's q and kv side by side, as in a local group's qkv."""
    return [q, kv] if groups == 1 else [partial(_interleave, q, kv, groups)]


def _for_each_unit(scalars: Tensor, hidden: int) -> Tensor:
    return scalars[:, None].expand(-1, hidden)


def _mixer_pieces(half: MixerHalf) -> tuple[list[Piece], list[Piece]]:
    """Returns the mixer's part of a block's `linears` and `vectors`."""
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
    """Returns the FFN's part of a block's `linears` and `vectors`."""
    norm, ffn = half.norm, half.ffn
    assert isinstance(norm, Norm) and isinstance(ffn, FeedForward)
    star = [partial(_for_each_unit, x, ffn.fc2.weight.shape[1]) for x in ffn.activation[:2] if x is not None]
    shortcut = [] if half.shortcut_scale is None else [half.shortcut_scale]
    linears = [ffn.fc1.weight, _bias(ffn.fc1), *star, ffn.fc2.weight]
    return linears, [norm.weight, _bias(norm), _bias(ffn.fc2), *shortcut]


def _layer_scales(block: Block, with_mixer: bool) -> list[Piece]:
    """Returns both of the block's layer scales, with ones for one that it lacks, or nothing if it has neither."""
    scales = block.mixer.layer_scale if with_mixer else None, block.ffn.layer_scale
    present = [scale for scale in scales if scale is not None]
    return [partial(torch.ones_like, present[0]) if scale is None else scale for scale in scales] if present else []


class Pieces:
    """The tensors of some blocks, in the order in which the operator packs them anew in each call.

    Without `with_mixer`, it has only those of the blocks' FFN halves and gates.
    """

    def __init__(self, blocks: Sequence[Block], with_mixer: bool) -> None:
        groups: list[list[Piece]] = [[] for _ in range(6)]
        linears, tables, vectors, scales, gate_weights, gate_biases = groups
        for block in blocks:
            for half in ([_mixer_pieces(block.mixer)] if with_mixer else []) + [_ffn_pieces(block.ffn)]:
                linears += half[0]
                vectors += half[1]
            local = block.mixer.local_mixer
            if with_mixer and isinstance(local, (NeighborhoodMixer, WindowMixer)):
                tables.append(partial(table_of, local) if isinstance(local, WindowMixer) else local.table)
            scales += _layer_scales(block, with_mixer)
            if isinstance(block.gate, Gate):
                gate_weights.append(block.gate.weight)
                gate_biases.append(block.gate.bias)
        self._pieces = [piece for group in groups for piece in group]
        self._derived = [index for index, piece in enumerate(self._pieces) if not isinstance(piece, Tensor)]
        self._counts = [len(group) for group in groups]
        self._layout: Layout | None = None

    def tensors(self) -> tuple[list[Tensor], Layout]:
        """Returns the tensors as they are in this call, and their layout."""
        tensors: list[Any] = list(self._pieces)
        for index in self._derived:
            tensors[index] = tensors[index]()
        if self._layout is None:
            ends = [sum(self._counts[: index + 1]) for index in range(len(self._counts))]
            self._layout = Layout(*[tensors[end - count : end] for count, end in zip(self._counts, ends)])
        return tensors, self._layout
