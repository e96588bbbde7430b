"""Turns a block's typed parts into the contiguous arguments of the CPU kernels."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.gate import GATE_OFFSET
from ..ops.cpu import mixers
from ..ops.cpu.maps import contiguous
from ..ops.parameters import GELU, Activation, FeedForward, Linear, MaybeTensor, Norm
from . import parts

WIDEST_WINDOW = 16  # beyond it, each thread's table of scores would outgrow the cache

Attention = (parts.NeighborhoodMixer, parts.WindowMixer, parts.DenseMixer)


def is_attention(mixer: parts.Mixer | None) -> bool:
    """Returns whether the mixer is a kind of attention that the CPU kernels compute."""
    return isinstance(mixer, Attention) and not (isinstance(mixer, parts.WindowMixer) and mixer.window > WIDEST_WINDOW)


def linear_of(layer: Linear, layer_scale: MaybeTensor = None) -> Linear:
    """Returns the layer with `layer_scale` multiplied into it, so that autograd gives the scale its gradient."""
    if layer_scale is None:
        return Linear(layer.weight.contiguous(), contiguous(layer.bias))
    weight = (layer.weight * layer_scale[:, None]).contiguous()
    return Linear(weight, None if layer.bias is None else layer.bias * layer_scale)


def norm_of(norm: Norm | parts.Opaque) -> Norm:
    """Returns a LayerNorm, or a batch norm in evaluation mode folded into one weight and one bias."""
    if isinstance(norm, Norm):
        return Norm(norm.weight.contiguous(), contiguous(norm.bias), norm.eps)
    assert isinstance(norm.layers, parts.FixedNorm)
    weight, bias, mean, variance, eps = norm.layers
    gain = weight * (variance + eps).rsqrt()
    return Norm(gain, bias - mean * gain, is_fixed=True)


def activation_of(activation: Activation) -> Activation:
    return GELU if activation.is_gelu else Activation(contiguous(activation.scale), contiguous(activation.bias))


def ffn_of(half: parts.FFNHalf) -> FeedForward:
    """Returns the half's FFN, which must not be opaque, with the layer scale multiplied into fc2."""
    assert isinstance(half.ffn, FeedForward)
    fc1, fc2 = linear_of(half.ffn.fc1), linear_of(half.ffn.fc2, half.layer_scale)
    return FeedForward(fc1, activation_of(half.ffn.activation), fc2)


def mixers_with_groups(half: parts.MixerHalf) -> list[tuple[parts.Mixer, slice, MaybeTensor]]:
    """Returns each of the half's mixers, with its groups and its part of the layer scale."""
    local, scale = half.groups - half.global_groups, half.layer_scale
    slots = (half.local_mixer, slice(0, local)), (half.global_mixer, slice(local, half.groups))
    return [
        (mixer, span, None if scale is None else scale.reshape(half.groups, -1)[span].flatten())
        for mixer, span in slots
        if mixer is not None
    ]


def attention_of(mixer: parts.Mixer, span: slice, layer_scale: MaybeTensor) -> mixers.MixerInputs:
    """Returns the kernels' form of a mixer for which `is_attention` holds."""
    assert not isinstance(mixer, parts.Opaque)
    groups, projection = span.stop - span.start, linear_of(mixer.proj, layer_scale)
    if isinstance(mixer, parts.DenseMixer):
        form = mixers.Form(mixers.DENSE, groups, mixer.heads, mixer.grid or 0, 0)
        return mixers.MixerInputs(form, linear_of(mixer.q), linear_of(mixer.kv), projection)
    if isinstance(mixer, parts.WindowMixer):
        form = mixers.Form(mixers.WINDOW, groups, mixer.heads, mixer.window, mixer.shift)
    else:
        form = mixers.Form(mixers.NEIGHBORHOOD, groups, mixer.heads, mixer.kernel_size, mixer.dilation)
    return mixers.MixerInputs(form, linear_of(mixer.qkv), Linear(mixer.table.contiguous()), projection)


def mask_of(mask: MaybeTensor) -> MaybeTensor:
    return None if mask is None else mask.flatten()


def gate_of(gate: parts.Gate | parts.Opaque, mean: Tensor) -> Tensor:
    """Returns the gate's (images, groups, width) factors, from means of that shape."""
    assert isinstance(gate, parts.Gate)
    with torch.autocast('cpu', enabled=False):
        return F.linear(mean.flatten(1), gate.weight, gate.bias + GATE_OFFSET).sigmoid().view(mean.shape)
