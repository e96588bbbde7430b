"""Fits the student's tokenizer and downsamplers."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers.stems import ConvDownsampler, ConvTokenizer, PatchEmbedding, PatchMerging
from ...ops import pad_to_multiple
from ..regression import EPS, Affine, covariance, ridge, rows, token_rms
from .layers import bypassed, in_batches

# A norm follows each convolution, so its scale is free. At a donor's scale, it takes a donor's learning rate.
_FILTER_STD = 0.05
_FIRST_FILTER_STD = 0.2
_STEM_PENALTY = 1e-4  # the tokenizer's fit can be nearly exact


def _patches(x: Tensor, side: int, stride: int, padding: int = 0) -> Tensor:
    """Returns the patches that a convolution sees of (B, H, W, C) maps, flattened as its weights are."""
    x = F.pad(x, (0, 0, padding, padding, padding, padding)) if padding else pad_to_multiple(x, stride)
    return x.unfold(1, side, stride).unfold(2, side, stride).flatten(3)


def _rescaled(fitted: Affine, std: float = _FILTER_STD) -> Affine:
    gain = std / (fitted.weight.std() + EPS)
    return Affine(fitted.weight * gain, fitted.bias * gain)


def _set_conv(conv: nn.Conv2d, fitted: Affine) -> None:
    assert conv.bias is not None
    conv.weight[:], conv.bias[:] = fitted.weight.view_as(conv.weight), fitted.bias


def _fit_norm(norm: nn.LayerNorm, x: Tensor, target: Tensor) -> None:
    """Sets the norm's gain and offset in each channel, so that its output on `x` comes nearest to `target`."""
    x, target = rows(F.layer_norm(x, x.shape[-1:], eps=norm.eps)), rows(target)
    variance, mean = torch.var_mean(x, 0)
    norm.weight[:] = ((x - mean) * target).mean(0) / (variance + EPS)
    norm.bias[:] = target.mean(0) - norm.weight * mean


def fit_tokenizer(stem: nn.Module, images: Tensor, donor_stem: nn.Module, donor_images: Tensor, target: Tensor) -> None:
    """Fits the student's tokenizer. Before its norm it is linear in the pixels, as the donor's is."""
    with bypassed(donor_stem, 'norm'):
        sizes = in_batches(donor_stem, donor_images).std(3, keepdim=True) + 1e-3
    pixels = images.permute(0, 2, 3, 1)
    if isinstance(stem, ConvTokenizer):
        _fit_first_conv(stem.conv1, _patches(pixels, 3, 2, 1))
        last, patches = stem.conv2, _patches(stem.conv1(images).permute(0, 2, 3, 1), 3, 2, 1)
    else:
        assert isinstance(stem, PatchEmbedding)
        last, patches = stem.conv1, _patches(pixels, 4, 4)
    fitted = _rescaled(ridge(patches, target * sizes, scales=1 / sizes, penalty=_STEM_PENALTY))
    _set_conv(last, fitted)
    _fit_norm(stem.norm, fitted(patches), target)


def _fit_first_conv(conv: nn.Conv2d, patches: Tensor) -> None:
    """Spreads the patches' principal components over the filters, with the fine detail raised towards the rest."""
    variances, vectors = torch.linalg.eigh(covariance(patches))
    kept = min(conv.out_channels, len(variances))
    gains = (variances.clamp(min=0) + 1e-3 * variances.mean() + EPS) ** -0.25
    weight = torch.linalg.qr(torch.randn(conv.out_channels, kept))[0].to(patches) @ (vectors * gains).T[-kept:]
    _set_conv(conv, _rescaled(Affine(weight, weight.new_zeros(len(weight))), _FIRST_FILTER_STD))


def fit_downsampler(downsampler: nn.Module, x: Tensor, target: Tensor, donor: nn.Module) -> None:
    """Fits a downsampler, which reads all groups at once and gives each group its directions of the next stage."""
    if isinstance(downsampler, PatchMerging):
        with bypassed(downsampler, 'reduction'):
            fitted = ridge(downsampler(x), target, scales=1 / token_rms(target))
        # The reduction has no bias. The norm's output sums to zero, so a 1 added to each channel can stand for one.
        downsampler.norm.bias.fill_(1)
        weight = fitted.weight - fitted.weight.mean(1, keepdim=True)
        downsampler.reduction.weight[:] = weight + fitted.bias[:, None] / weight.shape[1]
        return
    assert isinstance(downsampler, ConvDownsampler)
    # Swin merges cells of 2 x 2, which are the lower right of the student's 3 x 3.
    side = 2 if isinstance(donor, PatchMerging) else 3
    patches = _patches(x, side, 2, padding=side - 2)
    patches /= token_rms(patches)
    fitted = _rescaled(ridge(patches, target, intercept=False, scales=1 / token_rms(target)))
    downsampler.reduction.weight[:] = F.pad(fitted.weight.view(target.shape[3], -1, side, side), (3 - side, 0) * 2)
    _fit_norm(downsampler.norm, fitted(patches), target)
