"""The kernels as three differentiable operators: a run of blocks, local attention, and the grouped norm.

Each returns its result, followed by what its backward pass needs.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence, cast

import torch
from torch import Tensor

from ..registry import Gradients, SavingDerivative, define
from . import buffers
from .buffers import Outputs, PackedBlocks
from .shapes import Attention, Geometry

# A run of blocks


class Settings(NamedTuple):
    """The arguments of `blocks_forward` after its tensors."""

    steps: list[int]  # each block's dilation or shift
    geometry: list[int]
    mixer_eps: float
    ffn_eps: float
    gate_offset: float  # is added to the gates' biases
    dtype: torch.dtype  # of the matrix products
    training: bool = False


def _allocate_blocks(x: Tensor, linears: Tensor, *arguments: object) -> list[Tensor]:
    steps, geometry, *_, dtype, training = Settings._make(arguments[len(PackedBlocks._fields) - 1 :])
    outputs = buffers.outputs(x, linears, Geometry.from_ints(geometry), len(steps), dtype, training)
    return outputs.flatten() if training else [outputs.out]


def _run_blocks(x: Tensor, *arguments: object) -> list[Tensor]:
    from .forward import forward
    from .launch import on_device_of
    from .run import Run

    count = len(PackedBlocks._fields)
    packed, settings = PackedBlocks._make(arguments[:count]), Settings._make(arguments[count:])
    x, geometry = x.contiguous(), Geometry.from_ints(settings.geometry)
    outputs = buffers.outputs(x, packed.linears, geometry, len(settings.steps), settings.dtype, settings.training)
    outputs.linears.copy_(packed.linears)
    run = Run(outputs, packed, settings.steps, geometry)
    with on_device_of(x):
        forward(run, x, settings.mixer_eps, settings.ffn_eps, settings.gate_offset)
    return outputs.flatten() if settings.training else [outputs.out]


def _run_blocks_backward(grad: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    from .backward import backward
    from .launch import on_device_of
    from .run import Run

    tables, vectors, scales, gate_weights, masks, steps, sizes = arguments
    geometry = Geometry.from_ints(sizes)
    outputs = Outputs.unflatten(saved, geometry)
    packed = PackedBlocks(outputs.linears, tables, vectors, scales, gate_weights, gate_biases=None, masks=masks)
    with on_device_of(grad):
        return backward(Run(outputs, packed, steps, geometry), grad.contiguous())


def _allocate_blocks_backward(grad: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    tables, vectors, scales, gate_weights, *_ = arguments
    gate_biases = None if gate_weights is None else gate_weights[:, 0]
    parameters = saved[1], tables, vectors, scales, gate_weights, gate_biases
    dparameters = [x.new_empty(x.shape, dtype=torch.float32) for x in parameters if x is not None]
    return [grad.new_empty(grad.shape), *dparameters]


def _blocks_gradients(grad: Tensor, saved: Sequence[Tensor], *arguments: object) -> Gradients:
    tables, vectors, scales, gate_weights, gate_biases, masks, steps, geometry, *_ = arguments
    found = iter(blocks_backward(grad, list(saved), tables, vectors, scales, gate_weights, masks, steps, geometry))
    dx, dlinears = next(found), next(found)
    others = [None if x is None else next(found) for x in (tables, vectors, scales, gate_weights, gate_biases)]
    return (dx, dlinears, *others, None)


blocks_backward = define(
    'fused_blocks_backward(Tensor grad, Tensor[] saved, Tensor? tables, Tensor vectors, Tensor? scales, '
    'Tensor? gate_weights, Tensor? masks, int[] steps, int[] geometry) -> Tensor[]',
    _run_blocks_backward,
    _allocate_blocks_backward,
)
blocks_forward = define(
    'fused_blocks(Tensor x, Tensor linears, Tensor? tables, Tensor vectors, Tensor? scales, Tensor? gate_weights, '
    'Tensor? gate_biases, Tensor? masks, int[] steps, int[] geometry, float mixer_eps, float ffn_eps, '
    'float gate_offset, ScalarType dtype, bool training) -> Tensor[]',
    _run_blocks,
    _allocate_blocks,
    SavingDerivative(_blocks_gradients, unneeded=2),
)


# Local attention


def _allocate_attention(qkv: Tensor, tables: Tensor, size: list[int], sizes: list[int], step: int) -> list[Tensor]:
    tokens, attention = size[0] * size[1] * size[2], Attention(*sizes)
    logsum = qkv.new_empty(tokens, attention.local_groups * attention.heads, dtype=torch.float32)
    return [qkv.new_empty(tokens, qkv.shape[1] // 3), logsum]


def _run_attention(qkv: Tensor, tables: Tensor, size: list[int], sizes: list[int], step: int) -> list[Tensor]:
    from .attention import Maps
    from .launch import Buffers, on_device_of

    out, logsum = _allocate_attention(qkv, tables, size, sizes, step)
    maps = Maps(Attention(*sizes), size[0], size[1], size[2], qkv.device)
    shared, stacked = maps.forward_tensors(tables, 1)
    shared.update(qkv=qkv.contiguous(), pooled=None, mixed=out, logsum=logsum)
    with on_device_of(qkv):
        for launch in maps.bind_forward(Buffers(shared, stacked), [step]):
            launch(0)
    return [out, logsum]


def _run_attention_backward(
    grad: Tensor, saved: list[Tensor], qkv: Tensor, tables: Tensor, size: list[int], sizes: list[int], step: int
) -> list[Tensor]:
    from .attention import Maps
    from .launch import Buffers, on_device_of

    maps = Maps(Attention(*sizes), size[0], size[1], size[2], qkv.device)
    (mixed, logsum), dqkv = saved, qkv.new_empty(qkv.shape)
    shared, stacked = maps.backward_tensors(tables, 1, logsum)
    shared.update(qkv=qkv.contiguous(), pooled=None, mixed=mixed, logsum=logsum, dmixed=grad.contiguous(), dqkv=dqkv)
    with on_device_of(qkv):
        tensors = Buffers(shared, stacked)
        for launch in maps.bind_backward(tensors, [step]):
            launch(0)
        return [dqkv, cast(Tensor, maps.table_grads(tensors))]


_attention_backward = define(
    'local_attention_backward(Tensor grad, Tensor[] saved, Tensor qkv, Tensor tables, SymInt[] size, int[] attention, '
    'int step) -> Tensor[]',
    _run_attention_backward,
    lambda grad, saved, qkv, tables, *_: [
        qkv.new_empty(qkv.shape),
        tables.new_empty(tables.shape, dtype=torch.float32),
    ],
)
_attention = define(
    'local_attention(Tensor qkv, Tensor tables, SymInt[] size, int[] attention, int step) -> Tensor[]',
    _run_attention,
    _allocate_attention,
    SavingDerivative(lambda grad, saved, *arguments: _attention_backward(grad, list(saved), *arguments)),
)


def local_attention(qkv: Tensor, tables: Tensor, size: Sequence[int], attention: Attention, step: int) -> Tensor:
    """Computes attention from (tokens, groups * 3 * width) to (tokens, groups * width), on maps of (B, H, W) `size`.

    Windows take their padding tokens after all others. `tables` is (groups * heads, entries).
    """
    return _attention(qkv, tables, list(size), list(attention), step)[0]


# The norm


def _allocate_norm(
    x: Tensor, bias: Tensor, weight: Tensor, groups: int, eps: float, dtype: torch.dtype, training: bool
) -> list[Tensor]:
    """Allocates the result and, for training, the standardised input and each group's mean and inverse deviation."""
    out = x.new_empty(x.shape, dtype=dtype)
    if not training:
        return [out]
    return [out, out.new_empty(x.shape), x.new_empty(*x.shape[:3], groups, 2, dtype=torch.float32)]


def _run_norm(
    x: Tensor, bias: Tensor, weight: Tensor, groups: int, eps: float, dtype: torch.dtype, training: bool
) -> list[Tensor]:
    from .norm import forward

    out, *saved = _allocate_norm(x, bias, weight, groups, eps, dtype, training)
    forward(x.contiguous(), weight.contiguous(), bias.contiguous(), groups, eps, out, saved)
    return [out, *saved]


def _run_norm_backward(grad: Tensor, values: Tensor, statistics: Tensor, weight: Tensor, groups: int) -> list[Tensor]:
    from .norm import backward

    return backward(grad.contiguous(), values, statistics, weight.contiguous(), groups)


def _norm_gradients(grad: Tensor, saved: Sequence[Tensor], weight: Tensor, groups: int, *_: object) -> Gradients:
    dx, (dweight, dbias) = _norm_backward(grad, saved[1], saved[2], weight, groups)
    return dx, dbias, dweight


_norm_backward = define(
    'grouped_norm_backward(Tensor grad, Tensor values, Tensor statistics, Tensor weight, int groups) -> Tensor[]',
    _run_norm_backward,
    lambda grad, values, statistics, weight, _: [weight.new_empty(grad.shape), statistics.new_empty(2, grad.shape[3])],
)
_norm = define(
    'grouped_norm(Tensor x, Tensor bias, Tensor weight, int groups, float eps, ScalarType dtype, bool training) '
    '-> Tensor[]',
    _run_norm,
    _allocate_norm,
    SavingDerivative(_norm_gradients, unneeded=2),
)


def grouped_norm(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, dtype: torch.dtype) -> Tensor:
    """Applies a LayerNorm to each group's channels of (B, H, W, C), and returns it in `dtype`."""
    training = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or bias.requires_grad)
    return _norm(x, bias, weight, groups, eps, dtype, training)[0]
