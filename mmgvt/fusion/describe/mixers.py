"""Describes the token mixers."""

from __future__ import annotations

from torch import Tensor

from ... import layers
from ...blocks import caformer, nat, swin
from ...ops.parameters import Activation, Linear
from .. import parts
from ..parts import Opaque, opaque_reason
from .edits import edit_of
from .single_layers import (
    Slot,
    activation_mismatch,
    describe_depthwise,
    describe_linear,
    invalid_setting,
    weight_mismatch,
)


def pads_map(module: Slot, x: Tensor) -> bool:
    """Returns whether `module` is a local mixer that pads a map as small as `x`, which the kernels would not."""
    if isinstance(module, nat.NeighborhoodMixer):
        return module.pads_small_maps and min(x.shape[1:3]) < module.kernel_size * module.dilation
    is_shifted = isinstance(module, swin.WindowMixer) and module.shift != 0
    return is_shifted and module.pads_small_maps and min(x.shape[1:3]) <= module.window


def _projections(module: Slot, name: str, x: Tensor, groups: int, width: int) -> tuple[Linear, Linear] | Opaque:
    """Describes the `qkv` and `proj` of a mixer whose heads share its width."""
    qkv = describe_linear(module.qkv, f'{name}.qkv', x, groups, width, 3 * width)
    proj = describe_linear(module.proj, f'{name}.proj', x, groups, width, width)
    if isinstance(qkv, Opaque) or isinstance(proj, Opaque):
        return Opaque(module, str(opaque_reason(qkv, proj)))
    return Opaque(module, f'the heads of {name} do not divide its width') if width % module.heads else (qkv, proj)


def _neighborhood_mixer(module: Slot, name: str, x: Tensor, groups: int, width: int) -> parts.Mixer:
    reason = edit_of(module, nat.NeighborhoodMixer, name) or invalid_setting(
        name, module.heads, module.kernel_size, module.dilation
    )
    if reason or module.kernel_size % 2 == 0:
        return Opaque(module, reason or f'{name} has an even kernel_size')
    table, side = module.relative_position_bias_table, 2 * module.kernel_size - 1
    if table is None:
        return Opaque(module, f'{name} has rotary positions')
    if pads_map(module, x):
        return Opaque(module, f'{name} pads a map this small')
    reason = weight_mismatch(name, x, (table, (groups * module.heads, side, side)))
    found = Opaque(module, reason) if reason else _projections(module, name, x, groups, width)
    if isinstance(found, Opaque):
        return found
    settings = module.heads, module.kernel_size, module.dilation
    return parts.NeighborhoodMixer(found[0], table, found[1], *settings, module, module.pads_small_maps)


def _window_mixer(module: Slot, name: str, x: Tensor, groups: int, width: int) -> parts.Mixer:
    reason = (
        edit_of(module, swin.WindowMixer, name)
        or invalid_setting(name, module.heads, module.window)
        or invalid_setting(name, module.shift, module.window - 1 - module.shift, low=0)
    )
    if reason:
        return Opaque(module, reason)
    table, side = module.relative_position_bias_table, 2 * module.window - 1
    reason = weight_mismatch(name, x, (table, (side**2, groups * module.heads)))
    found = Opaque(module, reason) if reason else _projections(module, name, x, groups, width)
    if isinstance(found, Opaque):
        return found
    if pads_map(module, x):
        return Opaque(module, f'{name} shifts a map this small')
    settings = module.heads, module.window, module.shift
    return parts.WindowMixer(found[0], table, found[1], *settings, module, module.pads_small_maps)


def _dense_mixer(module: Slot, name: str, x: Tensor, groups: int, width: int) -> parts.Mixer:
    reason = (
        edit_of(module, layers.GlobalAttention, name)
        or invalid_setting(name, module.heads, module.head_size, 1 if module.grid is None else module.grid)
        or (f'{name} has other groups' if module.groups != groups else None)
    )
    if reason:
        return Opaque(module, reason)
    inner = module.heads * module.head_size
    q = describe_linear(module.q, f'{name}.q', x, groups, width, inner)
    kv = describe_linear(module.kv, f'{name}.kv', x, groups, width, 2 * inner)
    proj = describe_linear(module.proj, f'{name}.proj', x, groups, inner, width)
    if isinstance(q, Opaque) or isinstance(kv, Opaque) or isinstance(proj, Opaque):
        return Opaque(module, str(opaque_reason(q, kv, proj)))
    return parts.DenseMixer(q, kv, proj, module.heads, module.head_size, module.grid, module)


def _separable_mixer(module: Slot, x: Tensor, groups: int, width: int) -> parts.SeparableMixer | None:
    if edit_of(module, caformer.SeparableConv, '') or not isinstance(module.act, caformer.StarReLU):
        return None
    if activation_mismatch(module.act, '', x, groups):
        return None
    expand = describe_linear(module.expand, '', x, groups, width, 2 * width)
    proj = describe_linear(module.proj, '', x, groups, 2 * width, width)
    conv = describe_depthwise(module.conv, x, groups * 2 * width)
    if isinstance(expand, Opaque) or isinstance(proj, Opaque) or conv is None:
        return None
    return parts.SeparableMixer(expand, Activation(module.act.scale, module.act.bias), conv, proj)


def describe_mixer(module: Slot, name: str, x: Tensor, groups: int, width: int) -> parts.Mixer | None:
    """Describes the mixer of `groups` groups, or returns None for an empty slot."""
    if module is None:
        return None
    if isinstance(module, nat.NeighborhoodMixer):
        return _neighborhood_mixer(module, name, x, groups, width)
    if isinstance(module, swin.WindowMixer):
        return _window_mixer(module, name, x, groups, width)
    if isinstance(module, caformer.SeparableConv):
        return Opaque(module, f'{name} is a separable convolution', _separable_mixer(module, x, groups, width))
    return _dense_mixer(module, name, x, groups, width)
