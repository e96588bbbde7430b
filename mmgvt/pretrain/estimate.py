"""Rough times of inheriting, distilling and converting, from their arithmetic and the speed of the device."""

from __future__ import annotations

import time

import torch

from ..analysis.cost import count
from .student import Student
from .warm_start import BATCH_SIZE

_FIT_FLOP, _AT_WIDTH = 1.8e13, 128  # what a core multiplies in the time that it takes to fit GVT-Tiny
_DONOR_MACS_PER_PIXEL = 4.5e9 / 224**2  # Swin-T's
_PASSES = 3  # a training step costs as much as this many forward passes
_CPU_EFFICIENCY = 0.6  # of a step, against a large matrix product
_GPU_FIT_RATE, _GPU_STEP_RATE = 3e11, 4e12  # FLOP/s. Both are assumed: small batches leave a GPU mostly idle.
_MATRIX_SIDE = 512


def _cpu_rate() -> float:
    """Returns the FLOP/s of a matrix product on torch's threads."""
    matrix, repeats = torch.ones(_MATRIX_SIDE, _MATRIX_SIDE), 16
    matrix @ matrix
    start = time.perf_counter()
    for _ in range(repeats):
        matrix @ matrix
    return 2 * repeats * _MATRIX_SIDE**3 / (time.perf_counter() - start)


def _step_rate(device: torch.device) -> float:
    return _CPU_EFFICIENCY * _cpu_rate() if device.type == 'cpu' else _GPU_STEP_RATE


def fit_seconds(width: int, device: torch.device) -> float:
    """Estimates the time of the least-squares fit of a student whose first stage has `width` channels."""
    return _FIT_FLOP * width / _AT_WIDTH / (_cpu_rate() if device.type == 'cpu' else _GPU_FIT_RATE)


def distilling_seconds(student: Student, size: int, steps: int, device: torch.device) -> float:
    """Estimates the time of a warm start's `steps` on crops of `size` pixels."""
    with torch.device('meta'):
        network = student.build().eval()
        crop = torch.empty(1, network.in_channels, size, size)
    macs = _PASSES * count(network, lambda: network(crop)).macs + _DONOR_MACS_PER_PIXEL * size**2
    return 2 * macs * BATCH_SIZE * steps / _step_rate(device)


def teacher_seconds(pixels: float, device: torch.device) -> float:
    """Estimates the time in which a teacher reads that many pixels."""
    return 2 * _DONOR_MACS_PER_PIXEL * pixels / _step_rate(device)
