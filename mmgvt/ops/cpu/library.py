"""Loads the build of the kernels that suits this processor."""

from __future__ import annotations

import ctypes
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from . import interface, replay

INSTRUCTION_SETS = ('portable', 'avx2', 'avx512')  # in the order of `instruction_level`
NO_BFLOAT16, SLOW_BFLOAT16, FAST_BFLOAT16 = range(3)  # `bfloat16_level`


class UnusableBuildError(RuntimeError):
    """A build of the kernels cannot be loaded, or was made from other sources."""


class Library:
    """One build of the kernels."""

    def __init__(self, path: Path) -> None:
        self.instruction_set = path.stem.rpartition('_')[2]
        try:
            self._dll = ctypes.CDLL(str(path))
        except OSError as error:
            raise UnusableBuildError(f'its kernels do not load ({error}): reinstall mmgvt') from error
        if not hasattr(self._dll, 'interface_version') or self._dll.interface_version() != interface.VERSION:
            raise UnusableBuildError(f'{path.name} was built for another version of mmgvt: reinstall mmgvt')
        for name, types in {**interface.KERNEL_ARGUMENTS, **interface.RUNTIME_ARGUMENTS}.items():
            getattr(self._dll, name).argtypes = types
        self.bfloat16_level = self._dll.bfloat16_level()
        self._dll.use_thread_pool(getattr(ctypes.CDLL(torch._C.__file__), 'GOMP_parallel', None))

    def instruction_level(self) -> int:
        """Returns the index of this processor's widest instruction set. Only the portable build is safe to ask."""
        return self._dll.instruction_level()

    def call(self, kernel: str, *arguments: object) -> None:
        """Runs a kernel on torch's threads."""
        run = partial(self._run, kernel, *map(interface.to_c, arguments))
        run()
        replay.note(run, arguments)

    def _run(self, kernel: str, *c_arguments: object) -> None:
        status = getattr(self._dll, kernel)(*c_arguments, torch.get_num_threads())
        if status == interface.OUT_OF_MEMORY:
            raise MemoryError(f'The CPU kernel {kernel} ran out of memory')
        if status == interface.WRONG_ELEMENT_TYPE:
            raise TypeError(f'The CPU kernel {kernel} was given a tensor of the wrong type')

    def empty(self, *size: int) -> Tensor:
        """Returns an uninitialised float32 tensor, on huge pages if it is large."""
        tensor = torch.empty(size, dtype=torch.float32, device='cpu')
        self._dll.prefer_huge_pages(tensor.data_ptr(), tensor.numel() * tensor.element_size())
        return tensor


def usable_builds() -> list[Path]:
    """Returns the installed builds that this processor can run, slowest first."""
    paths = [Path(__file__).with_name(f'libkernels_{name}.so') for name in INSTRUCTION_SETS]
    if not paths[0].exists():
        return []
    return [path for path in paths[: Library(paths[0]).instruction_level() + 1] if path.exists()]


def _load() -> tuple[Library | None, str | None]:
    try:
        builds = usable_builds()
        if builds:
            return Library(builds[-1]), None
    except UnusableBuildError as error:
        warnings.warn(f'The cpu backend is off, since {error}', stacklevel=1)
        return None, str(error)
    return None, 'its kernels were not built: install a C++17 compiler and reinstall mmgvt'


_current, MISSING = _load()  # one of the two is None


def current() -> Library:
    """Returns the fastest usable build."""
    if _current is None:
        raise UnusableBuildError(MISSING)
    return _current


def bfloat16_level() -> int:
    """Returns how well this processor multiplies bfloat16: NO_BFLOAT16, SLOW_BFLOAT16 or FAST_BFLOAT16."""
    return NO_BFLOAT16 if _current is None else _current.bfloat16_level
