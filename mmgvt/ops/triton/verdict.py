"""Whether `auto` may take the kernels on a card. They must first prove right, and faster than plain torch, on it.

The check runs in a process of its own, since an illegal access ruins a CUDA context for good. Its verdict is kept in
torch's cache folder, under everything that it depends on.
"""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Callable, NamedTuple

import torch
from filelock import FileLock

from ...files import atomic
from ...packages import installed_version
from ...version import __version__

HALF_PRECISION = (torch.float16, torch.bfloat16)
CHECK = 'mmgvt.analysis.kernel_check'
INCONCLUSIVE = 75  # the check's exit status if the card had no memory to spare
OLDEST_TRITON, _OLDEST_CAPABILITY = (3, 3), (8, 0)
_TIMEOUT_SECONDS = 480  # under NCCL's ten minutes, in case other ranks are waiting
_DRIVER_VERSION = Path('/proc/driver/nvidia/version')


class Verdict(NamedTuple):
    """The outcome of the check, and what it found."""

    passed: bool
    detail: str


_known: dict[tuple[int, torch.dtype], Verdict] = {}


def triton_version() -> tuple[int, ...]:
    """Empty if there is none. torch's own builds give it another name."""
    return installed_version('triton') or installed_version('pytorch-triton')


def unfit(device_index: int, dtype: torch.dtype) -> str | None:
    """Why the kernels are not even tried."""
    if dtype not in HALF_PRECISION:
        return f'they compute in half precision, and this is {dtype}: use --amp or autocast'
    if torch.version.hip:
        return 'they are written for NVIDIA cards'
    if triton_version() < OLDEST_TRITON:
        return 'they need Triton 3.3, which comes with torch 2.7'
    if torch.cuda.get_device_capability(device_index) < _OLDEST_CAPABILITY:
        return 'they need a card of compute capability 8.0 or later'
    return None


def _cache_file(device_index: int, dtype: torch.dtype) -> Path:
    driver = _DRIVER_VERSION.read_text() if _DRIVER_VERSION.exists() else ''
    versions = __version__, torch.__version__, torch.version.cuda, triton_version()
    key = hashlib.sha256(repr((torch.cuda.get_device_name(device_index), driver, versions, dtype)).encode())
    for source in sorted(Path(__file__).parent.rglob('*.py')):
        key.update(source.read_bytes())
    return Path(torch.hub.get_dir(), 'mmgvt', f'kernels-{key.hexdigest()[:16]}.json')


def _run_check(device_index: int, dtype: torch.dtype) -> tuple[Verdict, bool]:
    """The verdict, and whether it would be the same another time."""
    command = [sys.executable, '-m', CHECK, f'cuda:{device_index}', str(dtype).replace('torch.', '')]
    search_path = os.pathsep.join(filter(None, sys.path))  # so that it checks this very copy of the package
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
            env={**os.environ, 'PYTHONPATH': search_path},
        )
    except subprocess.TimeoutExpired:
        return Verdict(False, f'their check did not end in {_TIMEOUT_SECONDS} s'), False
    if done.returncode == 0:
        return Verdict(*json.loads(done.stdout.splitlines()[-1])), True
    if done.returncode == INCONCLUSIVE:
        return Verdict(False, 'the card had too little free memory for their check'), False
    error = (done.stderr.strip().splitlines() or ['no message'])[-1]
    return Verdict(False, f'their check crashed with status {done.returncode}: {error}'), True


def examine(device_index: int, dtype: torch.dtype, afresh: bool = False) -> Verdict:
    """The cached verdict, or a new one. Of the processes that share a cache, one checks while the rest wait."""
    reason = unfit(device_index, dtype)
    if reason:
        return Verdict(False, reason)
    path = _cache_file(device_index, dtype)
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # a cache that is read-only, or has no locks, only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix('.lock')))
        if not afresh and path.exists():
            return Verdict(*json.loads(path.read_text()))
        print('mmgvt: compiling and checking the GPU kernels, once for this card. It takes minutes.', file=sys.stderr)
        verdict, lasting = _run_check(device_index, dtype)
        if lasting:
            with suppress(OSError), atomic(path) as partial:
                partial.write_text(json.dumps(verdict))
        return verdict


def adopt(device_index: int, dtype: torch.dtype, verdict: Verdict, log: Callable[[str], None]) -> None:
    """Makes `verdict` this process's own, and says so in one line."""
    _known[device_index, dtype] = verdict
    if verdict.passed:
        log(f'GVT takes its fused GPU kernels: {verdict.detail}.')
    else:
        log(f'GVT runs in plain torch, without its fused GPU kernels: {verdict.detail}. `mmgvt doctor` checks again.')


def expect_float32(device: torch.device) -> None:
    """For work that needs float32 whatever the run's precision, so that no line advises --amp."""
    if device.type == 'cuda':
        _known[device.index, torch.float32] = examine(device.index, torch.float32)


@torch.compiler.assume_constant_result
def refusal(device_index: int, dtype: torch.dtype) -> str | None:
    """Why `auto` does not take the kernels. The first call may run the check."""
    if (device_index, dtype) not in _known:
        adopt(device_index, dtype, examine(device_index, dtype), lambda line: print(line, file=sys.stderr))
    verdict = _known[device_index, dtype]
    return None if verdict.passed else verdict.detail
