"""Tells whether a module still computes what its class was written to compute."""

from __future__ import annotations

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
# As they were on import, so that a patch of a whole class is seen too.
_METHODS = {
    kind: tuple((name, getattr(kind, name)) for name in ('__call__', 'forward', *helpers))
    for kind, helpers in _HELPERS.items()
}
KNOWN_METHODS = {name for methods in _METHODS.values() for name, _ in methods}


def global_hook() -> str | None:
    """Returns a reason not to fuse if a hook has been registered for every module, or else None."""
    forward = len(torch_module._global_forward_hooks) + len(torch_module._global_forward_pre_hooks)
    backward = len(torch_module._global_backward_hooks) + len(torch_module._global_backward_pre_hooks)
    return 'a hook is registered for every module' if forward + backward else None


def edit_of(module: object, kind: type, name: str, allow_subclass: bool = False) -> str | None:
    """Returns how the module in the slot `name` differs from an unedited `kind`, or None. It ignores the children."""
    if not isinstance(module, nn.Module) or not (isinstance(module, kind) if allow_subclass else type(module) is kind):
        return f'{name} is of class {type(module).__name__}'
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return f'{name} has a hook'
    if 'parametrizations' in module._modules:
        return f'{name} is re-parametrised'
    for method, original in _METHODS[kind]:
        if method in module.__dict__ or getattr(type(module), method) is not original:
            return f'{name} overrides {method}'
    return None
