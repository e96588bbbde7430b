"""Ridge regression, and the linear algebra around it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

# The penalty, as a share of the inputs' mean variance. It grows with the unknowns that each token has to settle.
PENALTY_FLOOR = 3e-3
PENALTY_PER_UNKNOWN = 3.0
TINY = 1e-12


class Affine(NamedTuple):
    """The map x -> weight @ x + bias. Leading axes, such as one of heads, are kept."""

    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """(..., inputs) to (..., outputs)."""
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def then(self, weight: Tensor, bias: Tensor | float = 0.0) -> Affine:
        """This map, followed by another."""
        return Affine(weight @ self.weight, (weight @ self.bias[..., None])[..., 0] + bias)


def rows(x: Tensor) -> Tensor:
    """One row for each token."""
    return x.reshape(-1, x.shape[-1])


def size_of(x: Tensor) -> Tensor:
    """Each token's root mean square, with its axis kept."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True) * x.shape[-1] ** -0.5 + TINY


def covariance(x: Tensor) -> Tensor:
    """Of the channels, over all tokens."""
    centred = rows(x) - rows(x).mean(0)
    return centred.T @ centred / len(centred)


def matrix_power(matrix: Tensor, power: float, floor: float = 1e-4) -> Tensor:
    """Of covariances. Directions with less than `floor` of the mean variance count as having that much."""
    values, vectors = torch.linalg.eigh(matrix.double())
    values = values.clamp(min=0) + floor * values.mean(-1, keepdim=True).clamp(min=0) + TINY
    return ((vectors * values[..., None, :] ** power) @ vectors.mT).to(matrix.dtype)


def ridge(
    x: Tensor,
    y: Tensor,
    *,
    intercept: bool = True,
    scales: Tensor | None = None,
    prior: Tensor | None = None,
    penalty: float | None = None,
) -> Affine:
    """The map from the tokens `x` that comes nearest to the tokens `y`.

    Each token's error is multiplied by its entry of `scales`. The weights are drawn towards `prior`, or zero, by a
    `penalty` that is a share of the inputs' mean variance.
    """
    x, y = rows(x), rows(y)
    scales = x.new_ones(len(x), 1) if scales is None else rows(scales)
    shares = scales[:, 0].square() / scales.square().sum() * intercept
    x_mean, y_mean = shares @ x, shares @ y
    x = (x - x_mean).mul_(scales)
    gram, cross = (x.T @ x).double(), (x.T @ (y - y_mean).mul_(scales)).double()
    weight_cost = (penalty or PENALTY_FLOOR + PENALTY_PER_UNKNOWN * x.shape[1] / len(x)) * gram.diagonal().mean() + TINY
    gram.diagonal().add_(weight_cost)
    if prior is not None:
        cross += weight_cost * prior.T
    weight = torch.cholesky_solve(cross, torch.linalg.cholesky(gram)).T.to(x.dtype)
    return Affine(weight, y_mean - weight @ x_mean)
