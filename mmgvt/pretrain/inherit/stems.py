"""Fits the student's tokenizer and downsamplers."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers.stems import ConvDownsampler, ConvTokenizer, PatchEmbedding, PatchMerging
from ...ops import pad_to_multiple
from ..regression import TINY, Affine, covariance, ridge, rows, size_of
from .layers import in_batches, left_out

# A norm follows each convolution, so its size is free. At a donor's, it learns at a donor's pace when fine-tuned.
FILTER_DEVIATION = 0.05
_FIRST_FILTER_DEVIATION = 0.2
_STEM_PENALTY = 1e-4  # the tokenizer's fit can be nearly exact


def _cells(x: Tensor, side: int, stride: int, padding: int = 0) -> Tensor:
    """What a convolution sees of (B, H, W, C) maps, flattened as its weights are."""
    x = F.pad(x, (0, 0, padding, padding, padding, padding)) if padding else pad_to_multiple(x, stride)
    return x.unfold(1, side, stride).unfold(2, side, stride).flatten(3)


def _resized(fitted: Affine, deviation: float = FILTER_DEVIATION) -> Affine:
    gain = deviation / (fitted.weight.std() + TINY)
    return Affine(fitted.weight * gain, fitted.bias * gain)


def _put(conv: nn.Conv2d, fitted: Affine) -> None:
    assert conv.bias is not None
    conv.weight[:], conv.bias[:] = fitted.weight.view_as(conv.weight), fitted.bias


def _fit_norm(norm: nn.LayerNorm, x: Tensor, target: Tensor) -> None:
    """Sets each channel's gain and offset."""
    x, target = rows(F.layer_norm(x, x.shape[-1:], eps=norm.eps)), rows(target)
    variance, mean = torch.var_mean(x, 0)
    norm.weight[:] = ((x - mean) * target).mean(0) / (variance + TINY)
    norm.bias[:] = target.mean(0) - norm.weight * mean


def fit_tokenizer(stem: nn.Module, images: Tensor, donor_stem: nn.Module, donor_images: Tensor, target: Tensor) -> None:
    """Before its norm, a donor's tokenizer is linear in the pixels, and so is the student's."""
    with left_out(donor_stem, 'norm'):
        sizes = in_batches(donor_stem, donor_images).std(3, keepdim=True) + 1e-3
    pixels = images.permute(0, 2, 3, 1)
    if isinstance(stem, ConvTokenizer):
        _keep_the_pixels(stem.conv1, _cells(pixels, 3, 2, 1))
        last, cells = stem.conv2, _cells(stem.conv1(images).permute(0, 2, 3, 1), 3, 2, 1)
    else:
        assert isinstance(stem, PatchEmbedding)
        last, cells = stem.conv1, _cells(pixels, 4, 4)
    fitted = _resized(ridge(cells, target * sizes, scales=1 / sizes, penalty=_STEM_PENALTY))
    _put(last, fitted)
    _fit_norm(stem.norm, fitted(cells), target)


def _keep_the_pixels(conv: nn.Conv2d, cells: Tensor) -> None:
    """Spreads the patches' principal components over the filters, with the fine detail raised towards the rest."""
    variances, vectors = torch.linalg.eigh(covariance(cells))
    kept = min(conv.out_channels, len(variances))
    gains = (variances.clamp(min=0) + 1e-3 * variances.mean() + TINY) ** -0.25
    weight = torch.linalg.qr(torch.randn(conv.out_channels, kept))[0].to(cells) @ (vectors * gains).T[-kept:]
    _put(conv, _resized(Affine(weight, weight.new_zeros(len(weight))), _FIRST_FILTER_DEVIATION))


def fit_downsampler(downsampler: nn.Module, x: Tensor, target: Tensor, donor: nn.Module) -> None:
    """It sees all groups at once, and deals the next stage's directions out among them."""
    if isinstance(downsampler, PatchMerging):
        with left_out(downsampler, 'reduction'):
            fitted = ridge(downsampler(x), target, scales=1 / size_of(target))
        # The reduction has no bias. The norm's output sums to zero, so a 1 added to each channel can stand for one.
        downsampler.norm.bias.fill_(1)
        weight = fitted.weight - fitted.weight.mean(1, keepdim=True)
        downsampler.reduction.weight[:] = weight + fitted.bias[:, None] / weight.shape[1]
        return
    assert isinstance(downsampler, ConvDownsampler)
    # Swin merges cells of 2 x 2, which are the lower right of the student's 3 x 3.
    side = 2 if isinstance(donor, PatchMerging) else 3
    cells = _cells(x, side, 2, padding=side - 2)
    cells /= size_of(cells)
    fitted = _resized(ridge(cells, target, intercept=False, scales=1 / size_of(target)))
    downsampler.reduction.weight[:] = F.pad(fitted.weight.view(target.shape[3], -1, side, side), (3 - side, 0) * 2)
    _fit_norm(downsampler.norm, fitted(cells), target)
