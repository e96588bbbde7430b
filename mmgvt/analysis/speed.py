"""Timing and memory measurement."""

from __future__ import annotations

import ctypes
import platform
import re
import statistics
import time
from pathlib import Path
from typing import Callable, Mapping, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Step = Callable[[], object]
_WARM_UP_ROUNDS = 2


class Timing(NamedTuple):
    """One model's result in one case."""

    case: str
    model: str
    ms: float
    macs: int
    mb: int | None


def hardware(device: torch.device) -> str:
    """The GPU's name, or the processor's with the number of threads."""
    if device.type == 'cuda':
        return torch.cuda.get_device_name(device)
    info = Path('/proc/cpuinfo')
    name = re.search(r'model name\s*: (.*)', info.read_text()) if info.exists() else None
    return f'{name[1] if name else platform.processor()}, {torch.get_num_threads()} threads'


def make_step(model: nn.Module, images: Tensor, train: bool, dtype: torch.dtype) -> Step:
    """Inference, or a forward and a backward pass. Reduced precision means autocast."""
    model.train(train)

    def step() -> None:
        with torch.set_grad_enabled(train), torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
            maps = model(images)
        if train:
            torch.stack([feature.float().square().mean() for feature in maps]).sum().backward()
            model.zero_grad()

    return step


def _seconds(step: Step, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == 'cuda' else lambda: None
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def median_seconds(steps: Mapping[str, Step], device: torch.device, rounds: int) -> dict[str, float]:
    """The steps take turns, so that a slow spell of the machine falls on all of them."""
    times = [[_seconds(step, device) for step in steps.values()] for _ in range(_WARM_UP_ROUNDS + rounds)]
    return dict(zip(steps, map(statistics.median, zip(*times[_WARM_UP_ROUNDS:]))))


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf'{field}:\s*(\d+)', Path('/proc/self/status').read_text())[0])


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """What a step needs beyond the weights and the input: allocated memory on a GPU, resident memory on Linux."""
    if device.type == 'cuda':
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if platform.libc_ver()[0] != 'glibc':
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path('/proc/self/clear_refs').write_text('5')  # resets the high-water mark
    before = _status('VmRSS')
    step()
    return _status('VmHWM') - before


def peak_macs_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of a large matrix product, by whichever of torch's two routes is faster."""
    side = 8192 if device.type == 'cuda' else 1024
    a, b = torch.randn(4 * side, side, device=device, dtype=dtype), torch.randn(side, side, device=device, dtype=dtype)
    planes = a.view(1, -1, 64, side).permute(0, 3, 1, 2)
    routes = (lambda: a @ b, lambda: F.conv2d(planes, b[..., None, None]))
    return 4 * side**3 / min(_seconds(route, device) for route in routes for _ in range(10))
