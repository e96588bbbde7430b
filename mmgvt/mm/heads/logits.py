"""Has mmseg resize a frozen segmentor's logits, and find their argmax, with the CPU kernels.

With 150 classes, torch's operators take a fifth of a prediction for that.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...ops import choices
from ...ops.cpu import resize
from ...utils.patching import replace_methods
from .modules import PART, kernels_predict, uses_cpu_kernels

RESIZED, ARGMAX = 'cpu resized logits', 'cpu argmax'


def _supports(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.numel() > 0 and kernels_predict(x)


def _alone(x: Tensor) -> Tensor:
    """Returns `x` contiguous, and copies it if it is part of a larger tensor, which it would keep in memory."""
    is_whole = x.untyped_storage().nbytes() == x.numel() * x.element_size()
    return x.contiguous() if is_whole else x.clone(memory_format=torch.contiguous_format)


class _ByKernels(TorchFunctionMode):
    """Takes over two of torch's functions, in the forms that mmseg calls, so that all else is still mmseg's code."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.argmax and kwargs == dict(dim=0, keepdim=True) and _supports(args[0]):
            choices.note(PART, ARGMAX, {})
            return resize.argmax(args[0])
        if func is F.interpolate and kwargs['mode'] == 'bilinear' and not kwargs['antialias'] and _supports(args[0]):
            x, size = args[0], kwargs['size']
            if x.dim() == 4 and isinstance(size, (tuple, list)) and len(size) == 2 and min(size) > 0:
                choices.note(PART, RESIZED, {})
                size, align_corners = (int(size[0]), int(size[1])), bool(kwargs['align_corners'])
                return _alone(x) if x.shape[2:] == size else resize.resize_planes(x, size, align_corners)
        return func(*args, **kwargs)


def _by_kernels(method: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    with _ByKernels():
        return method(*args, **kwargs)


def speed_up_logits(model: nn.Module) -> ExitStack:
    """Replaces the two methods in which a segmentor resizes its logits, until the returned context is closed."""
    undo = ExitStack()
    for module in model.modules() if hasattr(model, 'decode_head') and uses_cpu_kernels(model) else ():
        names = [name for name in ('predict_by_feat', 'postprocess_result') if hasattr(module, name)]
        undo.enter_context(
            replace_methods(module, {name: partial(_by_kernels, getattr(module, name)) for name in names})
        )
    return undo
