"""The backends, and why one cannot serve an installation or a call."""

from __future__ import annotations

import os
from typing import Sequence

import torch
from torch import Tensor

from ..errors import BackendError
from . import natten
from .cpu import interface, library
from .mode import Mode
from .torch_state import PLAIN_TENSORS
from .triton import self_test
from .triton.probes import Probe

BACKENDS = ('auto', 'torch', 'cpu', 'triton', 'natten')
NATTEN_HAS_NO_BIAS = "NATTEN has no position bias: build the model with position='rope'"

_TRITON_PROBLEM = self_test.triton_version_problem()
_INTERPRETED = os.environ.get('TRITON_INTERPRET') == '1'
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def require(backend: str, reason: str | None) -> None:
    """Raises BackendError with `reason`, unless that is None."""
    if reason is not None:
        raise BackendError(f'backend={backend!r} cannot run: {reason}')


def missing_reason(backend: str) -> str | None:
    """Returns why `backend` cannot run on this installation, whatever the input, or None."""
    if backend == 'cpu':
        return library.MISSING
    if backend == 'triton':
        return _TRITON_PROBLEM
    return natten.MISSING if backend == 'natten' else None


def unavailable_reason(backend: str, mode: Mode) -> str | None:
    """Returns why the kernels of `backend` cannot serve a call even if they are asked for by name, or None."""
    if backend == 'cpu' and mode.device != 'cpu':
        return f'the input is on {mode.device}'
    if backend == 'triton' and not (mode.device == 'cuda' or _INTERPRETED):
        return f'the input is on {mode.device}, not on a GPU'
    if mode.dtype not in _KERNEL_DTYPES:
        return f'it does not compute in {mode.dtype}'
    return missing_reason(backend) or mode.formula_reason()


def unsupported_reason(backend: str, mode: Mode) -> str | None:
    """Returns why the kernels of `backend` will not serve a call under the backend that was asked for, or None."""
    if mode.backend == backend:
        return unavailable_reason(backend, mode)
    if mode.backend != 'auto':
        return f'backend={mode.backend!r} was asked for'
    if backend == 'cpu':
        return unavailable_reason(backend, mode)
    if mode.device != 'cuda':
        return f'the input is on {mode.device}, not on a GPU'
    if backend == 'triton':
        reason = mode.formula_reason() or self_test.warn_if_unsupported(mode.device_index, mode.compute_dtype)
        return reason or unavailable_reason(backend, mode)
    return unavailable_reason(backend, mode) or (
        None if natten.has_kernels() else 'NATTEN was installed without its kernels'
    )


def checked_mode(backend: str, x: Tensor) -> Mode:
    """Returns the mode of a call on `x`, and raises if `backend` is named and cannot serve the call.

    An export and an input with no values are served by eager torch whatever the backend, since no kernel would run.
    """
    if backend not in BACKENDS:
        raise ValueError(f'backend must be one of {BACKENDS}, got {backend!r}')
    mode = Mode.of(backend, x)
    if backend not in ('auto', 'torch') and not (mode.exporting or mode.empty):
        require(backend, unavailable_reason(backend, mode))
    return mode


def cpu_layer_unsupported_reason(mode: Mode) -> str | None:
    """Returns why the CPU kernels of whole layers will not serve a call. They take float32, under autocast too."""
    return unsupported_reason('cpu', mode) or (None if mode.dtype == torch.float32 else f'the input is in {mode.dtype}')


def cpu_precision(mode: Mode) -> int:
    """Returns the precision that the CPU kernels round the factors of their linear layers to."""
    is_fast = mode.compute_dtype == torch.bfloat16 and library.bfloat16_level() == library.FAST_BFLOAT16
    return interface.BFLOAT16 if is_fast else interface.FLOAT32


def slow_autocast_reason(mode: Mode) -> str | None:
    """Returns why a call that the CPU kernels serve is faster in float32 though autocast is on, or None."""
    if (
        mode.compute_dtype == mode.dtype
        or cpu_layer_unsupported_reason(mode)
        or cpu_precision(mode) == interface.BFLOAT16
    ):
        return None
    return f'on this processor the kernels are no faster in {mode.compute_dtype}'


def triton_layer_unsupported_reason(mode: Mode) -> str | None:
    """Returns why the Triton kernels of whole layers will not serve a call. Only the interpreter takes float32."""
    fits = mode.compute_dtype in self_test.HALF_PRECISION or mode.device == 'cpu'
    return unsupported_reason('triton', mode) or (
        None if fits else f'it computes in half precision, not {mode.compute_dtype}'
    )


def self_test_failure(mode: Mode, probes: Sequence[Probe]) -> str | None:
    """Returns why 'auto' does not take the kernels of these probes, or None. Asked for by name, they run untested."""
    return self_test.failure(probes, mode.device_index) if mode.backend == 'auto' else None


def is_plain_weight(weight: object, shape: tuple[int, ...], x: Tensor) -> bool:
    """Returns whether a kernel can read `weight`: an ordinary dense tensor of this shape, and x's type and device."""
    if not isinstance(weight, Tensor) or type(weight) not in PLAIN_TENSORS:
        return False
    return weight.shape == shape and weight.dtype == x.dtype and weight.device == x.device and not weight.is_sparse
