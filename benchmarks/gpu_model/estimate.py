"""ESTIMATES a step's time on an H100 from its counts, and from the host's time as gpu_host_time.py measures it.

A kernel takes the longest of its memory traffic, its arithmetic and, for our Triton kernels, its instructions. The host
launches one kernel after another, and the GPU runs each as soon as it has been launched and the last has ended.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from . import machine_code
from .counting import Call
from .triton_costs import Launch, flops, roles

# The GPU's published peaks, and the share of each that a kernel is assumed to reach.
BYTES_PER_SECOND = 0.8 * 3.35e12
FLOPS = dict(half=0.6 * 989e12, attention=0.3 * 989e12, float32=0.4 * 67e12)
MULTIPROCESSORS = 132
WARP_INSTRUCTIONS_PER_SECOND = 0.5 * 4 * MULTIPROCESSORS * 1.75e9
NORM_ROW_SECONDS = 1.5e-6 / (16 * MULTIPROCESSORS)  # torch's LayerNorm gives each row a thread block, however short
GAP_SECONDS = 2e-6  # between kernels
LAUNCH_SECONDS = 4e-6  # assumed for the CUDA driver, which the measured host time leaves out

_code: dict[str, machine_code.MachineCode] = {}


class Estimate(NamedTuple):
    """A step's estimated times, in milliseconds."""

    total: float
    gpu_busy: float
    host_busy: float


def _instructions(launch: Launch) -> float:
    """Counts the instructions of all warps. Every branch counts as taken, and all loops at the slowest loop's rate.

    Code between an outer and an inner loop counts once, which flatters neighbourhoods with heads wider than 16.
    """
    key = machine_code.variant(launch)
    if key not in _code:
        _code[key] = machine_code.compiled(launch, 90)
    code, given, warps = _code[key], launch.arguments, launch.programs * launch.resources.num_warps
    if launch.kernel.__name__ == 'pool_forward':
        area = math.prod(
            math.ceil(given[a] / given[b]) + 1 for a, b in (('height', 'grid_rows'), ('width', 'grid_columns'))
        )
        repeats = area // given['BLOCK'] * sum(loop.instructions for loop in code.loops)
        return warps * (code.whole.instructions + repeats)
    loops = [loop for loop in code.loops if loop.flops]
    once = code.whole.instructions - sum(loop.instructions for loop in loops)
    looped_flops = max(0, flops(launch) - warps * (code.whole.flops - sum(loop.flops for loop in loops)))
    return warps * once + looped_flops * max((loop.instructions / loop.flops for loop in loops), default=0)


def gpu_seconds(call: Call, overlap: bool = True) -> float:
    """Estimates a call's time: the longest of memory, arithmetic and instructions, or without `overlap` their sum."""
    instructions = sum(map(_instructions, roles(call.triton))) if call.triton else 0
    issue = instructions / WARP_INSTRUCTIONS_PER_SECOND + call.norm_rows * NORM_ROW_SECONDS
    times = call.bytes_moved / BYTES_PER_SECOND, call.flops / FLOPS[call.kind], issue
    return (max(times) if overlap else sum(times)) + GAP_SECONDS * call.launches


def estimate(calls: Sequence[Call], host_ms: float, overlap: bool = True) -> Estimate:
    """Estimates the time of one step, whose measured `host_ms` are spread evenly over its launches."""
    host = gpu = busy = 0.0
    seconds_per_launch = host_ms / 1e3 / sum(call.launches for call in calls) + LAUNCH_SECONDS
    for call in calls:
        host += call.launches * seconds_per_launch
        if call.launches:
            seconds = gpu_seconds(call, overlap)
            gpu, busy = max(gpu, host) + seconds, busy + seconds
    return Estimate(1e3 * max(gpu, host), 1e3 * busy, 1e3 * host)
