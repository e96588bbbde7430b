"""The tokenizer and the downsamplers on a CPU: each convolution with its norm, and the tokenizer's two as one."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import backends, choices, pad_to_multiple
from ..ops.cpu import convolution as kernels
from ..ops.mode import Mode
from .base import MODULES, REFERENCE, autocast_if_it_pays, eager_cpu_refusal
from .describe import describe_downsampler, describe_tokenizer
from .parts import Convolution, Opaque, Resampler

FUSED, MERGED = 'cpu fused convolution', 'merged convolutions'
_MOST_MERGED_CHANNELS = 7  # with more, the merged kernel is the dearer one
_MERGED_STRIDE, _MERGED_PADDING = 4, 3


def _convolve(x: Tensor, layer: Convolution, resampler: Resampler, mode: Mode) -> Tensor:
    """On (B, H, W, C)."""
    norm = resampler.norm
    if backends.cpu_layer_refusal(mode):
        return resampler.norm_module(kernels.formula(x, *layer))
    settings = layer.stride, layer.padding, backends.cpu_precision(mode)
    if isinstance(norm, Opaque) or mode.gradients:
        return resampler.norm_module(kernels.convolution(x, layer.weight, layer.bias, *settings))
    return kernels.convolution_norm(x, layer.weight, layer.bias, norm.weight, norm.bias, norm.eps, *settings)


def _merging_refusal(images: Tensor, mode: Mode) -> str | None:
    if mode.gradients and backends.cpu_layer_refusal(mode):
        return 'without the kernels it serves only inference'
    if any(side % _MERGED_STRIDE == 2 for side in images.shape[2:]):
        return "at this size the second convolution's padding would see the last pixels"
    return f'the images have over {_MOST_MERGED_CHANNELS} channels' if images.shape[1] > _MOST_MERGED_CHANNELS else None


def _merged(first: Convolution, second: Convolution) -> Convolution:
    """No activation parts the two, so one 7x7 does their work at a third of the cost.

    The first one's bias rides on a channel of ones, which makes it end at the border as it should.
    """
    bias = first.weight.new_zeros(len(first.weight)) if first.bias is None else first.bias
    weight = torch.cat([first.weight, F.pad(bias[:, None, None, None], (1, 1, 1, 1))], 1)
    with torch.autocast('cpu', enabled=False):
        merged = F.conv_transpose2d(second.weight, weight, stride=first.stride)
    return Convolution(merged, second.bias, _MERGED_STRIDE, _MERGED_PADDING)


def _tokenize(stem: nn.Module, images: Tensor, backend: str) -> Tensor:
    mode = backends.checked_mode(backend, images)
    reason = REFERENCE if backend == 'torch' else eager_cpu_refusal(mode)
    found = Opaque(stem, reason) if reason else describe_tokenizer(stem, images)
    refusals: dict[str, str | None]
    if isinstance(found, Opaque):
        refusals = {MERGED: found.reason}
    elif len(found.convolutions) == 2:
        refusals = {MERGED: _merging_refusal(images, mode)}
    else:
        refusals = {FUSED: backends.cpu_layer_refusal(mode)}
    path = choices.choose('tokenizer', refusals, MODULES)
    if isinstance(found, Opaque) or path == MODULES:
        return stem(images)
    pixels = images.permute(0, 2, 3, 1)
    if path == MERGED:
        return _convolve(F.pad(pixels, (0, 1), value=1), _merged(*found.convolutions), found, mode)
    return _convolve(pad_to_multiple(pixels, found.multiple), found.convolutions[0], found, mode)


def run_stem(stem: nn.Module, images: Tensor, backend: str) -> Tensor:
    """Computes the tokenizer."""
    with autocast_if_it_pays(backend, images):
        return _tokenize(stem, images, backend)


def run_downsampler(module: nn.Module, x: Tensor, backend: str) -> Tensor:
    """Computes a stage's downsampler."""
    with autocast_if_it_pays(backend, x):
        mode = Mode.of(backend, x)
        if type(module) is nn.Identity or mode.device != 'cpu':
            return module(x)
        reason = REFERENCE if backend == 'torch' else backends.cpu_layer_refusal(mode)
        found = Opaque(module, reason) if reason else describe_downsampler(module, x)
        choices.choose('downsampler', {FUSED: found.reason if isinstance(found, Opaque) else None}, MODULES)
        return module(x) if isinstance(found, Opaque) else _convolve(x, found.convolutions[0], found, mode)
