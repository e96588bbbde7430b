"""Describes the FFN's half of a block."""

from __future__ import annotations

from torch import Tensor, nn

from ... import layers
from ...blocks import GroupedBlock, caformer, stvit
from ...ops.parameters import GELU, Activation, FeedForward, Norm
from .. import parts
from ..parts import Opaque, opaque_reason
from .edits import edit_of
from .single_layers import (
    Slot,
    activation_mismatch,
    describe_depthwise,
    describe_linear,
    describe_norm,
    has_same_padding,
    weight_mismatch,
)

_TOKENWISE = (layers.GroupedLinear, layers.GroupedNorm, caformer.StarReLU, nn.GELU, nn.Identity)
_FFN_SLOTS = ('fc1', 'act', 'fc2', 'output_act')
_CONTAINERS = {layers.FFN: _FFN_SLOTS, stvit.ConvFFN: (*_FFN_SLOTS, 'conv'), stvit.TokenBatchNorm: ('bn',)}


def _feed_forward(module: Slot, kind: type, x: Tensor, groups: int, width: int) -> FeedForward | Opaque:
    reason = (
        edit_of(module, kind, 'ffn')
        or activation_mismatch(module.act, 'ffn.act', x, groups)
        or edit_of(module.output_act, nn.Identity, 'ffn.output_act')
        or edit_of(module.fc1, layers.GroupedLinear, 'ffn.fc1')
    )
    if reason:
        return Opaque(module, reason)
    hidden = max(1, module.fc1.weight.shape[0] // groups)
    fc1 = describe_linear(module.fc1, 'ffn.fc1', x, groups, width, hidden)
    fc2 = describe_linear(module.fc2, 'ffn.fc2', x, groups, hidden, width)
    if isinstance(fc1, Opaque) or isinstance(fc2, Opaque):
        return Opaque(module, str(opaque_reason(fc1, fc2)))
    activation = GELU if isinstance(module.act, nn.GELU) else Activation(module.act.scale, module.act.bias)
    return FeedForward(fc1, activation, fc2)


def _conv_feed_forward(module: Slot, x: Tensor, groups: int, width: int) -> parts.ConvFeedForward | None:
    ffn = _feed_forward(module, stvit.ConvFFN, x, groups, width)
    if isinstance(ffn, Opaque) or not ffn.activation.is_gelu:
        return None
    conv = describe_depthwise(module.conv, x, ffn.fc1.weight.shape[0])
    return None if conv is None else parts.ConvFeedForward(ffn.fc1, conv, ffn.fc2)


def _fixed_norm(module: Slot, x: Tensor) -> parts.FixedNorm | None:
    if edit_of(module, stvit.TokenBatchNorm, '') or edit_of(module.bn, nn.BatchNorm2d, '') or module.bn.training:
        return None
    vectors = module.bn.weight, module.bn.bias, module.bn.running_mean, module.bn.running_var
    if weight_mismatch('', x, *[(vector, (x.shape[3],)) for vector in vectors]):
        return None
    return parts.FixedNorm(*vectors, module.bn.eps)


def _reach(module: Slot) -> int | None:
    """Returns how many rows up and down a module's output depends on at most, or None if that is not known."""
    kind = type(module)
    if kind not in (*_TOKENWISE, *_CONTAINERS, layers.DepthwiseConv, nn.BatchNorm2d) or edit_of(module, kind, ''):
        return None
    if kind is nn.BatchNorm2d:
        return None if module.training or module.running_mean is None else 0
    if kind is layers.DepthwiseConv:
        half = module.weight.shape[2] // 2
        return half if has_same_padding(module, 2 * half + 1) else None
    total = 0
    for slot in _CONTAINERS.get(kind, ()):
        reach = _reach(getattr(module, slot))
        if reach is None:
            return None
        total += reach
    return total


def describe_ffn_half(block: GroupedBlock, x: Tensor) -> parts.FFNHalf:
    """Describes the block's second norm, its FFN and their scales."""
    groups, width = block.ffn_groups, x.shape[3] // block.ffn_groups
    norm = describe_norm(block.norm2, 'norm2', x, groups, width)
    ffn = _feed_forward(block.ffn, layers.FFN, x, groups, width)
    if isinstance(norm, Opaque):
        norm = Opaque(norm.module, norm.reason, _fixed_norm(block.norm2, x))
    if isinstance(ffn, Opaque):
        ffn = Opaque(ffn.module, ffn.reason, _conv_feed_forward(block.ffn, x, groups, width))
    norm_reach = 0 if isinstance(norm, Norm) else _reach(block.norm2)
    ffn_reach = 0 if isinstance(ffn, FeedForward) else _reach(block.ffn)
    reach, hidden_channels, first_layer = None, 0, getattr(block.ffn, 'fc1', None)
    if norm_reach is not None and ffn_reach is not None and isinstance(first_layer, layers.GroupedLinear):
        reach, hidden_channels = norm_reach + ffn_reach, first_layer.weight.shape[0]
    return parts.FFNHalf(
        groups, norm, ffn, block.gamma2, block.shortcut_scale2, block.norm2, block.ffn, reach, hidden_channels
    )
