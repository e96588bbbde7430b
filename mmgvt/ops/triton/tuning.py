"""Tile sizes, by the width of a group. Nothing is tuned at run time.

They were chosen from the machine code, so that they spill no register and fit the shared memory of sm_80, sm_89
and sm_90. `benchmarks/gpu_compile.py` checks that.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from .launch import Resources
from .shapes import padded


class Tiling(NamedTuple):
    """How one kernel divides its work."""

    block: int  # tokens at a time
    chunk: int  # of the axis that a loop or the programs run over
    resources: Resources


class Tilings(NamedTuple):
    """The tiling of each kernel that multiplies a group's matrices. The two backward ones must share their `block`."""

    norm_qkv: Tiling
    projection_ffn: Tiling
    norm_qkv_backward: Tiling
    projection_ffn_backward: Tiling
    weight_grads: Tiling


def _tilings(*rows: tuple[int, ...]) -> Tilings:
    return Tilings._make(Tiling(block, chunk, Resources(*rest)) for block, chunk, *rest in rows)  # type: ignore[arg-type]


# Each is (block, chunk, warps, pipeline stages), and in some a limit on registers.
_BY_WIDTH = {
    32: _tilings((128, 32, 4, 1), (128, 32, 4, 2, 255), (128, 32, 4, 2), (128, 32, 4, 2), (64, 64, 4, 2)),
    64: _tilings((64, 64, 4, 2), (64, 64, 4, 2, 255), (64, 64, 4, 2), (64, 64, 4, 2), (32, 64, 8, 2)),
    96: _tilings((64, 64, 4, 2), (32, 64, 8, 2), (64, 32, 8, 2), (64, 32, 8, 2), (16, 64, 8, 2)),
    128: _tilings((64, 64, 4, 2), (32, 64, 4, 2, 255), (64, 32, 8, 2), (64, 32, 4, 2, 255), (16, 64, 8, 2)),
    256: _tilings((64, 32, 8, 2), (32, 64, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2), (16, 32, 8, 1)),
}
# Hopper's tensor cores read shared memory directly, which frees registers. Eight warps would repeat work there.
_BY_WIDTH_ON_HOPPER = {
    32: _tilings((128, 32, 4, 1), (128, 32, 4, 2), (128, 32, 4, 2), (128, 32, 4, 2), (64, 64, 4, 2)),
    64: _tilings((64, 64, 4, 2), (64, 64, 4, 2), (64, 64, 4, 2), (64, 64, 4, 2), (64, 64, 4, 2)),
    96: _tilings((64, 64, 4, 2), (32, 64, 4, 2, 255), (64, 32, 8, 2), (64, 32, 8, 2), (32, 64, 8, 2)),
    128: _tilings((64, 64, 4, 2), (32, 64, 4, 2, 255), (64, 32, 8, 2), (64, 32, 4, 2, 255), (32, 64, 4, 2)),
    256: _BY_WIDTH[256],
}
_HOPPER = (9, 0)
_ROOMY = 96  # this row serves 128 too, with registers to spare

ATTENTION = Resources(num_warps=1)
POOLING, POOLING_VALUES = Resources(num_warps=2), 1024
GATHER, GATHERED_VALUES = Resources(num_warps=4), 1024
ROWS, ROW_VALUES = Resources(num_warps=4, maxnreg=128), 2048  # for the kernels that multiply no matrices

# How many programs a sum is spread over. It changes the rounding, so the GPU's size does not decide it.
WEIGHT_GRAD_PROGRAMS = 128
ATTENTION_PROGRAMS = 1536


def tilings(width: int, extra_steps: bool, device: torch.device) -> Tilings:
    """Returns the tilings for groups of this width. `extra_steps` (layer scales or StarReLU) need more registers."""
    row = next(widest for widest in _BY_WIDTH if width <= widest)
    if extra_steps and row == padded(_ROOMY):
        row = _ROOMY
    on_hopper = device.type == 'cuda' and torch.cuda.get_device_capability(device) == _HOPPER
    return (_BY_WIDTH_ON_HOPPER if on_hopper else _BY_WIDTH)[row]


def rows_at_a_time(width: int) -> int:
    """Returns the `block` of a kernel that multiplies no matrices."""
    return max(1, ROW_VALUES // padded(width))


def gate_tiling(width: int) -> Tiling:
    """Returns the tiling of the kernels of a run's last gate."""
    return Tiling(rows_at_a_time(width), 0, ROWS)
