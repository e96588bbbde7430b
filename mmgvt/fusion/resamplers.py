"""The tokenizer and the downsamplers on a CPU: each convolution with its norm, and the tokenizer's two as one."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.stems import PatchMerging, patches_2x2
from ..ops import backends, choices, pad_to_multiple
from ..ops.cpu import convolution as kernels
from ..ops.cpu.linear import normed_linear
from ..ops.cpu.replay import computed
from ..ops.mode import Mode
from .base import EAGER_ONLY, MODULES, disable_slow_autocast, eager_cpu_unsupported_reason
from .describe import describe_downsampler, describe_merging, describe_tokenizer
from .parts import Convolution, Opaque, Resampler

FUSED, MERGED, MERGING = 'cpu fused convolution', 'merged convolutions', 'cpu fused patch merging'
_MAX_MERGED_CHANNELS = 7  # with more, the merged kernel costs more than the two
_MERGED_STRIDE, _MERGED_PADDING = 4, 3


def _convolve(x: Tensor, layer: Convolution, resampler: Resampler, mode: Mode) -> Tensor:
    """Applies `layer` and then the resampler's norm to a (B, H, W, C) map."""
    norm = resampler.norm
    if backends.cpu_layer_unsupported_reason(mode):
        return resampler.norm_module(kernels.formula(x, *layer))
    settings = layer.stride, layer.padding, backends.cpu_precision(mode)
    if isinstance(norm, Opaque) or mode.gradients:
        convolved = kernels.convolution(x, layer.weight, layer.bias, *settings)
        return computed(lambda: resampler.norm_module(convolved))
    return kernels.convolution_norm(x, layer.weight, layer.bias, norm.weight, norm.bias, norm.eps, *settings)


def _merge_unsupported_reason(images: Tensor, mode: Mode) -> str | None:
    if mode.gradients and backends.cpu_layer_unsupported_reason(mode):
        return 'without the kernels it serves only inference'
    if any(side % _MERGED_STRIDE == 2 for side in images.shape[2:]):
        return "at this size the second convolution's padding would see the last pixels"
    return f'the images have over {_MAX_MERGED_CHANNELS} channels' if images.shape[1] > _MAX_MERGED_CHANNELS else None


def _merged(first: Convolution, second: Convolution) -> Convolution:
    """Returns one 7x7 convolution that equals the tokenizer's two, at a third of the cost. No activation parts them.

    It takes an extra input channel of ones, which carries the first bias, so that the bias ends at the image's border.
    """
    bias = first.weight.new_zeros(len(first.weight)) if first.bias is None else first.bias
    weight = torch.cat([first.weight, F.pad(bias[:, None, None, None], (1, 1, 1, 1))], 1)
    with torch.autocast('cpu', enabled=False):
        merged = F.conv_transpose2d(second.weight, weight, stride=first.stride)
    return Convolution(merged, second.bias, _MERGED_STRIDE, _MERGED_PADDING)


def run_stem(stem: nn.Module, images: Tensor, backend: str) -> Tensor:
    """Computes the tokenizer."""
    with disable_slow_autocast(backend, images):
        mode = backends.checked_mode(backend, images)
        reason = EAGER_ONLY if backend == 'torch' else eager_cpu_unsupported_reason(mode)
        found = Opaque(stem, reason) if reason else describe_tokenizer(stem, images)
        reasons: dict[str, str | None]
        if isinstance(found, Opaque):
            reasons = {MERGED: found.reason}
        else:
            reasons = {MERGED: _merge_unsupported_reason(images, mode)} if len(found.convolutions) == 2 else {}
            reasons[FUSED] = backends.cpu_layer_unsupported_reason(mode)
        path = choices.choose('tokenizer', reasons, MODULES)
        if isinstance(found, Opaque) or path == MODULES:
            return stem(images)
        pixels = images.permute(0, 2, 3, 1)
        if path == MERGED:
            return _convolve(
                computed(lambda: F.pad(pixels, (0, 1), value=1).contiguous()), _merged(*found.convolutions), found, mode
            )
        multiple, (*first, last) = found.multiple, found.convolutions
        x = computed(lambda: pad_to_multiple(pixels, multiple).contiguous())
        for layer in first:
            x = kernels.convolution(x, *layer, backends.cpu_precision(mode))
        return _convolve(x, last, found, mode)


def _merge_patches(module: nn.Module, x: Tensor, mode: Mode, reason: str | None) -> Tensor:
    reason = reason or mode.inference_unsupported_reason()
    found = Opaque(module, reason) if reason else describe_merging(module, x)
    choices.choose('downsampler', {MERGING: found.reason if isinstance(found, Opaque) else None}, MODULES)
    if isinstance(found, Opaque):
        return module(x)
    norm, layer = found
    patches = computed(lambda: patches_2x2(x).contiguous())
    return normed_linear(patches, norm.weight, norm.bias, norm.eps, *layer, backends.cpu_precision(mode))


def run_downsampler(module: nn.Module, x: Tensor, backend: str) -> Tensor:
    """Computes a stage's downsampler."""
    with disable_slow_autocast(backend, x):
        mode = Mode.of(backend, x)
        if type(module) is nn.Identity or mode.device != 'cpu':
            return module(x)
        reason = EAGER_ONLY if backend == 'torch' else backends.cpu_layer_unsupported_reason(mode)
        if isinstance(module, PatchMerging):
            return _merge_patches(module, x, mode, reason)
        found = Opaque(module, reason) if reason else describe_downsampler(module, x)
        choices.choose('downsampler', {FUSED: found.reason if isinstance(found, Opaque) else None}, MODULES)
        return module(x) if isinstance(found, Opaque) else _convolve(x, found.convolutions[0], found, mode)
