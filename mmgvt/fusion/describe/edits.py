"""Tells whether a module still computes what its class was written to compute."""

from __future__ import annotations

import inspect
import sys
from typing import Optional, Tuple

from torch import nn
from torch.nn.modules import module as torch_module

from ... import layers
from ...blocks import GroupedBlock, caformer, nat, stvit, swin
from ...layers import stems

HOOKS = ('_forward_hooks', '_forward_pre_hooks', '_backward_hooks', '_backward_pre_hooks')  # attributes of each module

# The classes that we know, each with the methods besides `forward` through which it computes.
_HELPERS: dict[type, tuple[str, ...]] = {
    GroupedBlock: ('draw_masks', 'mixer_half', 'ffn_half', 'mixer_branch', 'ffn_branch'),
    layers.DepthwiseConv: ('_conv_forward',),
    layers.FFN: (),
    layers.Gate: ('scale',),
    layers.GlobalAttention: ('attend',),
    layers.GroupedLinear: (),
    layers.GroupedNorm: (),
    stems.ConvDownsampler: (),
    stems.ConvTokenizer: (),
    stems.PatchEmbedding: (),
    stems.PatchMerging: (),
    stems.TokenNorm: (),
    caformer.SeparableConv: (),
    caformer.StarReLU: (),
    nat.NeighborhoodMixer: (),
    stvit.ConvFFN: (),
    stvit.TokenBatchNorm: (),
    swin.WindowMixer: ('_axis', '_bias'),
    nn.BatchNorm2d: (),
    nn.Conv2d: ('_conv_forward',),
    nn.GELU: (),
    nn.Identity: (),
}
# Those of any other class: a convolution, the network, or a toolbox's head.
_OTHER_HELPERS = (
    *('_conv_forward', 'tokenize', 'stage_outputs'),
    *('_forward_feature', 'psp_forward', 'forward_single', '_predict_by_feat_single'),
)

# A method's name, the base class that defines it, and the function that was written there, or None if it is patched.
# The base class is None for the method that a call finds first.
_Method = Tuple[str, Optional[type], object]


def _is_as_written(owner: type, name: str) -> bool:
    """Returns whether a class's method is the one in its source. `functools.wraps` copies names, but not globals."""
    function = inspect.unwrap(getattr(owner, name), stop=inspect.isfunction)
    is_local = getattr(function, '__globals__', None) is getattr(sys.modules.get(owner.__module__), '__dict__', {})
    return is_local and function.__qualname__.rpartition('.')[0] in ('', owner.__qualname__)


def _read_methods(kind: type) -> tuple[_Method, ...]:
    """Returns the methods through which `kind` computes, with those of its base classes, which it may call."""
    return tuple(
        (name, owner if position else None, getattr(owner, name) if _is_as_written(owner, name) else None)
        for name in ('__call__', 'forward', *_HELPERS.get(kind, _OTHER_HELPERS))
        for position, owner in enumerate(base for base in kind.__mro__ if name in vars(base))
    )


_METHODS = {kind: _read_methods(kind) for kind in _HELPERS}  # kept, so that a later check only compares identities
KNOWN_METHODS = {name for methods in _METHODS.values() for name, _, _ in methods}


def _methods_of(kind: type) -> tuple[_Method, ...]:
    if kind in _METHODS:
        return _METHODS[kind]
    methods = _read_methods(kind)
    if all(function for _, _, function in methods):  # or else the patch may yet be undone
        _METHODS[kind] = methods
    return methods


def global_hook() -> str | None:
    """Returns a reason not to fuse if a hook has been registered for every module, or else None."""
    forward = len(torch_module._global_forward_hooks) + len(torch_module._global_forward_pre_hooks)
    backward = len(torch_module._global_backward_hooks) + len(torch_module._global_backward_pre_hooks)
    return 'a hook is registered for every module' if forward + backward else None


def edit_of(
    module: object, kind: type, name: str, allow_subclass: bool = False, harmless_hooks: str | None = None
) -> str | None:
    """Returns how the module in the slot `name` differs from an unedited `kind`, or None. It ignores the children.

    `kind` may be any class of module. Hooks that are defined in the Python module named `harmless_hooks` do not count.
    """
    if not isinstance(module, nn.Module) or not (isinstance(module, kind) if allow_subclass else type(module) is kind):
        return f'{name} is of class {type(module).__name__}'
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        hooks = (hook for attribute in HOOKS for hook in getattr(module, attribute).values())
        if harmless_hooks is None or any(getattr(hook, '__module__', None) != harmless_hooks for hook in hooks):
            return f'{name} has a hook'
    if 'parametrizations' in module._modules:
        return f'{name} is re-parametrised'
    for method, base, original in _methods_of(kind):
        if method in module.__dict__ or getattr(type(module) if base is None else base, method) is not original:
            return f'{name} overrides {method}'
    return None
