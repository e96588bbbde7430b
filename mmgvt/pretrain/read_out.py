"""The linear map from a student's tokens to its teacher's, and how well it does."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .regression import Affine, ridge, rows


def deviation_of(variance: Tensor) -> Tensor:
    """What a channel is divided by. The floor keeps one that seldom fires from swamping the others when it does."""
    return (variance + 1e-3 * variance.mean() + 1e-12).sqrt()


def agreement(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each image, the mean cosine between two standardised (B, H, W, C) maps' tokens."""
    return F.cosine_similarity(ours, theirs, dim=3).mean((1, 2))


class ReadOut(NamedTuple):
    """`predict` maps the student's tokens to the teacher's, each channel standardised by `mean` and `variance`."""

    predict: Affine
    mean: Tensor
    variance: Tensor

    @staticmethod
    def fit(ours: Tensor, theirs: Tensor) -> ReadOut:
        """From two (B, H, W, C) maps of the same images."""
        variance, mean = torch.var_mean(rows(theirs), 0)
        return ReadOut(ridge(ours, (theirs - mean) / deviation_of(variance)), mean, variance)

    def agreement(self, ours: Tensor, theirs: Tensor) -> Tensor:
        """For each image of two NCHW maps."""
        standardised = (theirs.permute(0, 2, 3, 1) - self.mean) / deviation_of(self.variance)
        return agreement(self.predict(ours.permute(0, 2, 3, 1)), standardised)

    def imitate(self, ours: Tensor) -> Tensor:
        """The teacher's NCHW map, as the student's predicts it."""
        return (self.predict(ours.permute(0, 2, 3, 1)) * deviation_of(self.variance) + self.mean).permute(0, 3, 1, 2)
