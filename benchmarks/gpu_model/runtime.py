"""What `torch.cuda` answers on a machine with pretended GPUs, and which of its calls create a CUDA context."""

from __future__ import annotations

import fcntl
import json
import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Callable, Iterator
from unittest import mock

import torch

from . import stub

_MEMORY_BYTES, _MULTIPROCESSORS = 80 << 30, 132
Device = torch.device | str | int | None


class Runtime:
    """The CUDA runtime of one process.

    Args:
        count: The number of GPUs.
        capability: Their compute capability.
        record: A file to which `log` appends. Many processes can share it.
        locks: A folder. Of the processes that share it, only one at a time can have a context on each GPU, as in
            CUDA's exclusive-process mode.
    """

    def __init__(
        self,
        count: int = 1,
        capability: tuple[int, int] = (9, 0),
        record: Path | None = None,
        locks: Path | None = None,
    ) -> None:
        self.count, self.capability, self.record, self.locks = count, capability, record, locks
        self.contexts: set[int] = set()

    def log(self, event: str, **details: object) -> None:
        """Appends one line of JSON to the record, with this process's id and command line."""
        if self.record:
            line = json.dumps(dict(event=event, **details, pid=os.getpid(), argv=sys.orig_argv))
            with self.record.open('ab', buffering=0) as file:  # one write, so that the lines of ranks do not mix
                file.write(f'{line}\n'.encode())

    def index(self, device: Device = None) -> int:
        """Returns the number of a GPU. None and 'cuda' mean the current one."""
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if index is not None and index >= self.count:
            raise RuntimeError('CUDA error: invalid device ordinal')
        return stub.library().exchange_gpu(-1) if index is None else index

    def create_context(self, device: Device, cause: str) -> int:
        """Gives this process a context on a GPU, unless it has one. Returns the GPU's number."""
        index = self.index(device)
        if index not in self.contexts:
            if self.locks:
                lock = os.open(self.locks / f'gpu{index}.lock', os.O_CREAT | os.O_WRONLY)  # held until the process ends
                try:
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError:
                    os.close(lock)
                    raise RuntimeError('CUDA error: CUDA-capable device(s) is/are busy or unavailable') from None
            self.contexts.add(index)
            self.log('context', gpu=index, cause=cause)
        return index

    def _properties(self, device: Device = None) -> SimpleNamespace:
        sizes = dict(total_memory=_MEMORY_BYTES, multi_processor_count=_MULTIPROCESSORS)
        major, minor = self.capability
        return SimpleNamespace(name='pretended', uuid=f'{self.index(device):032x}', major=major, minor=minor, **sizes)

    def _set_device(self, device: Device) -> None:
        stub.library().exchange_gpu(self.create_context(device, 'set_device'))

    def _synchronize(self, device: Device = None) -> None:
        self.create_context(device, 'synchronize')

    def _mem_get_info(self, device: Device = None) -> tuple[int, int]:
        self.create_context(device, 'mem_get_info')
        return _MEMORY_BYTES, _MEMORY_BYTES

    def _functions(self) -> dict[str, Callable]:
        answers = dict(is_available=True, device_count=self.count, is_current_stream_capturing=False)
        answers.update(dict.fromkeys(('memory_allocated', 'max_memory_allocated', 'max_memory_reserved'), 0))
        answers.update(dict.fromkeys(('_lazy_init', 'empty_cache', 'reset_peak_memory_stats')))
        # Random numbers come from the CPU's generator, which torch.manual_seed seeds too.
        answers.update(dict.fromkeys(('manual_seed', 'manual_seed_all')))
        return dict(
            {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()},
            get_rng_state=lambda device=None: torch.get_rng_state(),
            set_rng_state=lambda state, device=None: torch.set_rng_state(state),
            current_device=lambda: self.index(),
            get_device_properties=self._properties,
            set_device=self._set_device,
            synchronize=self._synchronize,
            mem_get_info=self._mem_get_info,
            _exchange_device=stub.library().exchange_gpu,
            _maybe_exchange_device=stub.library().exchange_gpu,
        )

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Hides the machine's real GPUs, and answers for `torch.cuda`."""
        with ExitStack() as patches:
            # mmengine reads one entry for each rank. CUDA sees no GPU from the first invalid entry on.
            patches.enter_context(mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=','.join(['-1'] * self.count)))
            stub.library().set_gpu_count(self.count)
            patches.enter_context(mock.patch.multiple(torch.cuda, **self._functions()))
            yield
