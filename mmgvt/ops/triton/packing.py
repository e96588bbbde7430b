"""A run of blocks as one autograd node, from its hundreds of parameters to its output.

Packing them with torch's operators would record a node for each matrix and each concatenation.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from ..parameters import MaybeTensor
from ..registry import NO_SECOND_DERIVATIVE
from ..torch_state import is_compiling
from .operators import Settings, blocks_backward, blocks_forward


class Layout:
    """Which of a list of tensors make up each packed argument of the operator, and their shapes.

    Args:
        linears: The tensors of `shapes.Linears`, block after block.
        tables: Each block's position bias, with a row for each local head.
        vectors: The tensors of `shapes.Vectors`, block after block.
        scales: The layer scales of each block's mixer and FFN.
        gate_weights, gate_biases: Those of each block's gate.
    """

    def __init__(self, *groups: Sequence[Tensor]) -> None:
        self.groups, start = [], 0
        for group in groups:
            shapes = [x.shape for x in group]
            # Tensors that differ in their first axis alone are joined along it as they are. Others are flattened.
            is_alike = all(shape[1:] == shapes[0][1:] for shape in shapes)
            flattened = [(index, shape) for index, shape in enumerate(shapes) if len(shape) > 1 and not is_alike]
            lengths = [shape[0] if is_alike else shape.numel() for shape in shapes]
            self.groups.append(_Group(start, start + len(group), lengths, flattened))
            start += len(group)

    def pack(self, tensors: Sequence[Tensor]) -> list[MaybeTensor]:
        """Joins the tensors into one for each group, or None for a group that is empty."""
        packed: list[MaybeTensor] = []
        for start, end, _, flattened in self.groups:
            group = list(tensors[start:end])
            for index, _ in flattened:
                group[index] = group[index].ravel()
            packed.append(torch.cat(group).contiguous() if group else None)
        return packed

    def unpack(self, packed: Sequence[Tensor]) -> list[Tensor]:
        """Splits packed tensors into views of the original shapes. `packed` leaves out the empty groups."""
        tensors: list[Tensor] = []
        for whole, (_, _, lengths, flattened) in zip(packed, [group for group in self.groups if group.lengths]):
            group = list(whole.split_with_sizes(lengths))
            for index, shape in flattened:
                group[index] = group[index].view(*shape)
            tensors += group
        return tensors


class _Group(NamedTuple):
    start: int
    end: int
    lengths: list[int]  # of each tensor, along the first axis of the packed one
    flattened: list[tuple[int, torch.Size]]


class _PackedRun(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, settings: Settings, masks: Tensor, x: Tensor, *tensors: Tensor) -> Tensor:
        linears, tables, vectors, scales, gate_weights, gate_biases = layout.pack(tensors)
        with torch._C._AutoDispatchBelowAutograd():
            saved = blocks_forward(x, linears, tables, vectors, scales, gate_weights, gate_biases, masks, *settings)
        ctx.save_for_backward(tables, vectors, scales, gate_weights, masks, *saved)
        ctx.layout, ctx.settings = layout, settings
        return saved[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[MaybeTensor, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        tables, vectors, scales, gate_weights, masks, *saved = ctx.saved_tensors
        parameters = tables, vectors, scales, gate_weights, masks
        with torch._C._AutoDispatchBelowAutograd():
            dx, *dpacked = blocks_backward(grad, saved, *parameters, ctx.settings.steps, ctx.settings.geometry)
        return (None, None, None, dx, *ctx.layout.unpack(dpacked))


def fused_blocks(
    x: Tensor, tensors: Sequence[Tensor], layout: Layout, masks: MaybeTensor, settings: Settings
) -> Tensor:
    """Runs blocks in turn on (B, H, W, C). `masks` is (2 * blocks, B): the drop-path factors of the mixers and FFNs.

    The kernels have two variants: training's, which always takes masks, and inference's, which never does.
    """
    needs_gradients = torch.is_grad_enabled() and (x.requires_grad or any(each.requires_grad for each in tensors))
    if needs_gradients and masks is None:
        masks = x.new_ones(2 * len(settings.steps), x.shape[0])
    settings = settings._replace(training=masks is not None)
    if needs_gradients and not is_compiling():
        return _PackedRun.apply(layout, settings, masks, x, *tensors)
    return blocks_forward(x, *layout.pack(tensors), masks, *settings)[0]
