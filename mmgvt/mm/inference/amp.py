"""Mixed precision on the device at hand: what config/precision.py asks for, unless float32 would be faster."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import ContextManager, Iterator

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.logging import print_log
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from mmengine.runner import BaseLoop
from torch import nn

from ...ops.cpu import library
from ..config.precision import CPU_WRAPPER, GPU_WRAPPER, GPU_WRAPPER_KEYS, PLAIN_WRAPPER, evaluation_dtype
from ..config_nodes import type_name
from ..heads.modules import uses_cpu_kernels

MIN_PARAMETERS = 10_000_000  # in a smaller model, converting the maps costs more than the products save
_BLOCKS_TRAINED_IN_KERNELS = ('nat', 'swin')


@OPTIM_WRAPPERS.register_module()
class CPUAmpOptimWrapper(OptimWrapper):
    """bfloat16 autocast, which needs no loss scaling. mmengine's AmpOptimWrapper refuses a CPU."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast('cpu', torch.bfloat16):
            yield


def has_fast_bfloat16() -> bool:
    """Whether this processor, as torch uses it, multiplies faster in bfloat16: AMD's from Zen 4, or one with AMX."""
    has_amx = getattr(torch.cpu, '_is_amx_tile_supported', lambda: False)()
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_fast = library.bfloat16_level() == library.FAST_BFLOAT16 or has_amx
    return bool(is_fast and has_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def cpu_amp_unsupported_reason(model: nn.Module, training: bool) -> str | None:
    """Returns why bfloat16 would not speed this model up on this CPU, or None. docs/training.md has the times."""
    if not has_fast_bfloat16():
        return 'this processor has no fast bfloat16'
    if not uses_cpu_kernels(model):
        return "on a CPU, bfloat16 is faster only with GVT's own kernels"
    if sum(parameter.numel() for parameter in model.parameters()) < MIN_PARAMETERS:
        return 'on a CPU, a model this small is no faster in bfloat16'
    block = model.get_submodule('backbone').architecture.block  # type: ignore[union-attr]
    if training and block not in _BLOCKS_TRAINED_IN_KERNELS:
        return f'on a CPU, {block} blocks train more slowly in bfloat16'
    return None


def fastest_dtype(model: nn.Module, dtype: torch.dtype, training: bool) -> torch.dtype:
    """Returns `dtype`, or float32 if the model is on a CPU and is no faster in `dtype`. The log then says why."""
    if dtype == torch.float32 or next(model.parameters()).device.type != 'cpu':
        return dtype
    if reason := cpu_amp_unsupported_reason(model, training):
        print_log(f'{"Training" if training else "Prediction"} ignores --amp and stays in float32: {reason}', 'current')
    return torch.float32 if reason else dtype


def autocast_to(model: nn.Module, dtype: torch.dtype) -> ContextManager[object]:
    """Returns an autocast context for the model's device. For float32 it changes nothing."""
    return nullcontext() if dtype == torch.float32 else torch.autocast(next(model.parameters()).device.type, dtype)


def wrapper_for_this_device(settings: dict, model: nn.Module) -> dict:
    """Returns the wrapper's settings for this device. The config keeps its own, so that a run can return to a GPU."""
    kind = type_name(settings) or PLAIN_WRAPPER
    if get_device() != 'cpu' or kind not in (PLAIN_WRAPPER, GPU_WRAPPER, CPU_WRAPPER):
        return settings
    if kind == GPU_WRAPPER:
        print_log(f'Training stays in float32, since {GPU_WRAPPER} needs a GPU', 'current')
    plain = {key: value for key, value in settings.items() if key not in GPU_WRAPPER_KEYS}
    if kind == PLAIN_WRAPPER or (kind == CPU_WRAPPER and fastest_dtype(model, torch.bfloat16, True) != torch.float32):
        return plain
    return {**plain, 'type': PLAIN_WRAPPER}


def dtype_of_wrapper(wrapper: object) -> torch.dtype:
    """Returns the dtype that a built optimiser wrapper trains in."""
    if isinstance(wrapper, AmpOptimWrapper):
        return wrapper.cast_dtype or torch.float16
    return torch.bfloat16 if isinstance(wrapper, CPUAmpOptimWrapper) else torch.float32


def dtype_of_loop(loop: BaseLoop, cfg: Config) -> torch.dtype:
    """Returns the dtype that a built validation or test loop computes in."""
    return evaluation_dtype(cfg) if getattr(loop, 'fp16', False) else torch.float32
