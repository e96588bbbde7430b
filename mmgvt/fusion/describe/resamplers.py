"""Describes tokenizers and downsamplers."""

from __future__ import annotations

from torch import Tensor, nn

from ...layers import stems
from ...ops.parameters import Linear, Norm
from .. import parts
from ..parts import Opaque
from .edits import edit_of, global_hook
from .single_layers import Slot, optional, weight_mismatch

# For each class: the slots of its convolutions; their side, stride and padding; and the multiple that it pads to.
_KINDS = {
    stems.ConvTokenizer: (('conv1', 'conv2'), (3, 2, 1), 1),
    stems.ConvDownsampler: (('reduction',), (3, 2, 1), 1),
    stems.PatchEmbedding: (('conv1',), (4, 4, 0), 4),
}


def _convolution(
    module: Slot, name: str, x: Tensor, inputs: int, form: tuple[int, int, int]
) -> parts.Convolution | Opaque:
    (side, stride, padding), reason = form, edit_of(module, nn.Conv2d, name)
    if reason:
        return Opaque(module, reason)
    found = module.groups, module.stride, module.padding, module.dilation, module.padding_mode
    if found != (1, (stride, stride), (padding, padding), (1, 1), 'zeros'):
        return Opaque(module, f'{name} is not a dense convolution of stride {stride}')
    outputs = module.weight.shape[0]
    reason = weight_mismatch(name, x, (module.weight, (outputs, inputs, side, side)), *optional(module.bias, outputs))
    return Opaque(module, reason) if reason else parts.Convolution(module.weight, module.bias, stride, padding)


def _token_norm(module: Slot, x: Tensor, channels: int) -> Norm | Opaque:
    reason = (
        edit_of(module, stems.TokenNorm, 'norm')
        or (None if tuple(module.normalized_shape) == (channels,) else 'norm has another shape')
        or weight_mismatch('norm', x, (module.weight, (channels,)), *optional(module.bias, channels))
    )
    return Opaque(module, reason) if reason else Norm(module.weight, module.bias, module.eps)


def _resampler(module: Slot, kind: type, x: Tensor, channels: int) -> parts.Resampler | Opaque:
    (slots, form, multiple), reason = _KINDS[kind], global_hook() or edit_of(module, kind, 'it')
    if x.dim() != 4:
        reason = 'the input does not have 4 axes'
    if reason:
        return Opaque(module, reason)
    convolutions = []
    for slot in slots:
        found = _convolution(getattr(module, slot), slot, x, channels, form)
        if isinstance(found, Opaque):
            return Opaque(module, found.reason)
        convolutions.append(found)
        channels = found.weight.shape[0]
    return parts.Resampler(tuple(convolutions), _token_norm(module.norm, x, channels), module.norm, multiple)


def describe_tokenizer(module: Slot, images: Tensor) -> parts.Resampler | Opaque:
    """Describes what `module` would compute on (B, C, H, W) `images`."""
    kind = stems.PatchEmbedding if isinstance(module, stems.PatchEmbedding) else stems.ConvTokenizer
    return _resampler(module, kind, images, images.shape[1])


def describe_downsampler(module: Slot, x: Tensor) -> parts.Resampler | Opaque:
    """Describes what `module` would compute on the (B, H, W, C) map `x`."""
    return _resampler(module, stems.ConvDownsampler, x, x.shape[-1])


def describe_merging(module: Slot, x: Tensor) -> tuple[Norm, Linear] | Opaque:
    """Describes the norm and the linear layer that Swin's downsampler would apply to the patches of `x`."""
    reason = (
        global_hook() or edit_of(module, stems.PatchMerging, 'it') or edit_of(module.reduction, nn.Linear, 'reduction')
    )
    if reason or x.dim() != 4:
        return Opaque(module, reason or 'the input does not have 4 axes')
    weight, bias, channels = module.reduction.weight, module.reduction.bias, 4 * x.shape[3]
    norm = _token_norm(module.norm, x, channels)
    if isinstance(norm, Opaque):
        return Opaque(module, norm.reason)
    reason = weight_mismatch('reduction', x, (weight, (len(weight), channels)), *optional(bias, len(weight)))
    return Opaque(module, reason) if reason else (norm, Linear(weight, bias))
