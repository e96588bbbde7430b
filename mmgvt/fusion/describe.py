"""From modules to the typed parts of `parts.py`. Whatever is not wholly recognised is opaque, with the reason.

Each function takes a slot's name, for that reason, and the input `x`, whose type and device every weight must share.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .. import layers
from ..blocks import GroupedBlock, caformer, nat, stvit, swin
from ..layers.stems import ConvTokenizer
from ..ops.backends import is_plain_weight
from . import parts
from .edits import edit_of, has_global_hooks
from .parts import Opaque, opaque_reason

Slot = Any  # a user may have put anything in a slot: it is known only once `edit_of` has passed it

_GLOBAL_HOOK = 'a hook is registered for every module'
_TOKENWISE = (layers.GroupedLinear, layers.GroupedNorm, caformer.StarReLU, nn.GELU, nn.Identity)
_FFN_SLOTS = ('fc1', 'act', 'fc2', 'output_act')
_CONTAINERS = {layers.FFN: _FFN_SLOTS, stvit.ConvFFN: (*_FFN_SLOTS, 'conv'), stvit.TokenBatchNorm: ('bn',)}


def _misfit(name: str, x: Tensor, *weights: tuple[object, tuple[int, ...]]) -> str | None:
    """Why one of these weights, each given with its shape, cannot be read by a kernel."""
    for weight, shape in weights:
        if not is_plain_weight(weight, shape, x):
            return f'{name} has a weight of another shape, type or kind'
    return None


def _optional(weight: object, size: int) -> list[tuple[object, tuple[int, ...]]]:
    return [] if weight is None else [(weight, (size,))]


def _counts(name: str, *settings: object, low: int = 1) -> str | None:
    for setting in settings:
        if not isinstance(setting, int) or setting < low:
            return f'{name} has a setting that is no count'
    return None


def _linear(module: Slot, name: str, x: Tensor, groups: int, inputs: int, outputs: int) -> parts.Linear | Opaque:
    rows = groups * outputs
    reason = (
        edit_of(module, layers.GroupedLinear, name)
        or (f'{name} has other groups' if module.groups != groups else None)
        or _misfit(name, x, (module.weight, (rows, inputs)), *_optional(module.bias, rows))
    )
    return Opaque(module, reason) if reason else parts.Linear(module.weight, module.bias)


def _norm(module: Slot, name: str, x: Tensor, groups: int, width: int) -> parts.Norm | Opaque:
    reason = (
        edit_of(module, layers.GroupedNorm, name)
        or (f'{name} has other groups' if (module.groups, module.width) != (groups, width) else None)
        or _misfit(name, x, (module.weight, (groups * width,)), *_optional(module.bias, groups * width))
    )
    return Opaque(module, reason) if reason else parts.Norm(module.weight, module.bias, module.eps, module)


def _projections(
    module: Slot, name: str, x: Tensor, groups: int, width: int
) -> tuple[parts.Linear, parts.Linear] | Opaque:
    """The `qkv` and `proj` of a mixer whose heads share its width."""
    qkv = _linear(module.qkv, f'{name}.qkv', x, groups, width, 3 * width)
    proj = _linear(module.proj, f'{name}.proj', x, groups, width, width)
    if isinstance(qkv, Opaque) or isinstance(proj, Opaque):
        return Opaque(module, str(opaque_reason(qkv, proj)))
    return Opaque(module, f'the heads of {name} do not divide its width') if width % module.heads else (qkv, proj)


def _neighborhood_mixer(module: Slot, name: str, x: Tensor, groups: int, width: int) -> parts.Mixer:
    reason = edit_of(module, nat.NeighborhoodMixer, name) or _counts(
        name, module.heads, module.kernel_size, module.dilation
    )
    if reason or module.kernel_size % 2 == 0:
        return Opaque(module, reason or f'{name} has an even kernel_size')
    table, side = module.relative_position_bias_table, 2 * module.kernel_size - 1
    if table is None:
        return Opaque(module, f'{name} has rotary positions')
    if module.pads_small_maps and min(x.shape[1:3]) < module.kernel_size * module.dilation:
        return Opaque(module, f'{name} pads so small a map')
    reason = _misfit(name, x, (table, (groups * module.heads, side, side)))
    found = Opaque(module, reason) if reason else _projections(module, name, x, groups, width)
    if isinstance(found, Opaque):
        return found
    settings = module.heads, module.kernel_size, module.dilation
    return parts.NeighborhoodMixer(found[0], table, found[1], *settings, module, module.pads_small_maps)


def _window_mixer(module: Slot, name: str, x: Tensor, groups: int, width: int) -> parts.Mixer:
    reason = (
        edit_of(module, swin.WindowMixer, name)
        or _counts(name, module.heads, module.window)
        or _counts(name, module.shift, module.window - 1 - module.shift, low=0)
        or _misfit(
            name, x, (module.relative_position_bias_table, ((2 * module.window - 1) ** 2, groups * module.heads))
        )
    )
    found = Opaque(module, reason) if reason else _projections(module, name, x, groups, width)
    if isinstance(found, Opaque):
        return found
    if module.pads_small_maps and module.shift and min(x.shape[1:3]) <= module.window:
        return Opaque(module, f'{name} shifts so small a map')
    table, settings = module.relative_position_bias_table, (module.heads, module.window, module.shift)
    return parts.WindowMixer(found[0], table, found[1], *settings, module, module.pads_small_maps)


def _dense_mixer(module: Slot, name: str, x: Tensor, groups: int, width: int) -> parts.Mixer:
    reason = (
        edit_of(module, layers.GlobalAttention, name)
        or _counts(name, module.heads, module.head_size, 1 if module.grid is None else module.grid)
        or (f'{name} has other groups' if module.groups != groups else None)
    )
    if reason:
        return Opaque(module, reason)
    inner = module.heads * module.head_size
    q = _linear(module.q, f'{name}.q', x, groups, width, inner)
    kv = _linear(module.kv, f'{name}.kv', x, groups, width, 2 * inner)
    proj = _linear(module.proj, f'{name}.proj', x, groups, inner, width)
    if isinstance(q, Opaque) or isinstance(kv, Opaque) or isinstance(proj, Opaque):
        return Opaque(module, str(opaque_reason(q, kv, proj)))
    return parts.DenseMixer(q, kv, proj, module.heads, module.head_size, module.grid, module)


def _mixer(module: Slot, name: str, x: Tensor, groups: int, width: int) -> parts.Mixer | None:
    if module is None:
        return None
    if isinstance(module, nat.NeighborhoodMixer):
        return _neighborhood_mixer(module, name, x, groups, width)
    if isinstance(module, swin.WindowMixer):
        return _window_mixer(module, name, x, groups, width)
    return _dense_mixer(module, name, x, groups, width)


def _activation_fault(module: Slot, x: Tensor, groups: int) -> str | None:
    if isinstance(module, caformer.StarReLU):
        weights = (module.scale, (groups,)), (module.bias, (groups,))
        return edit_of(module, caformer.StarReLU, 'ffn.act') or _misfit('ffn.act', x, *weights)
    return edit_of(module, nn.GELU, 'ffn.act') or (
        'ffn.act is an approximate GELU' if module.approximate != 'none' else None
    )


def _feed_forward(module: Slot, x: Tensor, groups: int, width: int) -> parts.FeedForward | Opaque:
    reason = (
        edit_of(module, layers.FFN, 'ffn')
        or _activation_fault(module.act, x, groups)
        or edit_of(module.output_act, nn.Identity, 'ffn.output_act')
        or edit_of(module.fc1, layers.GroupedLinear, 'ffn.fc1')
    )
    if reason:
        return Opaque(module, reason)
    hidden = max(1, module.fc1.weight.shape[0] // groups)
    fc1 = _linear(module.fc1, 'ffn.fc1', x, groups, width, hidden)
    fc2 = _linear(module.fc2, 'ffn.fc2', x, groups, hidden, width)
    if isinstance(fc1, Opaque) or isinstance(fc2, Opaque):
        return Opaque(module, str(opaque_reason(fc1, fc2)))
    star_relu = None if isinstance(module.act, nn.GELU) else parts.StarReLU(module.act.scale, module.act.bias)
    return parts.FeedForward(fc1, fc2, star_relu, module)


def _reach(module: Slot) -> int | None:
    """How many rows up and down a module's output depends on, at most. None if that is not known."""
    kind = type(module)
    if kind not in (*_TOKENWISE, *_CONTAINERS, layers.DepthwiseConv, nn.BatchNorm2d) or edit_of(module, kind, ''):
        return None
    if kind is nn.BatchNorm2d:
        return None if module.training or module.running_mean is None else 0
    if kind is layers.DepthwiseConv:
        half = module.weight.shape[2] // 2
        return half if _slides_plainly(module, 2 * half + 1, stride=1) else None
    total = 0
    for slot in _CONTAINERS.get(kind, ()):
        reach = _reach(getattr(module, slot))
        if reach is None:
            return None
        total += reach
    return total


def _slides_plainly(conv: nn.Conv2d, side: int, stride: int) -> bool:
    """Whether `conv` has a square kernel with no dilation, and pads by half of it with zeros."""
    found = tuple(conv.weight.shape[2:]), conv.stride, conv.padding, conv.dilation, conv.padding_mode
    return found == ((side, side), (stride, stride), (side // 2, side // 2), (1, 1), 'zeros')


def _gate(module: Slot, x: Tensor) -> parts.Gate | Opaque | None:
    if module is None:
        return None
    channels = x.shape[3]
    reason = edit_of(module, layers.Gate, 'gate') or _misfit(
        'gate', x, (module.weight, (channels, channels)), (module.bias, (channels,))
    )
    return Opaque(module, reason) if reason else parts.Gate(module.weight, module.bias, module)


def _mixer_half(block: GroupedBlock, x: Tensor) -> parts.MixerHalf:
    groups, width = block.mixer_groups, x.shape[3] // block.mixer_groups
    global_groups = groups - block.local_groups
    position = block.position_conv
    return parts.MixerHalf(
        groups=groups,
        global_groups=global_groups,
        position=None if position is None else Opaque(position, 'the block has a position convolution'),
        norm=_norm(block.norm1, 'norm1', x, groups, width),
        local_mixer=_mixer(block.local_mixer, 'local_mixer', x, block.local_groups, width),
        global_mixer=_mixer(block.global_mixer, 'global_mixer', x, global_groups, width),
        layer_scale=block.gamma1,
        shortcut_scale=block.shortcut_scale1,
        plain=block.mixer_half,
    )


def _ffn_half(block: GroupedBlock, x: Tensor) -> parts.FFNHalf:
    groups, width = block.ffn_groups, x.shape[3] // block.ffn_groups
    norm, ffn = _norm(block.norm2, 'norm2', x, groups, width), _feed_forward(block.ffn, x, groups, width)
    norm_reach = 0 if isinstance(norm, parts.Norm) else _reach(block.norm2)
    ffn_reach = 0 if isinstance(ffn, parts.FeedForward) else _reach(block.ffn)
    reach, hidden_channels, first_layer = None, 0, getattr(block.ffn, 'fc1', None)
    if norm_reach is not None and ffn_reach is not None and isinstance(first_layer, layers.GroupedLinear):
        reach, hidden_channels = norm_reach + ffn_reach, first_layer.weight.shape[0]
    return parts.FFNHalf(
        groups, norm, ffn, block.gamma2, block.shortcut_scale2, block.ffn_branch, reach, hidden_channels
    )


def _layout_fault(block: GroupedBlock, x: Tensor) -> str | None:
    """Why the block's own groups and scales do not fit `x` and its slots."""
    if x.dim() != 4 or _counts('', block.mixer_groups, block.ffn_groups):
        return 'the input is no (B, H, W, C) map of its groups'
    channels, global_groups = x.shape[3], block.mixer_groups - block.local_groups
    slots = (block.local_mixer is not None, block.global_mixer is not None)
    if channels % block.mixer_groups or channels % block.ffn_groups:
        return 'its groups do not divide the channels'
    if min(block.local_groups, global_groups) < 0 or slots != (block.local_groups > 0, global_groups > 0):
        return 'its mixers do not match its groups'
    scales = (block.gamma1, block.gamma2, block.shortcut_scale1, block.shortcut_scale2)
    return _misfit('the block', x, *(weight for scale in scales for weight in _optional(scale, channels)))


def describe_block(block: Slot, x: Tensor) -> parts.Block | Opaque:
    """What `block` would compute on maps like `x`. A base block that only fills the slots is recognised."""
    reason = (
        (_GLOBAL_HOOK if has_global_hooks() else None)
        or edit_of(block, GroupedBlock, 'the block', allow_subclass=True)
        or _layout_fault(block, x)
    )
    if reason:
        return Opaque(block, reason)
    drop_path = block.spec.drop_path if block.training else 0.0
    return parts.Block(_mixer_half(block, x), _ffn_half(block, x), _gate(block.gate, x), drop_path, block.draw_masks)


def _convolution(module: Slot, name: str, x: Tensor, inputs: int) -> parts.Convolution | Opaque:
    reason = edit_of(module, nn.Conv2d, name)
    if reason or module.groups != 1 or not _slides_plainly(module, side=3, stride=2):
        return Opaque(module, reason or f'{name} is no dense 3x3 convolution of stride 2')
    outputs = module.weight.shape[0]
    reason = _misfit(name, x, (module.weight, (outputs, inputs, 3, 3)), (module.bias, (outputs,)))
    return Opaque(module, reason) if reason else parts.Convolution(module.weight, module.bias)


def describe_stem(stem: Slot, images: Tensor) -> parts.ConvStem | Opaque:
    """What `stem` would compute on `images`."""
    reason = (_GLOBAL_HOOK if has_global_hooks() else None) or edit_of(stem, ConvTokenizer, 'the stem')
    first = Opaque(stem, reason) if reason else _convolution(stem.conv1, 'conv1', images, images.shape[1])
    if isinstance(first, Opaque):
        return Opaque(stem, first.reason)
    second = _convolution(stem.conv2, 'conv2', images, first.weight.shape[0])
    return Opaque(stem, second.reason) if isinstance(second, Opaque) else parts.ConvStem(first, second, stem.norm)
