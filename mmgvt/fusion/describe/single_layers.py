"""Describes the single layers that slots are made of."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ... import layers
from ...blocks import caformer
from ...ops.backends import is_plain_weight
from ...ops.parameters import Linear, Norm
from .. import parts
from ..parts import Opaque
from .edits import edit_of

Slot = Any  # a user may have put anything in a slot: it is known only once `edit_of` has passed it


def weight_mismatch(name: str, x: Tensor, *weights: tuple[object, tuple[int, ...]]) -> str | None:
    """Returns why a kernel cannot read one of these weights, each given with its expected shape, or None."""
    for weight, shape in weights:
        if not is_plain_weight(weight, shape, x):
            return f'{name} has a weight of another shape, type or kind'
    return None


def optional(weight: object, size: int) -> list[tuple[object, tuple[int, ...]]]:
    """Returns the arguments of `weight_mismatch` for a vector that may be absent."""
    return [] if weight is None else [(weight, (size,))]


def invalid_setting(name: str, *settings: object, low: int = 1) -> str | None:
    """Returns a reason not to fuse if one of these settings is not an integer of at least `low`, or else None."""
    for setting in settings:
        if not isinstance(setting, int) or setting < low:
            return f'{name} has a setting that is not an integer in its range'
    return None


def describe_linear(module: Slot, name: str, x: Tensor, groups: int, inputs: int, outputs: int) -> Linear | Opaque:
    """Describes a module that should be a grouped linear layer of these sizes."""
    rows = groups * outputs
    reason = (
        edit_of(module, layers.GroupedLinear, name)
        or (f'{name} has other groups' if module.groups != groups else None)
        or weight_mismatch(name, x, (module.weight, (rows, inputs)), *optional(module.bias, rows))
    )
    return Opaque(module, reason) if reason else Linear(module.weight, module.bias)


def describe_norm(module: Slot, name: str, x: Tensor, groups: int, width: int) -> Norm | Opaque:
    """Describes a module that should be a grouped norm of this width."""
    reason = (
        edit_of(module, layers.GroupedNorm, name)
        or (f'{name} has other groups' if (module.groups, module.width) != (groups, width) else None)
        or weight_mismatch(name, x, (module.weight, (groups * width,)), *optional(module.bias, groups * width))
    )
    return Opaque(module, reason) if reason else Norm(module.weight, module.bias, module.eps)


def activation_mismatch(module: Slot, name: str, x: Tensor, groups: int) -> str | None:
    """Returns why `module` is neither a StarReLU nor the exact GELU, or None."""
    if isinstance(module, caformer.StarReLU):
        weights = (module.scale, (groups,)), (module.bias, (groups,))
        return edit_of(module, caformer.StarReLU, name) or weight_mismatch(name, x, *weights)
    return edit_of(module, nn.GELU, name) or (
        f'{name} is an approximate GELU' if module.approximate != 'none' else None
    )


def has_same_padding(conv: nn.Conv2d, side: int) -> bool:
    """Returns whether `conv` has this side and no stride or dilation, and pads by half its side with zeros."""
    found = tuple(conv.weight.shape[2:]), conv.stride, conv.padding, conv.dilation, conv.padding_mode
    return found == ((side, side), (1, 1), (side // 2, side // 2), (1, 1), 'zeros')


def describe_depthwise(module: Slot, x: Tensor, channels: int) -> parts.Depthwise | None:
    """Describes an unedited depthwise convolution, and returns None for any other module."""
    if edit_of(module, layers.DepthwiseConv, '') or not module.groups == module.in_channels == channels:
        return None
    side = module.weight.shape[2] // 2 * 2 + 1
    weights = (module.weight, (channels, 1, side, side)), *optional(module.bias, channels)
    is_plain = has_same_padding(module, side) and not weight_mismatch('', x, *weights)
    return parts.Depthwise(module.weight, module.bias) if is_plain else None
