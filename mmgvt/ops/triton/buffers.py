"""The tensors that a forward pass reads, writes and saves for the backward pass. torch.compile needs their shapes."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from ..parameters import MaybeTensor
from .shapes import Geometry


class PackedBlocks(NamedTuple):
    """The parameters of consecutive blocks, one block after another."""

    linears: Tensor  # see `shapes.Linears`
    tables: MaybeTensor  # (blocks * local heads, ...)
    vectors: Tensor  # see `shapes.Vectors`
    scales: MaybeTensor  # (2 * blocks * C,): the layer scales of the mixer and the FFN
    gate_weights: MaybeTensor  # (blocks * C, C)
    gate_biases: MaybeTensor  # (blocks * C,)
    masks: MaybeTensor  # (2 * blocks, B): the drop-path factors of the mixer and the FFN


class Activations(NamedTuple):
    """What the blocks compute on the way, stacked over the blocks. One that this call does not need is None."""

    mixer_values: MaybeTensor
    mixer_statistics: MaybeTensor
    qkv: MaybeTensor
    pooled: MaybeTensor
    mixed: MaybeTensor
    logsum: MaybeTensor
    ffn_values: MaybeTensor
    ffn_statistics: MaybeTensor


class Outputs(NamedTuple):
    """A run's result, and what its backward pass will need."""

    out: Tensor
    linears: Tensor  # in the compute type
    totals: Tensor  # (blocks, images, channels): each gate's input, summed over the map
    logits: Tensor  # (blocks, images, channels): each gate's logits
    activations: Activations  # in inference, all blocks share one block's memory

    def flatten(self) -> list[Tensor]:
        """Returns the tensors as the list that an operator returns."""
        return [*self[:-1], *(x for x in self.activations if x is not None)]  # type: ignore[list-item]

    @staticmethod
    def unflatten(tensors: Sequence[Tensor], geometry: Geometry) -> Outputs:
        """Rebuilds the outputs from what `flatten` returned in training."""
        out, linears, totals, logits, *saved = tensors
        remaining, mixer = iter(saved), geometry.attention
        present = [mixer, mixer, mixer, mixer and mixer.global_groups, mixer, mixer, True, True]
        activations = Activations(*(next(remaining) if there else None for there in present))
        return Outputs(out, linears, totals, logits, activations)


def _activations(x: Tensor, geometry: Geometry, blocks: int, dtype: torch.dtype, training: bool) -> Activations:
    images, height, width, channels = x.shape
    mixer, tokens = geometry.attention, images * height * width

    def stacked(*size: int, dtype: torch.dtype = dtype) -> Tensor:
        if training:
            return x.new_empty((blocks, *size), dtype=dtype)
        return x.new_empty(size, dtype=dtype).expand(blocks, *size)

    def of_a_norm() -> tuple[MaybeTensor, MaybeTensor]:
        if not training:
            return None, None
        return stacked(tokens, channels), stacked(tokens, geometry.groups, 2, dtype=torch.float32)

    if mixer is None:
        return Activations(None, None, None, None, None, None, *of_a_norm())
    rows, columns = mixer.cells(height, width)
    return Activations(
        *of_a_norm(),
        stacked(tokens + images * mixer.padding(height, width), 3 * channels),
        stacked(images, rows * columns, mixer.global_groups, 2 * geometry.width) if mixer.global_groups else None,
        stacked(tokens, channels),
        stacked(tokens, geometry.groups * mixer.heads, dtype=torch.float32) if training else None,
        *of_a_norm(),
    )


def outputs(x: Tensor, linears: Tensor, geometry: Geometry, blocks: int, dtype: torch.dtype, training: bool) -> Outputs:
    """Allocates the outputs of a run of `blocks` on (B, H, W, C) maps."""
    totals, logits = (x.new_empty(blocks, x.shape[0], x.shape[3], dtype=torch.float32) for _ in range(2))
    activations = _activations(x, geometry, blocks, dtype, training)
    return Outputs(x.new_empty(x.shape), linears.new_empty(linears.shape, dtype=dtype), totals, logits, activations)
