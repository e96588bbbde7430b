"""Operators that CUDA has and a CPU lacks, or is very slow at, in terms of those that a CPU has."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

PRODUCTS = {'mm', 'bmm', 'addmm', 'baddbmm', 'baddbmm_', 'convolution', 'convolution_backward'}
_HALF = (torch.float16, torch.bfloat16)


def _rows(x: Tensor) -> Tensor:
    """Reshapes (N, C, ...) to (N * ..., C) in float32."""
    return x.movedim(1, -1).flatten(0, -2).float()


def _like(rows: Tensor, x: Tensor) -> Tensor:
    return torch.empty_like(x).copy_(rows.view(x.movedim(1, -1).shape).movedim(-1, 1))


def _batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_rows(x), 0, correction=0)
    return mean, (variance + eps).rsqrt()


def _batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.float().sum()
    shares = counts.float() / total
    mean = shares @ means
    variance = shares @ (invstds**-2 - eps + (means - mean) ** 2)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scaled = (_rows(x) - mean) * (invstd if weight is None else invstd * weight)
    return _like(scaled if bias is None else scaled + bias, x)


def _batch_norm_backward_reduce(grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, *_: object) -> tuple:
    sum_dy, sum_dy_xmu = _rows(grad).sum(0), (_rows(grad) * (_rows(x) - mean)).sum(0)
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


def _batch_norm_backward_elemt(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    centred = _rows(grad) - (sum_dy + (_rows(x) - mean) * invstd**2 * sum_dy_xmu) / counts.sum()
    return _like(centred * (invstd if weight is None else invstd * weight), x)


_OF_SYNC_BATCH_NORM = dict(
    batch_norm_stats=_batch_norm_stats,
    batch_norm_gather_stats_with_counts=_batch_norm_gather_stats_with_counts,
    batch_norm_elemt=_batch_norm_elemt,
    batch_norm_backward_reduce=_batch_norm_backward_reduce,
    batch_norm_backward_elemt=_batch_norm_backward_elemt,
)


def as_cuda_would(operator: OpOverload, arguments: tuple, named: dict) -> object:
    """Runs an operator on CPU or meta tensors, accepting all that its CUDA kernel accepts."""
    name, first = operator.overloadpacket.__name__, arguments[0] if arguments else None
    if name in PRODUCTS and first.dtype in _HALF and first.is_cpu:
        wide, wide_named = tree_map_only(Tensor, Tensor.float, (arguments, named))
        out, target = operator(*wide, **wide_named), first if name.endswith('_') else named.get('out')
        return tree_map_only(Tensor, lambda x: x.to(first.dtype), out) if target is None else target.copy_(out)
    if name in ('_softmax', '_log_softmax') and arguments[2]:  # from half to float
        return operator(first.float(), arguments[1], False)
    if name in ('_softmax_backward_data', '_log_softmax_backward_data'):
        return operator(*arguments[:3], first.dtype).to(arguments[3])
    return _OF_SYNC_BATCH_NORM.get(name, operator)(*arguments, **named)


def _autocast(*tensors: Tensor | None) -> tuple:
    if not torch.is_autocast_enabled('cuda'):
        return tensors
    dtype = torch.get_autocast_dtype('cuda')
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tensors)


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Calls the kernel that `scaled_dot_product_attention` takes on a GPU without cuDNN, on meta tensors only."""
    q, k, v, mask = _autocast(q, k, v, mask)
    if mask is None and q.dtype in _HALF:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0]
    if mask is not None and mask.stride(-2) % 8:  # torch copies such a mask into aligned rows
        mask = F.pad(mask, (0, -mask.shape[-1] % 8))[..., : mask.shape[-1]]
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, mask, torch.is_grad_enabled())[0]


def formula_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *options: object, **named: object
) -> Tensor:
    """Computes `scaled_dot_product_attention` by torch's formula, since choosing a kernel would ask the driver."""
    if query.is_cuda:
        query, key, value, attn_mask = _autocast(query, key, value, attn_mask)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
        with torch.autocast('cuda', enabled=False):
            return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, *options, **named)[0]
    return torch._C._nn.scaled_dot_product_attention(query, key, value, attn_mask, *options, **named)
