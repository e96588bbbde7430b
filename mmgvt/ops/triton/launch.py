"""Launches every kernel.

Triton's launcher works out a kernel's variant from all of its arguments in every launch, which takes longer than many
of our kernels do. So a `Kernel` is set up once, with its constants and the names of its tensors. Each pass then binds
it to that pass's `Buffers` and sizes, and each block's launch goes straight to the compiled kernel.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, ContextManager, Dict, NamedTuple, Optional

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import KernelInterface, driver

Launcher = Callable[[int], None]  # launches a kernel for the block of that index
Tensors = Dict[str, Optional[Tensor]]

DIRECT = not knobs.runtime.interpret  # the interpreter has no compiled kernels, and takes tensors
_ALIGNMENT = 16  # bytes. Triton compiles a variant for the pointers that are a multiple of it.
_INT32_LIMIT = 1 << 31

_tokens: dict[tuple[object, ...], object] = {}  # one for each form of `Buffers`, which is quicker to hash


class Resources(NamedTuple):
    """The warps, pipeline stages and registers that each program of a kernel gets."""

    num_warps: int
    num_stages: int = 1  # of the pipeline that loads a loop's next operands
    maxnreg: int | None = None  # registers for each thread; unless told, the assembler may spill to save a few
    enable_fp_fusion: bool = True  # fused multiply-adds, which Triton 3.9 warns that it will no longer make unasked


class Pointer(NamedTuple):
    """A kernel's argument that is the tensor of this name in its `Buffers`, or None if that is None."""

    name: str
    columns: tuple[int, int] | None = None  # the start and the end, within a flat tensor or a block's flat row
    lag: int = 0  # block i is given the row i - lag


class Buffers:
    """The tensors of one pass, by name. Create it, and launch its kernels, with their GPU as the current one.

    Args:
        shared: Those that every block is given whole.
        stacked: Those whose first axis runs over the blocks.
        may_be_aligned: False compiles for any address in `stacked`, so that no size of image needs another variant.
    """

    def __init__(self, shared: Tensors, stacked: Tensors, may_be_aligned: bool = True) -> None:
        self.shared, self.stacked = shared, stacked
        if not DIRECT:
            return
        self.addresses: dict[str, tuple[int, int]] = {}  # the first block's, and the bytes from one to the next
        self.forms: dict[str, tuple[torch.dtype, bool]] = {}  # the type, and whether it is aligned
        for name, x in shared.items():
            if x is not None:
                first = x.data_ptr()
                self.addresses[name], self.forms[name] = (first, 0), (x.dtype, not first % _ALIGNMENT)
        for name, x in stacked.items():
            if x is not None:
                first, stride = self.addresses[name] = x.data_ptr(), x.stride(0) * x.itemsize
                self.forms[name] = x.dtype, may_be_aligned and not (first | stride) % _ALIGNMENT
        device = driver.active.get_current_device()
        self.stream = driver.active.get_current_stream(device)
        self.token = _tokens.setdefault((device, *self.forms.items()), object())

    def tensor(self, pointer: Pointer, block: int) -> Tensor | None:
        """Returns the tensor that a block is given for `pointer`."""
        x = self.shared[pointer.name] if pointer.name in self.shared else self.stacked[pointer.name]
        x = x if x is None or pointer.name in self.shared else x[block - pointer.lag]
        return x if x is None or pointer.columns is None else x[slice(*pointer.columns)]


class _FakeTensor:
    """The type and the alignment of a tensor, which are all that Triton's compiler asks of it."""

    def __init__(self, dtype: torch.dtype, is_aligned: bool) -> None:
        self.dtype, self._address = dtype, 0 if is_aligned else 1

    def data_ptr(self) -> int:
        return self._address


class _Variant(NamedTuple):
    """A compiled kernel, and what is known of its arguments before a pass."""

    run: Callable[..., None]
    function: int
    metadata: object
    values: list[object]
    pointers: list[tuple[int, str, int, int]]  # each one's index, tensor, offset in bytes, and lag


def on_device_of(x: Tensor) -> ContextManager[object]:
    """Returns a context in which the GPU of `x` is the current one."""
    return torch.cuda.device(x.device) if x.is_cuda else nullcontext()


def start(kernel: KernelInterface, programs: int, resources: Resources, arguments: dict[str, object]) -> None:
    """Launches through Triton's own launcher. The grid has one axis, since only the first may exceed 65,535."""
    kernel[(programs,)](**arguments, **resources._asdict())


class Kernel:
    """A Triton kernel with all of its arguments but the sizes: constants, and a `Pointer` or None for each tensor."""

    def __init__(self, function: KernelInterface, resources: Resources, **arguments: object) -> None:
        self.function, self.resources, self.arguments = function, resources, arguments
        self._indices = {name: index for index, name in enumerate(function.arg_names)}
        self._variants: dict[object, _Variant] = {}

    def replacing(self, **arguments: object) -> Kernel:
        """Returns the same kernel with some of its arguments replaced."""
        return Kernel(self.function, self.resources, **{**self.arguments, **arguments})

    def bind(self, buffers: Buffers, programs: int, **sizes: float) -> Launcher:
        """Returns a function that launches the kernel for one block. Each integer must be in `do_not_specialize`."""
        if not DIRECT or max(sizes.values()) >= _INT32_LIMIT:  # so large a size needs a variant of its own
            return lambda block: self.start(buffers, programs, sizes, block)
        variant = self._variants.get(buffers.token) or self._compile(buffers, sizes)
        run, function, metadata, values, pointers = variant
        values, moving, addresses, stream = values.copy(), [], buffers.addresses, buffers.stream
        for name, size in sizes.items():
            values[self._indices[name]] = size
        for index, name, offset, lag in pointers:
            first, stride = addresses[name]
            if stride:
                moving.append((index, first + offset - lag * stride, stride))
            else:
                values[index] = first + offset

        def launch(block: int, keep_alive: Buffers = buffers) -> None:
            for index, first, stride in moving:
                values[index] = first + block * stride
            run(programs, 1, 1, stream, function, metadata, None, None, None, *values)

        return launch

    def start(self, buffers: Buffers, programs: int, sizes: dict[str, float], block: int) -> None:
        """Launches for one block through Triton's own launcher."""
        given = {key: buffers.tensor(x, block) if isinstance(x, Pointer) else x for key, x in self.arguments.items()}
        start(self.function, programs, self.resources, {**given, **sizes})

    def _compile(self, buffers: Buffers, sizes: dict[str, float]) -> _Variant:
        values: list[Any] = [{**self.arguments, **sizes}[name] for name in self._indices]
        pointers = []
        for index, value in enumerate(values):
            if isinstance(value, Pointer) and buffers.tensor(value, value.lag) is None:
                values[index] = None
            elif isinstance(value, Pointer):
                dtype, is_aligned = buffers.forms[value.name]
                offset = value.columns[0] * dtype.itemsize if value.columns else 0
                values[index] = _FakeTensor(dtype, is_aligned and not offset % _ALIGNMENT)
                pointers.append((index, value.name, offset, value.lag))
        compiled = self.function.warmup(*values, grid=(1,), **self.resources._asdict())
        run = compiled.run  # which loads the kernel, and so must come before `function`
        self._variants[buffers.token] = _Variant(run, compiled.function, compiled.packed_metadata, values, pointers)
        return self._variants[buffers.token]
