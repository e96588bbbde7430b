"""Which backend can serve a tensor, and which one `auto` takes."""

from __future__ import annotations

import os
from importlib.util import find_spec

import torch

from . import natten
from .cpu import library
from .registry import is_compiling

BACKENDS = ('auto', 'torch', 'cpu', 'triton', 'natten')

# Set this once benchmarks/gpu_check.py has passed on a real GPU. Until then `auto` avoids Triton.
TRITON_PASSED_ON_GPU = False

_HAS_TRITON = find_spec('triton') is not None
_INTERPRETED = os.environ.get('TRITON_INTERPRET') == '1'
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot do the job."""


def missing(backend: str, has_bias: bool) -> str | None:
    """Why `backend` cannot serve this model on this installation, whatever the input."""
    if backend == 'cpu' and not library.BUILT:
        return 'its kernels were not built: install a C++17 compiler and reinstall mmgvt'
    if backend == 'triton' and not _HAS_TRITON:
        return 'triton is not installed'
    if backend == 'natten':
        return "NATTEN has no position bias: build the model with position='rope'" if has_bias else natten.MISSING
    return None


def refusal(backend: str, x: torch.Tensor, has_bias: bool = True) -> str | None:
    """Why `backend` cannot serve `x`, or None if it can."""
    if backend == 'torch':
        return None
    if x.dtype not in _FLOATS:
        return f'it does not compute in {x.dtype}'
    if backend == 'cpu' and x.device.type != 'cpu':
        return f'the input is on {x.device}'
    if backend == 'triton' and not (x.is_cuda or _INTERPRETED):
        return f'the input is on {x.device}, not on a GPU'
    return missing(backend, has_bias)


def check_name(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f'backend must be one of {BACKENDS}, got {backend!r}')


def runs_natively(backend: str, x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether the native CPU kernels for whole layers apply. They leave reduced precision to torch."""
    if backend not in ('auto', 'cpu') or choose(backend, x) != 'cpu':
        return False
    return x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_cpu_enabled()


def infers_natively(backend: str, x: torch.Tensor, weight: torch.Tensor) -> bool:
    """As `runs_natively`, for the kernels that have no backward pass."""
    return not torch.is_grad_enabled() and runs_natively(backend, x, weight)


def is_eager_cpu_inference(x: torch.Tensor) -> bool:
    """Whether a shortcut may depend on the input's size: no graph is being recorded, by autograd or otherwise."""
    return x.is_cpu and not (torch.is_grad_enabled() or torch.jit.is_tracing() or is_compiling())


def untouched(module: torch.nn.Module, kinds: tuple[type, ...]) -> bool:
    """A kernel skips `forward`, so it must not replace a module that has a hook or a part of another class."""
    for part in module.modules():
        if type(part) not in kinds or part._forward_hooks or part._forward_pre_hooks or part._backward_hooks:
            return False
    return True


def choose(backend: str, x: torch.Tensor, has_bias: bool = True) -> str:
    """The backend that will compute on `x`. Tracing for export and counting on meta tensors take plain torch."""
    check_name(backend)
    if torch.jit.is_tracing() or x.is_meta:
        return 'torch'
    if backend != 'auto':
        reason = refusal(backend, x, has_bias)
        if reason:
            raise BackendError(f'backend={backend!r} cannot run: {reason}')
        return backend
    if not x.is_cuda:
        return 'torch' if refusal('cpu', x) else 'cpu'
    if not refusal('natten', x, has_bias) and natten.has_kernels():
        return 'natten'
    return 'triton' if TRITON_PASSED_ON_GPU and not refusal('triton', x) else 'torch'
