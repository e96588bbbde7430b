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
    """Returns an uninitialised float32 tensor for a kernel to fill."""
    return library.current().empty(*size)


def empty_strips(extent: Extent, groups: int, channels: int) -> Tensor:
    """Returns uninitialised strips. The lanes after the last token are zero, since no kernel fills them."""
    strips = empty(groups, extent.strips, channels, STRIP_TOKENS)
    if extent.tokens % STRIP_TOKENS:
        strips[:, -1].zero_()
    return strips


class Scratch:
    """Memory that blocks use in turn. The system would have to clear fresh memory for each."""

    def __init__(self, extent: Extent) -> None:
        self._extent, self._memory = extent, empty(0)

    def strips(self, groups: int, *channels: int) -> list[Tensor]:
        """Returns a map for each number of channels. The maps overwrite those of the call before."""
        sizes = [groups * self._extent.strips * count * STRIP_TOKENS for count in channels]
        if sum(sizes) > len(self._memory):
            del self._memory
            self._memory = empty(sum(sizes))
        parts = self._memory[: sum(sizes)].split(sizes)
        return [part.view(groups, self._extent.strips, -1, STRIP_TOKENS) for part in parts]


def as_rows(x: Tensor, groups: int, channels: int) -> Tensor:
    """Returns `x` as float32 (tokens, groups, channels) rows, and copies it only if it must."""
    rows = x.reshape(-1, groups, channels)
    return (rows if rows.stride(2) == 1 else rows.contiguous()).float()


def contiguous(x: MaybeTensor) -> MaybeTensor:
    return None if x is None else x.contiguous()


def groups_of(x: Tensor) -> int:
    """Returns the number of groups of a map in either layout."""
    return x.shape[0 if x.dim() == 4 else 1]


def slice_groups(x: Any, span: slice) -> Any:
    """Selects groups from a map in either layout, or from (images, groups, channels) factors. None stays None."""
    return x if x is None else x[span] if x.dim() == 4 else x[:, span]


def from_group(parameters: Parameters, first: int, groups: int) -> Parameters:
    """Returns the parameters from group `first` on, out of `groups`. A kernel needs only where they start."""
    rest: Any = parameters
    if first and isinstance(rest, Tensor):
        rest = rest[len(rest) // groups * first :]
    elif first and isinstance(rest, tuple):
        rest = type(rest)(*(from_group(each, first, groups) for each in rest))
    return rest


def to_rows(x: Tensor, extent: Extent) -> Tensor:
    """Converts a map in either layout to rows, with torch's standard operators."""
    return x.permute(1, 3, 0, 2).flatten(0, 1)[: extent.tokens] if x.dim() == 4 else x


def rows_to_strips(rows: Tensor) -> Tensor:
    """Converts rows to strips padded with zeros, with torch's standard operators."""
    padded = F.pad(rows, (0, 0, 0, 0, 0, -len(rows) % STRIP_TOKENS))
    return padded.unflatten(0, (-1, STRIP_TOKENS)).permute(2, 0, 3, 1)
