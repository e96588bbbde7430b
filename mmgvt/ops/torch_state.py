"""What torch is doing around the current call. Its names for this differ between the versions that we support."""

from __future__ import annotations

from typing import Callable, TypeVar

import torch
from torch.autograd import forward_ad

Function = TypeVar('Function', bound=Callable[..., object])
PLAIN_TENSORS: list[type] = [torch.Tensor, torch.nn.Parameter]  # a subclass may keep its values in any form

is_compiling = getattr(torch.compiler, 'is_compiling', None) or torch._utils.is_compiling  # public since torch 2.3
_AUTOCAST_TAKES_A_DEVICE = hasattr(torch, 'get_autocast_dtype')  # since torch 2.4


def assume_constant_result(function: Function) -> Function:
    """Does what `torch.compiler.assume_constant_result` does, without its import of torch._dynamo and of Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_exporting() -> bool:
    """Returns whether torch.export or the ONNX tracer is recording a graph, which must run without mmgvt."""
    # The flag exists since torch 2.7. Its public reader, is_exporting, says True under torch.compile too in 2.10.
    return torch.jit.is_tracing() or getattr(torch.compiler, '_is_exporting_flag', False)


def is_recording() -> bool:
    """Returns whether a graph is being recorded, which a Python branch on the input's size would tie to that size."""
    return torch.jit.is_tracing() or is_compiling()


def is_transformed() -> bool:
    """Returns whether a torch.func transform or forward-mode differentiation is active."""
    if is_compiling() and not _AUTOCAST_TAKES_A_DEVICE:  # so old a compiler can trace neither them nor the question
        return False
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def autocast_dtype(device: str) -> torch.dtype | None:
    """Returns the type that autocast gives to matrix products on 'cpu' or 'cuda', or None if it is off."""
    if device not in ('cpu', 'cuda'):
        return None
    if _AUTOCAST_TAKES_A_DEVICE:
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if device == 'cpu':
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
