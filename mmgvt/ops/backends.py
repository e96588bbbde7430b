"""The backends, and why one cannot serve an installation or a call."""

from __future__ import annotations

import os
from typing import Sequence

import torch
from torch import Tensor

from . import natten
from .cpu import interface, library
from .mode import Mode
from .torch_state import PLAIN_TENSORS
from .triton import self_test
from .triton.probes import Probe

BACKENDS = ('auto', 'torch', 'cpu', 'triton', 'natten')
NATTEN_HAS_NO_BIAS = "NATTEN has no position bias: build the model with position='rope'"

_TRITON_FAULT = self_test.triton_fault()
_INTERPRETED = os.environ.get('TRITON_INTERPRET') == '1'
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot do the job."""


def require(backend: str, refusal: str | None) -> None:
    """Raises if there is a `refusal`."""
    if refusal is not None:
        raise BackendError(f'backend={backend!r} cannot run: {refusal}')


def missing(backend: str) -> str | None:
    """Why `backend` cannot run on this installation, whatever the input."""
    if backend == 'cpu':
        return library.MISSING
    if backend == 'triton':
        return _TRITON_FAULT
    return natten.MISSING if backend == 'natten' else None


def inability(backend: str, mode: Mode) -> str | None:
    """Why the kernels of `backend` cannot serve a call, even if they are asked for by name."""
    if backend == 'cpu' and mode.device != 'cpu':
        return f'the input is on {mode.device}'
    if backend == 'triton' and not (mode.device == 'cuda' or _INTERPRETED):
        return f'the input is on {mode.device}, not on a GPU'
    if mode.dtype not in _KERNEL_DTYPES:
        return f'it does not compute in {mode.dtype}'
    return missing(backend) or mode.formula_reason()


def refusal(backend: str, mode: Mode) -> str | None:
    """Why the kernels of `backend` will not serve a call, or None if they will."""
    if mode.backend == backend:
        return inability(backend, mode)
    if mode.backend != 'auto':
        return f'backend={mode.backend!r} was asked for'
    if backend == 'cpu':
        return inability(backend, mode)
    if mode.device != 'cuda':
        return f'the input is on {mode.device}, not on a GPU'
    if backend == 'triton':
        reason = mode.formula_reason() or self_test.refusal(mode.device_index, mode.compute_dtype)
        return reason or inability(backend, mode)
    return inability(backend, mode) or (None if natten.has_kernels() else 'NATTEN was installed without its kernels')


def checked_mode(backend: str, x: Tensor) -> Mode:
    """The mode of a call on `x`. It raises if `backend` is named and cannot serve the call.

    An export and an input with no values are served by plain torch whatever the backend, since no kernel would run.
    """
    if backend not in BACKENDS:
        raise ValueError(f'backend must be one of {BACKENDS}, got {backend!r}')
    mode = Mode.of(backend, x)
    if backend not in ('auto', 'torch') and not (mode.exporting or mode.empty):
        require(backend, inability(backend, mode))
    return mode


def cpu_layer_refusal(mode: Mode) -> str | None:
    """As `refusal`, for the CPU kernels of whole layers. They take float32 tensors, under autocast too."""
    return refusal('cpu', mode) or (None if mode.dtype == torch.float32 else f'the input is in {mode.dtype}')


def cpu_precision(mode: Mode) -> int:
    """What the CPU kernels round the factors of their linear layers to."""
    is_worth_it = mode.compute_dtype == torch.bfloat16 and library.bfloat16_level() == library.FAST_BFLOAT16
    return interface.BFLOAT16 if is_worth_it else interface.FLOAT32


def autocast_refusal(mode: Mode) -> str | None:
    """Why a call that the CPU kernels serve is better off in float32 throughout, though autocast is on."""
    if mode.compute_dtype == mode.dtype or cpu_layer_refusal(mode) or cpu_precision(mode) == interface.BFLOAT16:
        return None
    return f'on this processor the kernels are no faster in {mode.compute_dtype}'


def triton_layer_refusal(mode: Mode) -> str | None:
    """As `refusal`, for the Triton kernels of whole layers. Only the interpreter runs them in float32."""
    fits = mode.compute_dtype in self_test.HALF_PRECISION or mode.device == 'cpu'
    return refusal('triton', mode) or (None if fits else f'it computes in half precision, not {mode.compute_dtype}')


def self_test_refusal(mode: Mode, probes: Sequence[Probe]) -> str | None:
    """Why 'auto' does not take the Triton kernels of these probes. Asked for by name, they run untested."""
    return self_test.failure(probes, mode.device_index) if mode.backend == 'auto' else None


def is_plain_weight(weight: object, shape: tuple[int, ...], x: Tensor) -> bool:
    """Whether a kernel can read `weight` beside `x`: an ordinary dense tensor of this shape, type and device."""
    if not isinstance(weight, Tensor) or type(weight) not in PLAIN_TENSORS:
        return False
    return weight.shape == shape and weight.dtype == x.dtype and weight.device == x.device and not weight.is_sparse
