"""Any base block by the CPU kernels, for inference: position convolutions, StarReLU, batch norms and all.

A mixer that has no kernel is given its normalised groups, and computes them itself.
"""

from __future__ import annotations

from functools import partial
from typing import Sequence

import torch
from torch import Tensor

from ..blocks import DropPathMasks
from ..ops import backends
from ..ops.cpu import interface, kernels, mixers
from ..ops.cpu.block_operator import strips_to_map
from ..ops.cpu.interface import GELU, Extent, Linear, MaybeTensor
from ..ops.cpu.kernels import Call
from ..ops.cpu.maps import as_rows, contiguous, empty, empty_strips, from_group, groups_of, some_groups
from ..ops.mode import Mode
from . import cpu_parts, parts
from .banded_ffn import eager_cpu_inference_refusal
from .base import Fusion, alike_runs
from .cpu_parts import linear_of, norm_of
from .parts import Block, Opaque


def _depthwise_of(conv: parts.Depthwise, adds_its_input: bool) -> Linear:
    weight = conv.weight[:, 0].clone(memory_format=torch.contiguous_format)
    weight[:, weight.shape[1] // 2, weight.shape[2] // 2] += adds_its_input
    return Linear(weight, contiguous(conv.bias))


def _like(extent: Extent, x: Tensor, channels: int | None = None) -> Tensor:
    return empty_strips(extent, groups_of(x), channels or x.shape[2])


def _mix(
    call: Call, x: Tensor, gate: MaybeTensor, norm: interface.Norm, mixer: parts.Mixer, own: slice, scale: MaybeTensor
) -> tuple[Tensor, Linear]:
    """The mixed map, and the projection that it still needs."""
    if cpu_parts.is_attention(mixer):
        attention = cpu_parts.attention_of(mixer, own, scale)
        return mixers.forward(call, x, gate, norm, attention, keeps=False)[0], attention.projection
    if isinstance(mixer, Opaque) and isinstance(mixer.layers, parts.SeparableMixer):
        expand, star_relu, conv, proj = mixer.layers
        expanded, mixed = (_like(call.extent, x, proj.weight.shape[1]) for _ in range(2))
        activation = cpu_parts.activation_of(star_relu)
        kernels.norm_linear(
            call, x=x, gate=gate, norm=norm, linear=linear_of(expand), activation=activation, out=expanded
        )
        kernels.depthwise(call.extent, x=expanded, layer=_depthwise_of(conv, adds_its_input=False), out=mixed)
        return mixed, linear_of(proj, scale)
    normed = empty(*call.extent, groups_of(x), x.shape[2])
    kernels.norm_linear(call, x=x, gate=gate, norm=norm, normed=normed.flatten(0, 2))
    branch = mixer.plain(normed).flatten(3).expand(*call.extent, normed.shape[3:].numel())
    return as_rows(branch if scale is None else branch * scale, *normed.shape[3:]), Linear()


def _add_conv_ffn(call: Call, half: parts.FFNHalf, layers: parts.ConvFeedForward, x: Tensor, mean: Tensor) -> None:
    """In place, and a group at a time, so that the hidden layer takes little memory."""
    norm, fc1, fc2 = norm_of(half.norm), linear_of(layers.fc1), linear_of(layers.fc2, half.layer_scale)
    conv, scale = _depthwise_of(layers.conv, adds_its_input=True), contiguous(half.shortcut_scale)
    hidden, mixed = (empty_strips(call.extent, 1, layers.fc2.weight.shape[1]) for _ in range(2))
    for group, (y, y_mean) in enumerate(zip(x.split(1), mean.split(1, 1))):
        own = partial(from_group, first=group, groups=half.groups)
        kernels.norm_linear(call, x=y, norm=own(norm), linear=own(fc1), activation=GELU, out=hidden)
        kernels.depthwise(call.extent, x=hidden, layer=own(conv), out=mixed)
        kernels.projection_ffn(call, x=y, mixed=mixed, projection=own(fc2), scale1=own(scale), out=y, mean=y_mean)


def _run_block(call: Call, block: Block, x: Tensor, gate: MaybeTensor) -> tuple[Tensor, Tensor]:
    """As the operator of `cpu_blocks`."""
    half, groups = block.mixer, block.mixer.groups
    if half.position is not None and isinstance(half.position.layers, parts.Depthwise):
        placed, layer = _like(call.extent, x), _depthwise_of(half.position.layers, adds_its_input=True)
        kernels.depthwise(call.extent, x=x, gate=gate, layer=layer, out=placed)
        x, gate = placed, None
    out = x if x.dim() == 4 else _like(call.extent, x)  # strips are never the caller's
    mean, convolutional = empty(call.extent.images, groups, x.shape[2]), block.ffn.ffn
    is_whole = not isinstance(convolutional, Opaque)
    ffn = cpu_parts.ffn_of(block.ffn) if is_whole else interface.FeedForward()
    scale1, scale2 = contiguous(half.shortcut_scale), contiguous(block.ffn.shortcut_scale) if is_whole else None
    for mixer, own, layer_scale in cpu_parts.mixers_with_groups(half):
        own_x, own_gate = some_groups(x, own), some_groups(gate, own)
        norm = from_group(norm_of(half.norm), own.start, groups)
        mixed, projection = _mix(call, own_x, own_gate, norm, mixer, own, layer_scale)
        kernels.projection_ffn(
            call,
            x=own_x,
            gate=own_gate,
            mixed=mixed,
            projection=projection,
            scale1=from_group(scale1, own.start, groups),
            ffn=from_group(ffn, own.start, groups),
            scale2=from_group(scale2, own.start, groups),
            out=out[own],
            mean=mean[:, own] if is_whole else None,
        )
        del mixed
    if isinstance(convolutional, Opaque) and isinstance(convolutional.layers, parts.ConvFeedForward):
        _add_conv_ffn(call, block.ffn, convolutional.layers, out, mean)
    return out, mean


class CpuHalves(Fusion):
    """Serves eager inference. It calls the kernels itself, since a mixer's module may run between them."""

    name = 'cpu fused halves'

    def mode_refusal(self, mode: Mode) -> str | None:
        """It needs the CPU kernels, a float32 map, and nothing that would record its operators."""
        reason = backends.cpu_layer_refusal(mode) or eager_cpu_inference_refusal(mode)
        return reason or ('a dispatch mode is watching' if torch._C._len_torch_dispatch_stack() else None)

    def block_refusal(self, block: Block, mode: Mode) -> str | None:
        """It needs to know every slot but the mixers."""
        reason = parts.unknown_reason(block.mixer.position, block.mixer.norm, block.ffn.norm, block.ffn.ffn, block.gate)
        if reason or block.drop_path:
            return reason or 'the block is training with drop path'
        return 'the two halves differ in groups' if block.mixer.groups != block.ffn.groups else None

    def run(self, blocks: Sequence[Block], masks: Sequence[DropPathMasks], x: Tensor, mode: Mode) -> Tensor:
        """The masks are all None, since it refuses drop path."""
        call = Call(Extent(*x.shape[:3]), backends.cpu_precision(mode))
        for start, end in alike_runs([block.mixer.groups for block in blocks]):
            groups, gate = blocks[start].mixer.groups, None
            x = as_rows(x, groups, x.shape[3] // groups)
            for block in blocks[start:end]:
                x, mean = _run_block(call, block, x, gate)
                gate = cpu_parts.gate_of(block.gate, mean)
            x = strips_to_map(x, gate, list(call.extent))
        return x
