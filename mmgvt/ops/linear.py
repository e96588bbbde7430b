"""The grouped linear layer."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from . import backends
from .choices import choose
from .cpu import linear as cpu
from .eager import linear as eager
from .mode import Mode
from .torch_state import PLAIN_TENSORS


def _cpu_unsupported_reason(mode: Mode, x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    reason = backends.cpu_layer_unsupported_reason(mode)
    if reason is not None:
        return reason
    plain_bias = bias is None or backends.is_plain_weight(bias, weight.shape[:1], x)
    return None if backends.is_plain_weight(weight, weight.shape, x) and plain_bias else 'its weights are not plain'


def _are_plain(weight: Tensor, bias: Tensor | None) -> bool:
    return all(x is None or type(x) in PLAIN_TENSORS for x in (weight, bias))


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, backend: str = 'auto') -> Tensor:
    """Maps (..., groups, in) to (..., groups, out), with a (groups * out, in) weight and a (groups * out,) bias."""
    mode = backends.checked_mode(backend, x)
    if not mode.exporting and (x.shape[-2:] != (groups, weight.shape[1]) or weight.shape[0] % groups):
        raise ValueError(f'An input of {tuple(x.shape)} does not fit {groups} groups with weight {tuple(weight.shape)}')
    if choose('linear layers', {'cpu': _cpu_unsupported_reason(mode, x, weight, bias)}) == 'cpu':
        return cpu.linear(x, weight, bias, backends.cpu_precision(mode))
    if mode.device == 'cpu' and not (mode.empty or mode.transformed):  # torch 2.1's vmap gets its gradients wrong
        return eager.by_convolution(x, weight, bias, groups)
    if groups == 1:
        return F.linear(x, weight, bias)
    if mode.device == 'cuda' and not (mode.compiling or mode.formula_reason()) and _are_plain(weight, bias):
        return eager.strided_linear(x, weight, bias, mode.compute_dtype)
    return eager.by_batched_product(x, weight, bias, groups)
