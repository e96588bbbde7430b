"""Indexing and filtering the results that are a list of scored classes."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import numpy as np

from .base import Result

Self = TypeVar('Self', bound='RankedResult')


class RankedResult(Result):
    """Entries with a class and a score, the highest score first."""

    class_ids: np.ndarray
    scores: np.ndarray

    @property
    def names(self) -> list[str]:
        """The name of each entry's class."""
        return [self.classes[index] for index in self.class_ids]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self: Self, index: Any) -> Self:
        """Returns a result of the entries that an integer, a slice, a list of integers or a boolean array chooses."""
        if isinstance(index, (bool, np.bool_, str, tuple)) or index is None:
            raise TypeError(
                f'A result takes an integer, a slice, or an array of integers or booleans, not {index!r}. '
                "To choose by class, use result[np.isin(result.names, ['cat', 'dog'])]."
            )
        index = index.tolist() if hasattr(index, 'cpu') else index  # NumPy takes a tensor of one boolean for an integer
        chosen = copy.copy(self)
        chosen._keep(np.arange(len(self))[index].reshape(-1))
        return chosen

    def _keep(self, rows: np.ndarray) -> None:
        self.class_ids, self.scores = self.class_ids[rows], self.scores[rows]
