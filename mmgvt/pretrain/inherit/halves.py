"""Fits the two halves of a student's block.

A layer that reads (qkv, fc1) is regressed on the donor's own. A layer that writes (proj, fc2) is regressed on what the
student still lacks of its target, so that later layers mend the errors of earlier ones.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...blocks import GroupedBlock
from ...layers import FFN, DepthwiseConv, GroupedLinear, split_groups
from ..regression import Affine, ridge, rows
from .attention import find_attention, inherit_heads
from .layers import in_batches, left_out, normalised, put
from .sources import Choices, Source, sample_of

_TOKENS_FOR_WORTH = 1024
_LIFT = 3  # deviations above zero, where an activation after fc2 passes nearly everything


class Goal(NamedTuple):
    """What one half of a block works from, and towards."""

    sources: Sequence[Source]
    choices: Choices
    basis: Tensor  # from the donor's channels to the student's
    target: Tensor  # the student's tokens, as they should be after the half
    scales: Tensor  # for each token's error: the next norm will divide by the token's size


def make_plain(block: GroupedBlock) -> None:
    """Silences the convolutions that sit beside a shortcut, and sets the layer scales to 1."""
    for module in block.position_conv, getattr(block.local_mixer, 'conv', None), getattr(block.ffn, 'conv', None):
        if isinstance(module, DepthwiseConv) and module.bias is not None:
            module.weight.zero_()
            module.bias.zero_()
    for scale in block.gamma1, block.gamma2:
        if scale is not None:
            scale.fill_(1)


def fit_mixer_half(block: GroupedBlock, x: Tensor, goal: Goal) -> Tensor:
    """Returns the half's output. A mixer without attention keeps its random weights, but for its last layer."""
    groups = block.mixer_groups
    normed, lack = normalised(block.norm1, split_groups(x, groups)), split_groups(goal.target - x, groups)
    bases, branches = goal.basis.unflatten(0, (groups, -1)), []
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
                inherit_heads(attention, group, tokens[..., group, :], goal.sources, basis, goal.choices)
                for group, basis in enumerate(bases[first:last])
            ]
        branches.append(_fit_projection(mixer, tokens, lack[..., first:last, :], goal.scales, priors))
    return x + torch.cat(branches, 3).flatten(3)


def _fit_projection(
    mixer: nn.Module, tokens: Tensor, lack: Tensor, scales: Tensor, priors: Sequence[Tensor | None]
) -> Tensor:
    """Returns the mixer's output."""
    for path, layer in mixer.named_modules():
        if path.rpartition('.')[2] == 'proj' and isinstance(layer, GroupedLinear):
            with left_out(mixer, path):
                mixed = in_batches(mixer, tokens)
            branch = _fit_writer(layer, mixed, lack, scales, priors)
            return branch if path == 'proj' else in_batches(mixer, tokens)
    return in_batches(mixer, tokens)


def _fit_writer(
    layer: GroupedLinear, inputs: Tensor, lack: Tensor, scales: Tensor, priors: Sequence[Tensor | None]
) -> Tensor:
    """Returns the layer's output."""
    for group, prior in enumerate(priors):
        x, y = inputs[..., group, :], lack[..., group, :]
        put(layer, group, ridge(x, y, intercept=layer.bias is not None, scales=scales, prior=prior))
    return layer(inputs)


def fit_ffn_half(block: GroupedBlock, x: Tensor, goal: Goal) -> Tensor:
    """Returns the half's output. Each group takes the hidden units that add most to the directions that it follows."""
    groups, ffn = block.ffn_groups, block.ffn
    if not isinstance(ffn, FFN):
        return block.ffn_half(x)
    normed, lack = normalised(block.norm2, split_groups(x, groups)), split_groups(goal.target - x, groups)
    if block.spec.grouping.ffn_output_act:  # every norm ignores an offset that all channels share
        lack = lack + _LIFT * lack.std()
    intercept, priors = ffn.fc1.bias is not None, []
    for group, basis in enumerate(goal.basis.unflatten(0, (groups, -1))):
        offered = [_units(source, normed[..., group, :], basis, intercept) for source in goal.sources]
        weight, bias, write, worth = (torch.cat(parts) for parts in zip(*offered))
        chosen, new = goal.choices.take(group, worth, ffn.fc1.out_features)
        put(ffn.fc1, group, Affine(weight[chosen], bias[chosen]))
        priors.append(write[chosen].T * new if isinstance(ffn.act, nn.GELU) else None)  # GELU is the donor's
    hidden = in_batches(lambda part: ffn.act(ffn.fc1(part)), normed)
    branch = _fit_writer(ffn.fc2, hidden, lack, goal.scales, priors)
    return x + ffn.output_act(branch).flatten(3)


def _units(source: Source, tokens: Tensor, basis: Tensor, intercept: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each of the donor's hidden units: its weights and bias on the group's tokens, what it writes, its worth."""
    fc1, write = ridge(tokens, source.normed, intercept=intercept).then(*source.read), (basis @ source.write).T
    spread = F.gelu(fc1(rows(sample_of(tokens, _TOKENS_FOR_WORTH)))).var(0)
    return fc1.weight, fc1.bias, write, spread * write.square().sum(1)
