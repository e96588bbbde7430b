"""Which directions of the donor's stream each group follows through a stage."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ..regression import covariance, matrix_power, rows, size_of

SHARED = 0.5  # of a group's directions are the most important ones, which every group follows
WHITENING = 0.6  # 0 keeps the directions' variances, and 1 makes them equal
STREAM_SIZE = 0.7  # the root mean square at the stage's start, about a donor's
ANCHOR = 1.3  # at 1, the anchor has the share of the student's tokens that the mean has of the donor's
_RESERVED = 2
NARROWEST_GROUP = _RESERVED + 1
_MOST_CONSTANT = 0.7  # that share's limit


class Basis:
    """Maps the donor's tokens to the student's that should stand for them.

    Args:
        states: The donor's stream on a sample of tokens, from the stage's start to its end.
        readers: For each state, the weights of the layer that reads it, after its norm.
        groups: The student's groups.
        width: The channels of each.
    """

    def __init__(self, states: Sequence[Tensor], readers: Sequence[Tensor], groups: int, width: int) -> None:
        directions = _by_importance(states, readers)
        # A group's norm ignores its mean, so that direction stays empty. One more holds a constant, the anchor.
        followed = width - _RESERVED
        shared, rank = int(SHARED * followed), torch.arange(len(directions))
        weights, anchors = [], []
        for group in range(groups):
            # The rest are dealt out in turn. If they run out, a group follows the best of the others' too.
            is_own = (rank < shared) | ((rank - shared) % groups == group)
            own = directions[torch.cat([rank[is_own], rank[~is_own]])[:followed]]
            axes = _random_axes(width).to(directions)
            weights.append(axes[:, : len(own)] @ own)
            anchors.append(axes[:, -1] * width**0.5)
        self.weight, self.anchor = torch.cat(weights), torch.cat(anchors)
        first = rows(states[0])
        self.weight *= STREAM_SIZE / size_of((first - first.mean(0)) @ self.weight.T).median()

    def target(self, state: Tensor) -> Tensor:
        """The student's tokens. The anchor stands for the donor's mean, so that both norms divide by about the same."""
        tokens = rows(state)
        scales = 1 / size_of(tokens)
        mean = (scales[:, 0].square() @ tokens) / scales.square().sum()
        constant = (mean.square().mean() * scales.square().mean()).clamp(max=_MOST_CONSTANT)
        target = torch.nn.functional.linear(state, self.weight, -self.weight @ mean)
        return target.add_(self.anchor * ANCHOR * size_of(target).median() * (constant / (1 - constant)).sqrt())


def _by_importance(states: Sequence[Tensor], readers: Sequence[Tensor]) -> Tensor:
    """Rows that each measure one direction. The first carries most of the variance that the readers see."""
    spreads = [covariance(state / size_of(state)) for state in states]
    metrics = [reader.T @ reader for reader in readers]
    metric = torch.stack([each / (each * spread).sum() for each, spread in zip(metrics, spreads)]).sum(0)
    root = matrix_power(metric, 0.5, floor=0.05)
    spread = sum(each / each.trace() for each in spreads)
    variances, vectors = torch.linalg.eigh((root @ spread @ root).double())
    variances = variances.clamp(min=0) + 1e-3 * variances.mean()
    return ((vectors * variances ** (-WHITENING / 2)).T.to(root.dtype) @ root).flip(0)


def _random_axes(width: int) -> Tensor:
    """`width` - 1 orthonormal columns that each sum to zero. They spread every direction over all channels."""
    return torch.linalg.qr(torch.cat([torch.ones(width, 1), torch.randn(width, width - 1)], 1))[0][:, 1:]
