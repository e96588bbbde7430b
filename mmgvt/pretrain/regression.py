"""Ridge regression, and the readout that it fits from a student's tokens to its teacher's."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The penalty, as a share of the inputs' mean variance. It grows with the unknowns per token.
PENALTY_FLOOR = 3e-3
PENALTY_PER_UNKNOWN = 3.0
EPS = 1e-12


class Affine(NamedTuple):
    """The map x -> weight @ x + bias. Leading axes, such as one of heads, are kept."""

    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def then(self, weight: Tensor, bias: Tensor | float = 0.0) -> Affine:
        """Returns the map that applies this one, and then `weight` and `bias`."""
        return Affine(weight @ self.weight, (weight @ self.bias[..., None])[..., 0] + bias)


def rows(x: Tensor) -> Tensor:
    """Flattens (..., channels) to one row for each token."""
    return x.reshape(-1, x.shape[-1])


def token_rms(x: Tensor) -> Tensor:
    """Returns each token's root mean square, as (..., 1)."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True) * x.shape[-1] ** -0.5 + EPS


def covariance(x: Tensor) -> Tensor:
    """Returns the covariance of the channels, over all tokens."""
    centered = rows(x) - rows(x).mean(0)
    return centered.T @ centered / len(centered)


def matrix_power(matrix: Tensor, power: float, floor: float = 1e-4) -> Tensor:
    """Raises covariance matrices to a power, after adding `floor` times their mean variance to each eigenvalue."""
    values, vectors = torch.linalg.eigh(matrix.double())
    values = values.clamp(min=0) + floor * values.mean(-1, keepdim=True).clamp(min=0) + EPS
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
    """Returns the affine map that best predicts the tokens `y` from the tokens `x`.

    Each token's error is multiplied by its entry of `scales`. The weights are drawn towards `prior`, or zero, by a
    `penalty` that is a share of the inputs' mean variance.
    """
    x, y = rows(x), rows(y)
    scales = x.new_ones(len(x), 1) if scales is None else rows(scales)
    shares = scales[:, 0].square() / scales.square().sum() * intercept
    x_mean, y_mean = shares @ x, shares @ y
    x = (x - x_mean).mul_(scales)
    gram, cross = (x.T @ x).double(), (x.T @ (y - y_mean).mul_(scales)).double()
    weight_cost = (penalty or PENALTY_FLOOR + PENALTY_PER_UNKNOWN * x.shape[1] / len(x)) * gram.diagonal().mean() + EPS
    gram.diagonal().add_(weight_cost)
    if prior is not None:
        cross += weight_cost * prior.T
    weight = torch.cholesky_solve(cross, torch.linalg.cholesky(gram)).T.to(x.dtype)
    return Affine(weight, y_mean - weight @ x_mean)


def floored_std(variance: Tensor) -> Tensor:
    """Returns each channel's standard deviation, with a floor so that one which seldom fires cannot swamp the rest."""
    return (variance + 1e-3 * variance.mean() + 1e-12).sqrt()


def agreement(student_map: Tensor, teacher_map: Tensor) -> Tensor:
    """Returns each image's mean cosine between the tokens of two standardised (B, H, W, C) maps."""
    return F.cosine_similarity(student_map, teacher_map, dim=3).mean((1, 2))


class Readout(NamedTuple):
    """`predict` maps the student's tokens to the teacher's, each channel standardised by `mean` and `variance`."""

    predict: Affine
    mean: Tensor
    variance: Tensor

    @staticmethod
    def fit(student_map: Tensor, teacher_map: Tensor) -> Readout:
        """Fits a readout to two (B, H, W, C) maps of the same images."""
        variance, mean = torch.var_mean(rows(teacher_map), 0)
        return Readout(ridge(student_map, (teacher_map - mean) / floored_std(variance)), mean, variance)

    def agreement(self, student_map: Tensor, teacher_map: Tensor) -> Tensor:
        """Returns each image's mean cosine between the predicted tokens and the teacher's. Both maps are NCHW."""
        standardized = (teacher_map.permute(0, 2, 3, 1) - self.mean) / floored_std(self.variance)
        return agreement(self.predict(student_map.permute(0, 2, 3, 1)), standardized)

    def predict_teacher_map(self, student_map: Tensor) -> Tensor:
        """Predicts the teacher's NCHW map from the student's."""
        standardized = self.predict(student_map.permute(0, 2, 3, 1))
        return (standardized * floored_std(self.variance) + self.mean).permute(0, 3, 1, 2)
