"""The one place where kernels start.

Triton's own launcher works out a kernel's variant from all of its arguments in every launch, which takes longer than
many of our kernels do. The blocks of a run differ only in their addresses, so `bind` finds the compiled kernel once for
all of them, and each launch goes straight to it.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, ContextManager, NamedTuple

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import KernelInterface, driver

Launcher = Callable[[int], None]  # launches a kernel for the block of that index

DIRECT = not knobs.runtime.interpret  # the interpreter has no compiled kernels, and takes tensors
_ALIGNMENT = 16  # bytes. Triton compiles a variant for the pointers that are a multiple of it.
_INT32_LIMIT = 1 << 31

_compiled: dict[tuple[object, ...], Any] = {}
_parameters: dict[str, list[tuple[str, bool]]] = {}  # by kernel: each name, and whether its value selects a variant


class Resources(NamedTuple):
    """What each program of a kernel gets."""

    num_warps: int
    num_stages: int = 1  # of the pipeline that loads a loop's next operands
    maxnreg: int | None = None  # registers for each thread; unless told, the assembler may spill to save a few


class PerBlock(NamedTuple):
    """A tensor argument that differs from block to block. Block i is given `stacked[i - lag]`."""

    stacked: Tensor
    may_be_aligned: bool = True  # False compiles for any address, so that no size of image needs another variant
    lag: int = 0


class _Pointer:
    """All that Triton's compiler asks of a tensor."""

    def __init__(self, dtype: torch.dtype, is_aligned: bool) -> None:
        self.dtype, self._address = dtype, 0 if is_aligned else 1

    def data_ptr(self) -> int:
        return self._address


def on_device_of(x: Tensor) -> ContextManager[object]:
    """Makes the GPU of `x` the current one. Kernels are bound and launched on the current GPU."""
    return torch.cuda.device(x.device) if x.is_cuda else nullcontext()


def start(kernel: KernelInterface, programs: int, resources: Resources, arguments: dict[str, object]) -> None:
    """Launches through Triton's own launcher. The grid has one axis, since only the first may exceed 65,535."""
    kernel[(programs,)](**arguments, **resources._asdict())


def _of_block(argument: object, block: int) -> object:
    return argument.stacked[block - argument.lag] if isinstance(argument, PerBlock) else argument


def _bind_compiled(kernel: KernelInterface, programs: int, resources: Resources, arguments: dict[str, Any]) -> Launcher:
    name = kernel.__name__
    if name not in _parameters:
        _parameters[name] = [(each.name, not each.do_not_specialize) for each in kernel.params]
    values: list[object] = []
    variant: list[object] = []
    moving = []
    for parameter, is_specialised in _parameters[name]:
        value = arguments[parameter]
        kind = type(value)
        if kind is int:
            variant.append(value if is_specialised else value < _INT32_LIMIT)
        elif kind is PerBlock:
            stacked, may_be_aligned, lag = value
            first, stride = stacked.data_ptr(), stacked.stride(0) * stacked.itemsize
            moving.append((len(values), first - lag * stride, stride))
            variant.append((stacked.dtype, may_be_aligned and not (first | stride) % _ALIGNMENT))
        elif value is not None and isinstance(value, Tensor):
            dtype, value = value.dtype, value.data_ptr()
            variant.append((dtype, not value % _ALIGNMENT))
        else:
            variant.append(value)
        values.append(value)

    device = driver.active.get_current_device()
    key = (name, device, resources, *variant)
    compiled = _compiled.get(key)
    if compiled is None:
        given = [_Pointer(*form) if isinstance(form, tuple) else value for form, value in zip(variant, values)]
        compiled = _compiled[key] = kernel.warmup(*given, grid=(1,), **resources._asdict())
    run = compiled.run  # which loads the kernel, and so must come before `function`
    stream, function, metadata = driver.active.get_current_stream(device), compiled.function, compiled.packed_metadata

    def launch_block(block: int, keep_alive: object = arguments) -> None:
        for place, first, stride in moving:
            values[place] = first + block * stride
        run(programs, 1, 1, stream, function, metadata, None, None, None, *values)

    return launch_block


def bind(kernel: KernelInterface, programs: int, resources: Resources, arguments: dict[str, object]) -> Launcher:
    """Returns a function that launches `kernel` for one block of a run, on the GPU and the stream that are current."""
    if DIRECT:
        return _bind_compiled(kernel, programs, resources, arguments)
    return lambda block: start(kernel, programs, resources, {key: _of_block(x, block) for key, x in arguments.items()})


def launch(kernel: KernelInterface, programs: int, resources: Resources, **arguments: object) -> None:
    """Launches `kernel` once."""
    bind(kernel, programs, resources, arguments)(0)
