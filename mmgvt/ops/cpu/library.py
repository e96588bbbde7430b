"""Loads the build of the kernels that suits this processor, and passes tensors to it."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

import torch

INSTRUCTION_SETS = ('portable', 'avx2', 'avx512')


class _Tensor(ctypes.Structure):
    _fields_ = [('data', ctypes.c_void_p), ('size', ctypes.c_int64 * 6), ('stride', ctypes.c_int64 * 6)]


def _to_c(value: torch.Tensor | float | None) -> Any:
    if value is None:
        return _Tensor()
    if isinstance(value, torch.Tensor):
        if value.dtype != torch.float32 or not value.is_cpu or (value.stride(-1) != 1 and value.shape[-1] > 1):
            raise TypeError(f'The CPU kernels need float32 rows on the CPU, not {value.dtype} on {value.device}')
        return _Tensor(value.data_ptr(), tuple(value.shape), value.stride())
    return ctypes.c_int64(value) if isinstance(value, int) else ctypes.c_double(value)


def _argument(value: Any) -> Any:
    """Numbers go by value, tensors by pointer, and a tuple as a pointer to a struct of its members."""
    if isinstance(value, tuple):
        members = b''.join(bytes(_to_c(member)) for member in value)
        return (ctypes.c_int64 * (len(members) // 8)).from_buffer_copy(members)
    return _to_c(value) if isinstance(value, (int, float)) else ctypes.byref(_to_c(value))


class Library:
    def __init__(self, path: Path) -> None:
        self.instruction_set = path.stem.rpartition('_')[2]
        self._dll = ctypes.CDLL(str(path))
        pool = getattr(ctypes.CDLL(torch._C.__file__), 'GOMP_parallel', None)
        self._dll.use_thread_pool(pool)

    def instruction_level(self) -> int:
        return self._dll.instruction_level()

    def call(self, kernel: str, *arguments: Any) -> None:
        if getattr(self._dll, kernel)(*map(_argument, (*arguments, torch.get_num_threads()))):
            raise MemoryError(f'The CPU kernel {kernel} ran out of memory')

    def empty(self, *size: int) -> torch.Tensor:
        tensor = torch.empty(size, dtype=torch.float32, device='cpu')
        self._dll.prefer_huge_pages(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_int64(4 * tensor.numel()))
        return tensor


def rows(x: torch.Tensor) -> torch.Tensor:
    """`x` in float32 with a contiguous last axis, copied only if it must be."""
    return x.float() if x.stride(-1) == 1 else x.contiguous().float()


def shares(tokens: int, groups: int, width: int) -> int:
    """Into how many partial sums a weight's gradient is split. Threads must not decide it: they would change sums."""
    return max(1, min(tokens // (8 * width), 32 // groups))


def usable_builds() -> list[Path]:
    """The installed builds that this processor can run, slowest first."""
    paths = [Path(__file__).with_name(f'libkernels_{name}.so') for name in INSTRUCTION_SETS]
    if not paths[0].exists():
        return []
    return [path for path in paths[: Library(paths[0]).instruction_level() + 1] if path.exists()]


_builds = usable_builds()
BUILT = bool(_builds)
current: Library = Library(_builds[-1]) if BUILT else None  # type: ignore[assignment]
