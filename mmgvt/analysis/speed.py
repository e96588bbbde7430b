"""Measures and plots the time and the memory of a step."""

from __future__ import annotations

import ctypes
import platform
import re
import statistics
import time
from pathlib import Path
from typing import Callable, Mapping, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..utils.files import output

Step = Callable[[], object]
_WARM_UP_ROUNDS = 2


class Timing(NamedTuple):
    """Holds one model's result in one case."""

    case: str
    model: str
    ms: float
    macs: int
    mb: int | None


def hardware(device: torch.device) -> str:
    """Returns the GPU's name, or the processor's with the number of threads."""
    if device.type == 'cuda':
        return torch.cuda.get_device_name(device)
    info = Path('/proc/cpuinfo')
    name = re.search(r'model name\s*: (.*)', info.read_text()) if info.exists() else None
    return f'{name[1] if name else platform.processor()}, {torch.get_num_threads()} threads'


def make_step(model: nn.Module, images: Tensor, train: bool, dtype: torch.dtype) -> Step:
    """Returns a function that runs inference, or a forward and a backward pass, under autocast unless in float32."""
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
    """Returns each step's median time. The steps take turns, so that a slow spell of the machine falls on all."""
    times = [[_seconds(step, device) for step in steps.values()] for _ in range(_WARM_UP_ROUNDS + rounds)]
    return dict(zip(steps, map(statistics.median, zip(*times[_WARM_UP_ROUNDS:]))))


def _process_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf'{field}:\s*(\d+)', Path('/proc/self/status').read_text())[0])


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """Returns what a step needs beyond the weights and the input: allocated memory on a GPU, or resident on Linux."""
    if device.type == 'cuda':
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if platform.libc_ver()[0] != 'glibc':
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path('/proc/self/clear_refs').write_text('5')  # resets the high-water mark
    before = _process_bytes('VmRSS')
    step()
    return _process_bytes('VmHWM') - before


def peak_macs_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the best rate of a large matrix product, by whichever of torch's two routes is faster."""
    side = 8192 if device.type == 'cuda' else 1024
    a, b = torch.randn(4 * side, side, device=device, dtype=dtype), torch.randn(side, side, device=device, dtype=dtype)
    planes = a.view(1, -1, 64, side).permute(0, 3, 1, 2)
    routes = (lambda: a @ b, lambda: F.conv2d(planes, b[..., None, None]))
    return 4 * side**3 / min(_seconds(route, device) for route in routes for _ in range(10))


def plot_timings(rows: Sequence[Timing], title: str, path: Path) -> None:
    """Draws a bar chart for each case, with GVT's bars in colour."""
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(row.case for row in rows))
    models = list(dict.fromkeys(row.model for row in rows))
    figure = Figure((1.8 + 3.2 * len(cases), 1.2 + 0.3 * len(models)), layout='constrained')
    for axes, case in zip(figure.subplots(1, len(cases), sharey=True, squeeze=False)[0], cases):
        timings = [row for row in rows if row.case == case]
        colours = ['#d1495b' if 'gvt' in row.model else '#8d99ae' for row in timings]
        bars = axes.barh([row.model for row in timings], [row.ms for row in timings], color=colours)
        axes.bar_label(bars, fmt='%.0f', padding=2, fontsize=8)
        axes.set(title=case, xlabel='ms (shorter is faster)', ylim=(len(models) - 0.4, -0.6))
        axes.margins(x=0.15)
        axes.spines[['top', 'right']].set_visible(False)
    figure.suptitle(title, fontsize=9)
    with output(path) as partial:
        figure.savefig(partial, dpi=110)
