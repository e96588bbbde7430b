"""Maps in the kernels' two layouts: rows are (tokens, groups, channels), and strips (groups, strips, channels, 64)."""

from __future__ import annotations

from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor

from ..parameters import MaybeTensor
from . import library
from .interface import STRIP_TOKENS, Extent

Parameters = TypeVar('Parameters')  # a tensor that stacks its groups, None, or one of the interface's tuples of those


def empty(*size: int) -> Tensor:
    """An uninitialised float32 tensor for a kernel to fill."""
    return library.current().empty(*size)


def empty_strips(extent: Extent, groups: int, channels: int) -> Tensor:
    """Only the places after the last token are set, to zero, since no kernel fills them."""
    strips = empty(groups, extent.strips, channels, STRIP_TOKENS)
    if extent.tokens % STRIP_TOKENS:
        strips[:, -1].zero_()
    return strips


class Scratch:
    """Memory that blocks use in turn. The system would have to clear fresh memory for each."""

    def __init__(self, extent: Extent) -> None:
        self._extent, self._memory = extent, empty(0)

    def strips(self, groups: int, *channels: int) -> list[Tensor]:
        """A map for each number of channels. They overwrite those of the call before."""
        sizes = [groups * self._extent.strips * count * STRIP_TOKENS for count in channels]
        if sum(sizes) > len(self._memory):
            del self._memory
            self._memory = empty(sum(sizes))
        parts = self._memory[: sum(sizes)].split(sizes)
        return [part.view(groups, self._extent.strips, -1, STRIP_TOKENS) for part in parts]


def as_rows(x: Tensor, groups: int, channels: int) -> Tensor:
    """`x` in float32, whose last axes hold `groups` times `channels` values. It is copied only if it must be."""
    rows = x.reshape(-1, groups, channels)
    return (rows if rows.stride(2) == 1 else rows.contiguous()).float()


def contiguous(x: MaybeTensor) -> MaybeTensor:
    """`x.contiguous()`, for a parameter that may be absent."""
    return None if x is None else x.contiguous()


def groups_of(x: Tensor) -> int:
    """In either layout."""
    return x.shape[0 if x.dim() == 4 else 1]


def some_groups(x: Any, own: slice) -> Any:
    """Of a map in either layout, or of an (images, groups, channels) factor. None stays None."""
    return x if x is None else x[own] if x.dim() == 4 else x[:, own]


def from_group(parameters: Parameters, first: int, groups: int) -> Parameters:
    """The parameters from group `first` on, out of `groups`. A kernel needs only where they start."""
    own: Any = parameters
    if first and isinstance(own, Tensor):
        own = own[len(own) // groups * first :]
    elif first and isinstance(own, tuple):
        own = type(own)(*(from_group(each, first, groups) for each in own))
    return own


def rows_by_formula(x: Tensor, extent: Extent) -> Tensor:
    """From either layout, in torch's standard operators."""
    return x.permute(1, 3, 0, 2).flatten(0, 1)[: extent.tokens] if x.dim() == 4 else x


def strips_by_formula(rows: Tensor) -> Tensor:
    """Its inverse."""
    padded = F.pad(rows, (0, 0, 0, 0, 0, -len(rows) % STRIP_TOKENS))
    return padded.unflatten(0, (-1, STRIP_TOKENS)).permute(2, 0, 3, 1)
