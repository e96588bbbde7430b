"""When a fused kernel may stand in for a block's modules, and the FFN half of a block by each such kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..layers import FFN, Gate, GroupedLinear, GroupedNorm, split_groups
from ..ops import backends
from ..ops.backends import untouched
from ..ops.cpu.feed_forward import norm_ffn
from ..ops.triton import MAX_FFN_WIDTH, ffn_with_mean

PLAIN_FFN = (GroupedNorm, FFN, GroupedLinear, nn.GELU, nn.Identity)
_HIDDEN_PIECE = 1 << 21


def runs_natively(block: Any, x: Tensor) -> bool:
    return backends.runs_natively(block.spec.backend, x, block.norm1.weight)


def has_plain_ffn(block: Any) -> bool:
    if block.spec.ffn_output_act or not (untouched(block.norm2, PLAIN_FFN) and untouched(block.ffn, PLAIN_FFN)):
        return False
    return type(block.ffn.act) is nn.GELU and all(weight is not None for weight in ffn_weights(block))


def ffn_weights(block: Any) -> list[Tensor]:
    norm, fc1, fc2 = block.norm2, block.ffn.fc1, block.ffn.fc2
    return [norm.weight, norm.bias, fc1.weight, fc1.bias, fc2.weight, fc2.bias]


def feed_forward(block: Any, x: Tensor) -> Tensor:
    """ffn(norm2(x)) on (B, H, W, C)."""
    if runs_natively(block, x) and has_plain_ffn(block):
        return norm_ffn(x, ffn_weights(block), block.norm2.eps)
    x = split_groups(x, block.ffn_groups)
    if backends.is_eager_cpu_inference(x) and _is_local(block):
        return _in_bands(block, x).flatten(3)
    return block.ffn(block.norm2(x)).flatten(3)


def _is_local(block: Any) -> bool:
    """Each class must state its own `reach`, since a subclass may look further than its parent."""
    parts = [*block.norm2.modules(), *block.ffn.modules()]
    stated = all('reach' in vars(type(module)) for module in (block.norm2, block.ffn))
    return stated and not any(part.training or part._forward_hooks or part._forward_pre_hooks for part in parts)


def _in_bands(block: Any, x: Tensor) -> Tensor:
    """A few rows at a time, so that the hidden layer stays in the cache."""
    out, reach = x.new_empty(x.shape), block.ffn.reach
    rows = max(1 + 7 * reach, _HIDDEN_PIECE // (len(x) * x.shape[2] * len(block.ffn.fc1.weight)))
    for top in range(0, x.shape[1], rows):
        above = min(top, reach)
        band = block.ffn(block.norm2(x[:, top - above : top + rows + reach]))
        out[:, top : top + rows] = band[:, above : above + rows]
    return out


def is_inference(block: Any) -> bool:
    return not (torch.is_grad_enabled() or (block.training and block.spec.drop_path))


def has_triton_tail(block: Any, x: Tensor) -> bool:
    return (
        is_inference(block)
        and backends.choose(block.spec.backend.replace('natten', 'torch'), x) == 'triton'
        and has_plain_ffn(block)
        and block.norm2.width <= MAX_FFN_WIDTH
        and block.shortcut_scale2 is None
        and (block.gate is None or untouched(block.gate, (Gate,)))
    )


def triton_tail(block: Any, x: Tensor) -> Tensor:
    """Norm, FFN, shortcut and the gate's mean in one kernel; then the gate."""
    weights = ffn_weights(block)
    if x.is_cuda and torch.is_autocast_enabled():
        weights[2], weights[4] = (weight.to(torch.get_autocast_gpu_dtype()) for weight in (weights[2], weights[4]))
    out, mean = ffn_with_mean(x, weights, block.gamma2, block.norm2.eps)
    return out if block.gate is None else out * block.gate.scale(mean)[:, None, None]
