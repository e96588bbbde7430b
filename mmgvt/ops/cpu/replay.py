"""Records a function's calls of the CPU kernels with their buffers, and runs them again without its Python.

On a small image, turning modules and tensors into the kernels' arguments would take as long as the kernels do.
"""

from __future__ import annotations

import threading
from typing import Callable, Hashable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

_MAX_RECORDINGS = 4  # of one function, each for an input shape
_MAX_VALUES = 1 << 20  # in an input. Beyond it the kernels take nearly all the time, and the buffers much memory.

_thread = threading.local()


class _Step(NamedTuple):
    run: Callable[[], object]
    kept: object  # whatever owns the memory that it reads and writes


class _Recording(NamedTuple):
    x: Tensor
    steps: Sequence[_Step]
    out: Tensor


def weights_stamp(weights: Iterable[Tensor | None]) -> list[object]:
    """Returns a value that changes when one of the tensors is moved or written, unless that is through `.data`."""
    # A tensor that was made in inference mode does not count its writes, so it never equals an earlier stamp.
    return [object() if x.is_inference() else (x.data_ptr(), x._version) for x in weights if x is not None]


def note(run: Callable[[], object], kept: object = None) -> None:
    """Adds a step that has just run to this thread's recording, if there is one."""
    if (steps := getattr(_thread, 'steps', None)) is not None:
        steps.append(_Step(run, kept))


def computed(function: Callable[[], Tensor]) -> Tensor:
    """Returns `function()`, which a replay computes again into the same tensor."""
    result = function()
    note(lambda: result.copy_(function()))
    return result


class Replayed:
    """Wraps a function of one map. All that it computes from that map must be a kernel's call, a view, or `computed`.

    What it computes from `weights` alone is done once. Threads may share it.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], weights: Iterable[Tensor]) -> None:
        self._function, self._weights, self._lock = function, list(weights), threading.Lock()
        self._stamp = weights_stamp(self._weights)
        self._recordings: dict[Hashable, _Recording] = {}  # the latest used comes last

    def __call__(self, x: Tensor) -> Tensor:
        if x.numel() > _MAX_VALUES or not self._lock.acquire(blocking=False):
            return self._function(x)
        try:
            return self._run(x).clone()
        finally:
            self._lock.release()

    def _run(self, x: Tensor) -> Tensor:
        if (stamp := weights_stamp(self._weights)) != self._stamp:
            self._stamp, self._recordings = stamp, {}
        key = x.shape, torch.is_inference_mode_enabled()
        if recording := self._recordings.pop(key, None):
            recording.x.copy_(x)
            for step in recording.steps:
                step.run()
        else:
            recording = self._record(x.to(torch.float32, copy=True, memory_format=torch.contiguous_format))
        self._recordings = dict([*self._recordings.items(), (key, recording)][-_MAX_RECORDINGS:])
        return recording.out

    def _record(self, x: Tensor) -> _Recording:
        _thread.steps = []
        try:
            return _Recording(x, _thread.steps, self._function(x))
        finally:
            _thread.steps = None
