"""Indices into a flattened map or table."""

from __future__ import annotations

from torch import Tensor


def flat_indices(rows: Tensor, columns: Tensor, width: int) -> Tensor:
    """Returns the (R * C, r * c) indices into a flattened map of each pair of (R, r) rows and (C, c) columns."""
    return (rows[:, None, :, None] * width + columns[None, :, None, :]).flatten(2).flatten(0, 1)
