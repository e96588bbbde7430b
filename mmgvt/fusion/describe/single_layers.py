"""The layers that slots are made of."""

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


def misfit(name: str, x: Tensor, *weights: tuple[object, tuple[int, ...]]) -> str | None:
    """Why one of these weights, each given with its shape, cannot be read by a kernel."""
    for weight, shape in weights:
        if not is_plain_weight(weight, shape, x):
            return f'{name} has a weight of another shape, type or kind'
    return None


def optional(weight: object, size: int) -> list[tuple[object, tuple[int, ...]]]:
    """For `misfit`, a vector that may be absent."""
    return [] if weight is None else [(weight, (size,))]


def counts(name: str, *settings: object, low: int = 1) -> str | None:
    """Why one of these settings is no whole number from `low` on."""
    for setting in settings:
        if not isinstance(setting, int) or setting < low:
            return f'{name} has a setting that is no count'
    return None


def describe_linear(module: Slot, name: str, x: Tensor, groups: int, inputs: int, outputs: int) -> Linear | Opaque:
    """A grouped linear layer of these sizes."""
    rows = groups * outputs
    reason = (
        edit_of(module, layers.GroupedLinear, name)
        or (f'{name} has other groups' if module.groups != groups else None)
        or misfit(name, x, (module.weight, (rows, inputs)), *optional(module.bias, rows))
    )
    return Opaque(module, reason) if reason else Linear(module.weight, module.bias)


def describe_norm(module: Slot, name: str, x: Tensor, groups: int, width: int) -> Norm | Opaque:
    """A grouped norm of this width."""
    reason = (
        edit_of(module, layers.GroupedNorm, name)
        or (f'{name} has other groups' if (module.groups, module.width) != (groups, width) else None)
        or misfit(name, x, (module.weight, (groups * width,)), *optional(module.bias, groups * width))
    )
    return Opaque(module, reason) if reason else Norm(module.weight, module.bias, module.eps)


def activation_fault(module: Slot, name: str, x: Tensor, groups: int) -> str | None:
    """Why `module` is neither a StarReLU nor the exact GELU."""
    if isinstance(module, caformer.StarReLU):
        weights = (module.scale, (groups,)), (module.bias, (groups,))
        return edit_of(module, caformer.StarReLU, name) or misfit(name, x, *weights)
    return edit_of(module, nn.GELU, name) or (
        f'{name} is an approximate GELU' if module.approximate != 'none' else None
    )


def slides_plainly(conv: nn.Conv2d, side: int, stride: int) -> bool:
    """Whether `conv` has a square kernel with no dilation, and pads by half of it with zeros."""
    found = tuple(conv.weight.shape[2:]), conv.stride, conv.padding, conv.dilation, conv.padding_mode
    return found == ((side, side), (stride, stride), (side // 2, side // 2), (1, 1), 'zeros')


def describe_depthwise(module: Slot, x: Tensor, channels: int) -> parts.Depthwise | None:
    """None unless it is a plain one."""
    if edit_of(module, layers.DepthwiseConv, '') or not module.groups == module.in_channels == channels:
        return None
    side = module.weight.shape[2] // 2 * 2 + 1
    weights = (module.weight, (channels, 1, side, side)), *optional(module.bias, channels)
    is_plain = slides_plainly(module, side, stride=1) and not misfit('', x, *weights)
    return parts.Depthwise(module.weight, module.bias) if is_plain else None
