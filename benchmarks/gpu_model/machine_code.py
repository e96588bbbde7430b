"""Compiles a Triton launch for a GPU that is not here, exactly as the JIT would, and reads the machine code."""

from __future__ import annotations

import re
import subprocess
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import KernelInterface
from triton.runtime.jit import JITFunction, MockTensor, create_function_from_signature

from .triton_costs import Launch

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # that one program may have, by architecture
_TOOLS = Path(triton.__file__).parent / 'backends/nvidia/bin'
_WARP, _WARPS_IN_A_GROUP = 32, 4


class Stretch(NamedTuple):
    """Some code, as one warp runs it once."""

    instructions: int
    flops: int  # on the tensor cores


class MachineCode(NamedTuple):
    """What one compiled kernel needs and does."""

    registers: int
    spilled_bytes: int
    shared_bytes: int
    atomics: int
    whole: Stretch
    loops: list[Stretch]  # the innermost ones


class _Pointer(MockTensor):
    """A tensor that is aligned as it would be on a GPU, whose allocations all start at a multiple of 512."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.dtype)
        self.offset = tensor.storage_offset() * tensor.element_size()

    def data_ptr(self) -> int:
        return self.offset


@lru_cache(maxsize=None)
def _binder(kernel: KernelInterface, architecture: int) -> tuple:
    backend = make_backend(GPUTarget('cuda', architecture, _WARP))
    if not isinstance(kernel, JITFunction):  # Triton's interpreter is on
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    return backend, create_function_from_signature(kernel.signature, kernel.params, backend)


def _bind(launch: Launch, architecture: int) -> tuple:
    given = {name: _Pointer(x) if isinstance(x, Tensor) else x for name, x in launch.arguments.items()}
    return _binder(launch.kernel, architecture)[1](**given, **launch.resources._asdict())


def variant(launch: Launch) -> str:
    """Returns a key that is equal for two launches if, and only if, the JIT serves them with one compilation."""
    return repr((launch.kernel.__name__, *_bind(launch, max(SHARED_MEMORY))[1:]))


def _stretch(lines: list[str]) -> Stretch:
    text = '\n'.join(lines)
    flops = sum(2 * 16 * 8 * int(depth) for depth in re.findall(r'\bHMMA\.168(\d+)', text))
    flops += sum(2 * 64 * int(n) * int(k) // _WARPS_IN_A_GROUP for n, k in re.findall(r'\bHGMMA\.64x(\d+)x(\d+)', text))
    return Stretch(len(lines), flops)


def _read(listing: str) -> tuple[list[str], list[Stretch]]:
    instructions: list[str] = []
    labels, spans = {}, []
    for line in listing.splitlines():
        if label := re.match(r'(\.L_x_\d+):', line):
            labels[label[1]] = len(instructions)
        elif re.match(r'\s+/\*[0-9a-f]+\*/\s+[@A-Z]', line) and ' NOP' not in line:
            instructions.append(line)
            if (jump := re.search(r'\bBRA\b.*\((\.L_x_\d+)\)', line)) and jump[1] in labels:
                spans.append((labels[jump[1]], len(instructions)))
    innermost = [(a, b) for a, b in spans if not any((c, d) != (a, b) and a <= c and d <= b for c, d in spans)]
    return instructions, [_stretch(instructions[start:end]) for start, end in innermost]


def compiled(launch: Launch, architecture: int) -> MachineCode:
    """Compiles a launch for sm_80, sm_89 or sm_90, and reads its machine code. Triton caches the compilation."""
    backend, kernel = _binder(launch.kernel, architecture)[0], launch.kernel
    options, signature, constants, hints = kernel._pack_args(
        backend, launch.resources._asdict(), *_bind(launch, architecture)
    )
    built = triton.compile(ASTSource(kernel, signature, constants, hints), backend.target, vars(options))
    with tempfile.NamedTemporaryFile(suffix='.cubin') as file:
        Path(file.name).write_bytes(built.asm['cubin'])
        usage = subprocess.check_output([_TOOLS / 'cuobjdump', '-res-usage', file.name], text=True)
        instructions, loops = _read(subprocess.check_output([_TOOLS / 'nvdisasm', '-c', file.name], text=True))
    registers, stack = (int(re.findall(rf'{key}:(\d+)', usage)[0]) for key in ('REG', 'STACK'))
    atomics = sum(bool(re.search(r'\b(ATOMG?|REDG?)\.', line)) for line in instructions)
    return MachineCode(registers, stack, built.metadata.shared, atomics, _stretch(instructions), loops)


def faults(launch: Launch, code: MachineCode, architecture: int, multiplies: bool) -> list[str]:
    """Lists what is wrong with a compiled kernel. `multiplies` says whether it has a matrix product."""
    found = {
        f'it spills {code.spilled_bytes} bytes': code.spilled_bytes > 0,
        f'it needs {code.shared_bytes} bytes of shared memory': code.shared_bytes > SHARED_MEMORY[architecture],
        'it uses no tensor cores': multiplies and not code.whole.flops,
        'it uses atomics': code.atomics > 0,
    }
    return [f'{launch.kernel.__name__} on sm_{architecture}: {fault}' for fault, present in found.items() if present]
