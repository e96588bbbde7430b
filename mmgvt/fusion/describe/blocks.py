"""Describes a whole block."""

from __future__ import annotations

from torch import Tensor

from ... import layers
from ...blocks import GroupedBlock
from .. import parts
from ..parts import Opaque
from .edits import edit_of, global_hook
from .feed_forward import describe_ffn_half
from .mixers import describe_mixer
from .single_layers import Slot, describe_depthwise, describe_norm, invalid_setting, optional, weight_mismatch


def _gate(module: Slot, x: Tensor) -> parts.Gate | Opaque | None:
    if module is None:
        return None
    channels = x.shape[3]
    reason = edit_of(module, layers.Gate, 'gate') or weight_mismatch(
        'gate', x, (module.weight, (channels, channels)), (module.bias, (channels,))
    )
    return Opaque(module, reason) if reason else parts.Gate(module.weight, module.bias, module)


def _mixer_half(block: GroupedBlock, x: Tensor) -> parts.MixerHalf:
    groups, width = block.mixer_groups, x.shape[3] // block.mixer_groups
    global_groups = groups - block.local_groups
    position = block.position_conv
    convolution = describe_depthwise(position, x, x.shape[3])
    return parts.MixerHalf(
        groups=groups,
        global_groups=global_groups,
        position=None if position is None else Opaque(position, 'the block has a position convolution', convolution),
        norm=describe_norm(block.norm1, 'norm1', x, groups, width),
        local_mixer=describe_mixer(block.local_mixer, 'local_mixer', x, block.local_groups, width),
        global_mixer=describe_mixer(block.global_mixer, 'global_mixer', x, global_groups, width),
        layer_scale=block.gamma1,
        shortcut_scale=block.shortcut_scale1,
        norm_module=block.norm1,
    )


def _layout_mismatch(block: GroupedBlock, x: Tensor) -> str | None:
    """Returns why the block's groups and scales do not fit `x` and its slots, or None."""
    if x.dim() != 4 or invalid_setting('', block.mixer_groups, block.ffn_groups):
        return 'the input is not a (B, H, W, C) map of its groups'
    channels, global_groups = x.shape[3], block.mixer_groups - block.local_groups
    slots = (block.local_mixer is not None, block.global_mixer is not None)
    if channels % block.mixer_groups or channels % block.ffn_groups:
        return 'its groups do not divide the channels'
    if min(block.local_groups, global_groups) < 0 or slots != (block.local_groups > 0, global_groups > 0):
        return 'its mixers do not match its groups'
    scales = (block.gamma1, block.gamma2, block.shortcut_scale1, block.shortcut_scale2)
    return weight_mismatch('the block', x, *(weight for scale in scales for weight in optional(scale, channels)))


def describe_block(block: Slot, x: Tensor) -> parts.Block | Opaque:
    """Describes what `block` would compute on maps like `x`. A base block that only fills the slots is recognised."""
    reason = global_hook() or edit_of(block, GroupedBlock, 'the block', allow_subclass=True)
    reason = reason or _layout_mismatch(block, x)
    if reason:
        return Opaque(block, reason)
    drop_path = block.spec.drop_path if block.training else 0.0
    return parts.Block(
        _mixer_half(block, x), describe_ffn_half(block, x), _gate(block.gate, x), drop_path, block.draw_masks
    )
