"""Average pooling by two small matrix products, which exports with dynamic sizes and is deterministic on a GPU."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from .torch_state import PLAIN_TENSORS, is_compiling, is_recording, is_transformed


def _bins(length: int, cells: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    cell = torch.arange(cells, device=device)[:, None]
    position = torch.arange(length, device=device)
    inside = (((position + 1) * cells > cell * length) & (position * cells < (cell + 1) * length)).to(dtype)
    return inside / inside.sum(1, keepdim=True)


@lru_cache(maxsize=16)  # a step's stages and axes
def _cached_bins(length: int, cells: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or a later call could not save it for its backward pass
        return _bins(length, cells, dtype, device)


def averaging_matrix(length: int, cells: int, like: Tensor) -> Tensor:
    """Returns the (cells, length) matrix of adaptive average pooling. It may be cached, so do not write to it."""
    keep = not (is_recording() or is_transformed()) and type(like) in PLAIN_TENSORS
    return (_cached_bins if keep else _bins)(length, cells, like.dtype, like.device)


def pool_to_grid(x: Tensor, grid: int | None) -> Tensor:
    """Averages (B, H, W, groups, c) down to at most `grid` x `grid` cells."""
    batch, height, width, groups, channels = x.shape
    if grid is None:
        return x
    if isinstance(height, Tensor):  # sizes are tensors while tracing
        rows, columns = height.clamp(max=grid), width.clamp(max=grid)
    elif not is_compiling() and height <= grid and width <= grid:  # each outcome would be compiled apart
        return x
    else:
        rows, columns = min(height, grid), min(width, grid)
    x = (averaging_matrix(height, rows, x) @ x.flatten(2)).reshape(batch, rows, width, groups * channels)
    return (averaging_matrix(width, columns, x) @ x).reshape(batch, rows, columns, groups, channels)


def spread_from_grid(cells: Tensor, height: int, width: int) -> Tensor:
    """Takes a gradient on the grid back to a map of this size. This is the transpose of `pool_to_grid`."""
    batch, rows, columns, groups, channels = cells.shape
    if (rows, columns) == (height, width):
        return cells
    x = (averaging_matrix(width, columns, cells).t() @ cells.flatten(3)).flatten(2)
    return (averaging_matrix(height, rows, cells).t() @ x).reshape(batch, height, width, groups, channels)
