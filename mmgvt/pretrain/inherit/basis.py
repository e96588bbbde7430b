"""Chooses the directions of the donor's residual stream that each group follows through a stage."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ..regression import EPS, covariance, matrix_power, rows, token_rms

SHARED = 0.5  # this share of a group's directions are the most important ones, which every group follows
WHITENING = 0.6  # 0 keeps the directions' variances, and 1 makes them equal
STREAM_RMS = 0.7  # the root mean square at the stage's start, about a donor's
ANCHOR = 1.3  # at 1, the anchor has the share of the student's tokens that the mean has of the donor's
SENSITIVITY_SHARE = 0.8  # of a direction's importance, if the task is known
_RESERVED = 2
MIN_GROUP_WIDTH = _RESERVED + 1
_MAX_ANCHOR_SHARE = 0.7


class Basis:
    """Maps the donor's tokens to the tokens that the student should have.

    Args:
        states: The donor's stream on a sample of tokens, from the stage's start to its end.
        readers: For each state, the weights of the layer that reads it, after its norm.
        groups: The number of the student's groups.
        width: The channels of each group.
        sensitivity: How much a task's outputs depend on each direction of the stream, as a (channels, channels) matrix.
    """

    def __init__(
        self,
        states: Sequence[Tensor],
        readers: Sequence[Tensor],
        groups: int,
        width: int,
        sensitivity: Tensor | None = None,
    ) -> None:
        directions = _directions_by_importance(states, readers, sensitivity)
        # A group's norm ignores its mean, so that direction stays empty. One more holds a constant, the anchor.
        followed = width - _RESERVED
        shared, rank = int(SHARED * followed), torch.arange(len(directions))
        weights, anchors = [], []
        for group in range(groups):
            # The rest are dealt out in turn. If they run out, a group follows the best of the others' too.
            is_assigned = (rank < shared) | ((rank - shared) % groups == group)
            chosen = directions[torch.cat([rank[is_assigned], rank[~is_assigned]])[:followed]]
            axes = _random_axes(width).to(directions)
            weights.append(axes[:, : len(chosen)] @ chosen)
            anchors.append(axes[:, -1] * width**0.5)
        self.weight, self.anchor = torch.cat(weights), torch.cat(anchors)
        first = rows(states[0])
        self.weight *= STREAM_RMS / token_rms((first - first.mean(0)) @ self.weight.T).median()

    def target(self, state: Tensor) -> Tensor:
        """Returns the student's target tokens. The anchor stands for the donor's mean, so both norms divide alike."""
        tokens = rows(state)
        scales = 1 / token_rms(tokens)
        mean = (scales[:, 0].square() @ tokens) / scales.square().sum()
        constant = (mean.square().mean() * scales.square().mean()).clamp(max=_MAX_ANCHOR_SHARE)
        target = torch.nn.functional.linear(state, self.weight, -self.weight @ mean)
        return target.add_(self.anchor * ANCHOR * token_rms(target).median() * (constant / (1 - constant)).sqrt())


def _directions_by_importance(
    states: Sequence[Tensor], readers: Sequence[Tensor], sensitivity: Tensor | None
) -> Tensor:
    """Returns one row for each direction, ordered by how much of its variance the donor's layers read."""
    covs = [covariance(state / token_rms(state)) for state in states]
    metrics = [reader.T @ reader for reader in readers]
    metric = torch.stack([each / (each * cov).sum() for each, cov in zip(metrics, covs)]).sum(0)
    cov = sum(each / each.trace() for each in covs)
    if sensitivity is not None:
        metric = metric.lerp(sensitivity * (metric * cov).sum() / ((sensitivity * cov).sum() + EPS), SENSITIVITY_SHARE)
    root = matrix_power(metric, 0.5, floor=0.05)
    variances, vectors = torch.linalg.eigh((root @ cov @ root).double())
    variances = variances.clamp(min=0) + 1e-3 * variances.mean()
    return ((vectors * variances ** (-WHITENING / 2)).T.to(root.dtype) @ root).flip(0)


def _random_axes(width: int) -> Tensor:
    """Returns `width` - 1 orthonormal columns that each sum to zero. They spread every direction over all channels."""
    return torch.linalg.qr(torch.cat([torch.ones(width, 1), torch.randn(width, width - 1)], 1))[0][:, 1:]
