"""Indices into a flattened map or table."""

from __future__ import annotations

from torch import Tensor


def flat_indices(rows: Tensor, columns: Tensor, width: int) -> Tensor:
    """For each pair of a row of `rows` and a row of `columns`."""
    return (rows[:, None, :, None] * width + columns[None, :, None, :]).flatten(2).flatten(0, 1)
