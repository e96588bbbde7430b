"""Inference of any base block by the CPU kernels, with its position convolution, StarReLU or batch norm.

A mixer that has no kernel is given its normalised groups, and its module computes them.
"""

from __future__ import annotations

from functools import partial
from typing import Sequence

import torch
from torch import Tensor

from ..blocks import DropPathMasks
from ..ops import backends
from ..ops.cpu import kernels, mixers, replay
from ..ops.cpu.block_operator import strips_to_map
from ..ops.cpu.interface import NO_FFN, NO_LINEAR, NO_NORM, Extent
from ..ops.cpu.kernels import Call
from ..ops.cpu.maps import Scratch, as_rows, contiguous, empty, empty_strips, from_group, slice_groups
from ..ops.mode import Mode
from ..ops.parameters import GELU, Linear, MaybeTensor, Norm
from . import cpu_parts, parts
from .base import Fusion, eager_cpu_unsupported_reason, equal_runs
from .cpu_parts import linear_of, norm_of
from .parts import Block, Opaque


def _depthwise_of(conv: parts.Depthwise, adds_its_input: bool) -> Linear:
    weight = conv.weight[:, 0].clone(memory_format=torch.contiguous_format)
    weight[:, weight.shape[1] // 2, weight.shape[2] // 2] += adds_its_input
    return Linear(weight, contiguous(conv.bias))


class _Stream:
    """The map as it passes through blocks with the same groups. `gate` has not yet been applied to `x`."""

    def __init__(self, x: Tensor, groups: int, mode: Mode) -> None:
        self.extent, self.groups, self.width = Extent(*x.shape[:3]), groups, x.shape[3] // groups
        self.call, self.scratch = Call(self.extent, backends.cpu_precision(mode)), Scratch(self.extent)
        self.x, self.out = as_rows(x, groups, self.width), empty_strips(self.extent, groups, self.width)
        self.gate: MaybeTensor = None

    def _add_position(self, conv: parts.Depthwise) -> None:
        """Adds the position convolution a group at a time, since that kernel cannot work in place."""
        layer, (convolved,) = _depthwise_of(conv, adds_its_input=True), self.scratch.strips(1, self.width)
        for group in range(self.groups):
            x, gate = (slice_groups(each, slice(group, group + 1)) for each in (self.x, self.gate))
            kernels.depthwise(self.extent, x=x, gate=gate, layer=from_group(layer, group, self.groups), out=convolved)
            self.out[group] = convolved[0]
        self.x, self.gate = self.out, None

    def _mix(self, norm: Norm, mixer: parts.Mixer, span: slice, scale: MaybeTensor) -> tuple[Tensor, Linear]:
        """Returns the mixed map of the groups in `span`, and the projection that it still needs."""
        x, gate, groups = slice_groups(self.x, span), slice_groups(self.gate, span), span.stop - span.start
        if cpu_parts.is_attention(mixer):
            attention = cpu_parts.attention_of(mixer, span, scale)
            return mixers.forward(self.call, x, gate, norm, attention, self.scratch)[0], attention.projection
        begin = partial(kernels.norm_linear, self.call, x=x, gate=gate, norm=norm)
        if isinstance(mixer, Opaque) and isinstance(mixer.layers, parts.SeparableMixer):
            expand, star_relu, conv, proj = mixer.layers
            expanded, mixed = self.scratch.strips(groups, *[proj.weight.shape[1]] * 2)
            begin(linear=linear_of(expand), activation=cpu_parts.activation_of(star_relu), out=expanded)
            kernels.depthwise(self.extent, x=expanded, layer=_depthwise_of(conv, adds_its_input=False), out=mixed)
            return mixed, linear_of(proj, scale)
        normed = empty(*self.extent, groups, self.width)
        begin(normed=normed.flatten(0, 2))
        branch = mixer.module(normed).flatten(3).expand(*self.extent, groups * self.width)
        return as_rows(branch if scale is None else branch * scale, groups, self.width), NO_LINEAR

    def _add_conv_ffn(self, half: parts.FFNHalf, layers: parts.ConvFeedForward, mean: Tensor) -> None:
        """Adds STViT's FFN a group at a time, so that the hidden layer takes little memory."""
        norm, fc1, fc2 = norm_of(half.norm), linear_of(layers.fc1), linear_of(layers.fc2, half.layer_scale)
        conv, scale = _depthwise_of(layers.conv, adds_its_input=True), contiguous(half.shortcut_scale)
        call, (hidden, mixed) = self.call, self.scratch.strips(1, *[layers.fc2.weight.shape[1]] * 2)
        for group, (y, y_mean) in enumerate(zip(self.out.split(1), mean.split(1, 1))):
            select = partial(from_group, first=group, groups=self.groups)
            kernels.norm_linear(call, x=y, norm=select(norm), linear=select(fc1), activation=GELU, out=hidden)
            kernels.depthwise(self.extent, x=hidden, layer=select(conv), out=mixed)
            kernels.projection_ffn(
                call, x=y, mixed=mixed, projection=select(fc2), scale1=select(scale), out=y, mean=y_mean
            )

    def run(self, block: Block) -> None:
        half, mean = block.mixer, empty(self.extent.images, self.groups, self.width)
        if half.position is not None and isinstance(half.position.layers, parts.Depthwise):
            self._add_position(half.position.layers)
        is_whole = not isinstance(block.ffn.ffn, Opaque)  # then one kernel does all that follows the mixer
        norm2, ffn = (norm_of(block.ffn.norm), cpu_parts.ffn_of(block.ffn)) if is_whole else (NO_NORM, NO_FFN)
        norm1, scale1 = norm_of(half.norm), contiguous(half.shortcut_scale)
        scale2 = contiguous(block.ffn.shortcut_scale) if is_whole else None
        for mixer, groups, layer_scale in cpu_parts.mixers_with_groups(half):
            select = partial(from_group, first=groups.start, groups=self.groups)
            mixed, projection = self._mix(select(norm1), mixer, groups, layer_scale)
            kernels.projection_ffn(
                self.call,
                x=slice_groups(self.x, groups),
                gate=slice_groups(self.gate, groups),
                mixed=mixed,
                projection=projection,
                scale1=select(scale1),
                norm=select(norm2),
                ffn=select(ffn),
                scale2=select(scale2),
                out=self.out[groups],
                mean=mean[:, groups] if is_whole else None,
            )
        if isinstance(block.ffn.ffn, Opaque) and isinstance(block.ffn.ffn.layers, parts.ConvFeedForward):
            self._add_conv_ffn(block.ffn, block.ffn.ffn.layers, mean)
        self.x = self.out
        self.gate = None if block.gate is None else replay.computed(partial(cpu_parts.gate_of, block.gate, mean))

    def result(self) -> Tensor:
        del self.scratch
        return strips_to_map(self.x, self.gate, list(self.extent))


class CpuHalves(Fusion):
    """Serves eager inference. It calls the kernels itself, since a mixer's module may run between them."""

    name = 'cpu fused halves'

    def mode_unsupported_reason(self, mode: Mode) -> str | None:
        reason = (
            backends.cpu_layer_unsupported_reason(mode)
            or eager_cpu_unsupported_reason(mode)
            or mode.inference_unsupported_reason()
        )
        return reason or ('a TorchDispatchMode is active' if torch._C._len_torch_dispatch_stack() else None)

    def block_unsupported_reason(self, block: Block, mode: Mode) -> str | None:
        reason = parts.unknown_reason(block.mixer.position, block.mixer.norm, block.ffn.norm, block.ffn.ffn, block.gate)
        if reason or block.drop_path:
            return reason or 'the block is training with drop path'
        return 'the two halves differ in groups' if block.mixer.groups != block.ffn.groups else None

    def run(self, blocks: Sequence[Block], masks: Sequence[DropPathMasks], x: Tensor, mode: Mode) -> Tensor:
        for start, end in equal_runs([block.mixer.groups for block in blocks]):
            stream = _Stream(x, blocks[start].mixer.groups, mode)
            for block in blocks[start:end]:
                stream.run(block)
            x = stream.result()
        return x
