"""Builds and loads device_stub.cpp, after which this process can no longer use a real GPU."""

from __future__ import annotations

import ctypes
import hashlib
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name('device_stub.cpp')


def _build() -> Path:
    key = hashlib.sha256(SOURCE.read_bytes() + f'{sys.prefix} {torch.__version__}'.encode()).hexdigest()[:16]
    built = SOURCE.parents[2] / 'build' / f'device_stub_{key}.so'
    built.parent.mkdir(exist_ok=True)
    with FileLock(built.with_suffix('.lock')):
        if not built.exists():
            home = Path(torch.__file__).parent
            paths = f'-I{home}/include', f'-L{home}/lib', f'-Wl,-rpath,{home}/lib'
            command = ['c++', '-std=c++20', '-shared', '-fPIC', SOURCE, *paths, '-lc10', '-ltorch_cpu']
            subprocess.run([*command, '-o', built.with_suffix('.partial')], check=True)
            built.with_suffix('.partial').rename(built)
    return built


@lru_cache(maxsize=None)
def library() -> ctypes.CDLL:
    """Returns the stub, which has `set_gpu_count` and `exchange_gpu`. The first call installs it in torch."""
    if torch.cuda.is_initialized():
        raise RuntimeError('This process already uses a real GPU, so it cannot pretend one')
    loaded = ctypes.CDLL(str(_build()))
    loaded.install()
    return loaded
