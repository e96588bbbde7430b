"""Fits the two sublayers of a student's block: the mixer and the FFN.

An input layer (qkv, fc1) is regressed on the donor's. An output layer (proj, fc2) is regressed on the residual between
the student's tokens and their target, so that later layers correct the errors of earlier ones.
"""

from __future__ import annotations

from typing import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...blocks import GroupedBlock
from ...layers import FFN, DepthwiseConv, GroupedLinear, split_groups
from ..regression import Affine, ridge, rows
from .attention import find_attention, inherit_heads
from .donor_layers import DonorLayer, FitTarget, subsample
from .layers import bypassed, center_norm, in_batches, set_group

_TOKENS_FOR_IMPORTANCE = 1024
_OUTPUT_SHIFT = 3  # deviations above zero, where an activation after fc2 passes nearly everything


def neutralize_extras(block: GroupedBlock) -> None:
    """Zeroes the convolutions that sit beside a shortcut, and sets the layer scales to 1."""
    for module in block.position_conv, getattr(block.local_mixer, 'conv', None), getattr(block.ffn, 'conv', None):
        if isinstance(module, DepthwiseConv) and module.bias is not None:
            module.weight.zero_()
            module.bias.zero_()
    for scale in block.gamma1, block.gamma2:
        if scale is not None:
            scale.fill_(1)


def fit_mixer(block: GroupedBlock, x: Tensor, target: FitTarget) -> Tensor:
    """Fits the mixer sublayer and returns its output. A mixer without attention has only its last layer fitted."""
    groups = block.mixer_groups
    normed, residual = center_norm(block.norm1, split_groups(x, groups)), split_groups(target.tokens - x, groups)
    bases, branches = target.basis.unflatten(0, (groups, -1)), []
    for mixer, first, last in (
        (block.local_mixer, 0, block.local_groups),
        (block.global_mixer, block.local_groups, groups),
    ):
        if mixer is None:
            continue
        tokens, attention = normed[..., first:last, :].contiguous(), find_attention(mixer)
        priors: list[Tensor | None] = [None] * (last - first)
        if attention is not None:
            priors = [
                inherit_heads(attention, group, tokens[..., group, :], target, basis)
                for group, basis in enumerate(bases[first:last])
            ]
        branches.append(_fit_projection(mixer, tokens, residual[..., first:last, :], target.scales, priors))
    return x + torch.cat(branches, 3).flatten(3)


def _fit_projection(
    mixer: nn.Module, tokens: Tensor, residual: Tensor, scales: Tensor, priors: Sequence[Tensor | None]
) -> Tensor:
    """Fits the mixer's output projection, and returns the mixer's output."""
    for path, layer in mixer.named_modules():
        if path.rpartition('.')[2] == 'proj' and isinstance(layer, GroupedLinear):
            with bypassed(mixer, path):
                mixed = in_batches(mixer, tokens)
            branch = _fit_output_layer(layer, mixed, residual, scales, priors)
            return branch if path == 'proj' else in_batches(mixer, tokens)
    return in_batches(mixer, tokens)


def _fit_output_layer(
    layer: GroupedLinear, inputs: Tensor, residual: Tensor, scales: Tensor, priors: Sequence[Tensor | None]
) -> Tensor:
    """Regresses each group of the layer on its residual, and returns the layer's output."""
    for group, prior in enumerate(priors):
        x, y = inputs[..., group, :], residual[..., group, :]
        set_group(layer, group, ridge(x, y, intercept=layer.bias is not None, scales=scales, prior=prior))
    return layer(inputs)


def fit_ffn(block: GroupedBlock, x: Tensor, target: FitTarget) -> Tensor:
    """Fits the FFN sublayer and returns its output. Each group takes the hidden units that matter most to it."""
    groups, ffn = block.ffn_groups, block.ffn
    if not isinstance(ffn, FFN):
        return block.ffn_half(x)
    normed, residual = center_norm(block.norm2, split_groups(x, groups)), split_groups(target.tokens - x, groups)
    if block.spec.grouping.ffn_output_act:  # every norm ignores an offset that all channels share
        residual = residual + _OUTPUT_SHIFT * residual.std()
    intercept, priors = ffn.fc1.bias is not None, []
    for group, basis in enumerate(target.basis.unflatten(0, (groups, -1))):
        candidates = [_candidate_units(donor, normed[..., group, :], basis, intercept) for donor in target.donor_layers]
        weight, bias, write, importance = (torch.cat(parts) for parts in zip(*candidates))
        chosen, is_new = target.selector.take(group, importance, ffn.fc1.out_features)
        set_group(ffn.fc1, group, Affine(weight[chosen], bias[chosen]))
        priors.append(write[chosen].T * is_new if isinstance(ffn.act, nn.GELU) else None)  # GELU is the donor's
    hidden = in_batches(lambda part: ffn.act(ffn.fc1(part)), normed)
    branch = _fit_output_layer(ffn.fc2, hidden, residual, target.scales, priors)
    return x + ffn.output_act(branch).flatten(3)


def _candidate_units(
    donor: DonorLayer, tokens: Tensor, basis: Tensor, intercept: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the donor's hidden units as one group would have them: weights, biases, output weights, importance."""
    fc1, write = ridge(tokens, donor.normed, intercept=intercept).then(*donor.read), (basis @ donor.write).T
    variance = F.gelu(fc1(rows(subsample(tokens, _TOKENS_FOR_IMPORTANCE)))).var(0)
    return fc1.weight, fc1.bias, write, variance * write.square().sum(1)
