"""Records a function's calls of the CPU kernels with their buffers, and runs them again without its Python.

On a small image, turning modules and tensors into the kernels' arguments would take as long as the kernels do.
"""

from __future__ import annotations

import threading
from typing import Callable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from ..torch_state import autocast_dtype

_thread = threading.local()


class _Step(NamedTuple):
    run: Callable[[], object]
    kept: object  # whatever owns the memory that it reads and writes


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
    result, dtype = function(), autocast_dtype('cpu')

    def again() -> None:
        with torch.autocast('cpu', dtype, enabled=dtype is not None):
            result.copy_(function())

    note(again)
    return result


class Recording:
    """One call of a function from a float32 tensor to some others, which can be repeated for other values.

    All that the function computes from its input must be a kernel's call, a view, or `computed`. What it computes from
    anything else, such as weights, is not computed again.
    """

    def __init__(self, function: Callable[[Tensor], Sequence[Tensor]], x: Tensor) -> None:
        self._x = x.clone(memory_format=torch.contiguous_format)
        self._steps: list[_Step] = []
        _thread.steps = self._steps
        try:
            self._results = function(self._x)
        finally:
            _thread.steps = None

    def results(self) -> tuple[Tensor, ...]:
        """Returns copies of the latest results."""
        return tuple(result.clone() for result in self._results)

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        self._x.copy_(x)
        for step in self._steps:
            step.run()
        return self.results()
