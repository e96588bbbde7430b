"""Neighbourhood attention: one differentiable operator in front of every backend."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

from . import backends, natten
from .choices import choose
from .cpu import neighborhood as cpu
from .eager import neighborhood_cpu, neighborhood_formula, neighborhood_gpu
from .mode import Mode
from .registry import Derivative, Gradients, define
from .triton import operators as triton
from .triton.probes import ATTENTION, probes_for
from .triton.shapes import Attention

_QKV_AXIS = 4
_SETTINGS = 'Tensor? bias, int kernel, int dilation, str path'


def _kernels(path: str, q: Tensor) -> ModuleType:
    """Returns the module whose `forward` and `backward` compute `path`, on (B, H, W, groups, heads, d) tensors."""
    if path == 'cpu':
        return cpu
    return neighborhood_cpu if q.is_cpu else neighborhood_gpu


def _run(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int, path: str) -> Tensor:
    return _kernels(path, q).forward(q, k, v, bias, kernel, dilation).to(q.dtype)


def _run_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int, path: str
) -> tuple[Tensor, Tensor]:
    dqkv, dbias = _kernels(path, q).backward(grad, q, k, v, bias, kernel, dilation)
    if bias is None:
        return dqkv.to(q.dtype), q.new_empty(0)
    return dqkv.to(q.dtype), bias.new_empty(bias.shape).copy_(dbias)


def _allocate_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *_: object
) -> tuple[Tensor, Tensor]:
    dqkv = q.new_empty(*q.shape[:_QKV_AXIS], 3, *q.shape[_QKV_AXIS:])
    return dqkv, q.new_empty(0) if bias is None else bias.new_empty(bias.shape)


def _formula(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int, *_: str) -> Tensor:
    out = neighborhood_formula.attend(q.flatten(3, 4), k.flatten(3, 4), v.flatten(3, 4), bias, kernel, dilation)
    return out.reshape(q.shape)


def _gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *settings: object) -> Gradients:
    dqkv, dbias = _backward(grad, q, k, v, bias, *settings)
    return (*dqkv.unbind(_QKV_AXIS), None if bias is None else dbias)


def _packed_gradients(grad: Tensor, qkv: Tensor, bias: Tensor | None, *settings: object) -> Gradients:
    dqkv, dbias = _backward(grad, *qkv.unbind(_QKV_AXIS), bias, *settings)
    return dqkv, None if bias is None else dbias


_backward = define(
    f'neighborhood_backward(Tensor grad, Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor)',
    _run_backward,
    _allocate_backward,
)
_separate = define(
    f'neighborhood(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> Tensor',
    _run,
    lambda q, *_: q.new_empty(q.shape),
    Derivative(_gradients, _formula),
)
_packed = define(
    f'packed_neighborhood(Tensor qkv, {_SETTINGS}) -> Tensor',
    lambda qkv, *rest: _run(*qkv.unbind(_QKV_AXIS), *rest),
    lambda qkv, *_: qkv.new_empty(qkv.select(_QKV_AXIS, 0).shape),
    Derivative(_packed_gradients, lambda qkv, *rest: _formula(*qkv.unbind(_QKV_AXIS), *rest)),
)


def choose_path(mode: Mode, has_bias: bool, attention: Attention | None = None, dilation: int = 1) -> str:
    """Returns 'cpu', 'natten' or 'triton'; or for eager torch, 'torch' (in tiles) or the slower 'formula'."""
    if has_bias and mode.backend == 'natten':
        backends.require('natten', backends.NATTEN_HAS_NO_BIAS)
    triton_limit = None if attention is None or mode.exporting else attention.unsupported_reason()
    if mode.backend == 'triton' and not mode.formula_reason():
        backends.require('triton', triton_limit)
    natten_reason = backends.NATTEN_HAS_NO_BIAS if has_bias else backends.unsupported_reason('natten', mode)
    triton_reason = triton_limit or backends.unsupported_reason('triton', mode._replace(compute_dtype=mode.dtype))
    if natten_reason and attention is not None and not triton_reason:
        probes = probes_for(ATTENTION, attention, mode.dtype, mode.dtype, mode.gradients, dilation)
        triton_reason = backends.self_test_failure(mode, probes)
    reasons = {
        'cpu': backends.unsupported_reason('cpu', mode),
        'natten': natten_reason,
        'triton': triton_reason,
        'torch': None if mode.device == 'meta' else mode.formula_reason(),  # on meta it only gives the shape
    }
    return choose('neighbourhood attention', reasons, fallback='formula')


def _check_settings(heads: int, kernel_size: int, dilation: int, bias: Tensor | None) -> None:
    if not isinstance(kernel_size, int) or kernel_size < 1 or kernel_size % 2 == 0:
        raise ValueError(f'kernel_size must be a positive odd integer, got {kernel_size!r}')
    if not isinstance(dilation, int) or dilation < 1:
        raise ValueError(f'dilation must be a positive integer, got {dilation!r}')
    table = (heads, 2 * kernel_size - 1, 2 * kernel_size - 1)
    if bias is not None and not torch.jit.is_tracing() and bias.shape != table:
        raise ValueError(f'bias must have shape {table}, got {tuple(bias.shape)}')


def _triton_attention(qkv: Tensor, kernel_size: int) -> Attention:
    groups, _, heads, d = qkv.shape[3:]
    return Attention(groups, 0, heads, d, kernel_size, windows=0, grid=0)


def _by_triton(qkv: Tensor, bias: Tensor | None, kernel: int, dilation: int) -> Tensor:
    attention = _triton_attention(qkv, kernel)
    entries = (attention.local_groups * attention.heads, (2 * kernel - 1) ** 2)
    table = qkv.new_zeros(entries) if bias is None else bias.reshape(entries)
    out = triton.local_attention(qkv.flatten(3).flatten(0, 2), table, qkv.shape[:3], attention, dilation)
    return out.view(*qkv.shape[:_QKV_AXIS], *qkv.shape[_QKV_AXIS + 1 :])


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, kernel: int, dilation: int, path: str) -> Tensor:
    if path == 'natten':
        return natten.attend(q.flatten(3, 4), k.flatten(3, 4), v.flatten(3, 4), kernel, dilation).reshape(q.shape)
    if path == 'triton':
        return _by_triton(torch.stack([q, k, v], _QKV_AXIS), bias, kernel, dilation)
    if path == 'formula':
        return _formula(q, k, v, bias, kernel, dilation)
    return _separate(q, k, v, bias, kernel, dilation, path)


def packed_neighborhood_attention(
    qkv: Tensor, kernel_size: int, dilation: int = 1, bias: Tensor | None = None, backend: str = 'auto'
) -> Tensor:
    """Computes `neighborhood_attention` from (B, H, W, groups, 3, heads, d) to (B, H, W, groups, heads, d).

    A block passes its qkv in this form, and takes its gradient back, without a copy.
    """
    _check_settings(qkv.shape[3] * qkv.shape[5], kernel_size, dilation, bias)
    if bias is not None and bias.device != qkv.device:
        raise ValueError(f'bias is on {bias.device}, and qkv on {qkv.device}')
    mode = backends.checked_mode(backend, qkv)
    path = choose_path(mode, bias is not None, _triton_attention(qkv, kernel_size), dilation)
    if path == 'triton':
        return _by_triton(qkv, bias, kernel_size, dilation)
    if path in ('cpu', 'torch'):
        return _packed(qkv, bias, kernel_size, dilation, path)
    q, k, v = qkv.unbind(_QKV_AXIS)
    return _attend(q, k, v, bias, kernel_size, dilation, path)


def neighborhood_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: int,
    dilation: int = 1,
    bias: Tensor | None = None,
    backend: str = 'auto',
) -> Tensor:
    """Each query attends to the `kernel_size` x `kernel_size` nearest keys of its dilation class.

    At a border the window slides inward. Along an axis too short for it, a query sees its whole class.

    Args:
        q, k, v: (B, H, W, heads, d). Scores are scaled by d ** -0.5.
        bias: (heads, 2 * kernel_size - 1, 2 * kernel_size - 1), indexed by key minus query, rows first.
        backend: 'auto', 'torch', 'cpu', 'triton' or 'natten'.
    """
    if not torch.jit.is_tracing() and (q.dim() != 5 or q.shape != k.shape or q.shape != v.shape or 0 in q.shape[1:]):
        shapes = q.shape, k.shape, v.shape
        raise ValueError(f'q, k and v must share one (B, H, W, heads, d), where only B may be 0; got {shapes}')
    _check_settings(q.shape[3], kernel_size, dilation, bias)
    if any(x.device != q.device or not x.is_floating_point() for x in (q, k, v, bias) if x is not None):
        raise ValueError('q, k, v and bias must be floating-point tensors on one device')
    mode = backends.checked_mode(backend, v)
    attention = Attention(1, 0, q.shape[3], q.shape[4], kernel_size, windows=0, grid=0)
    path = choose_path(mode, bias is not None, attention, dilation)
    q, k, v = (x.to(v.dtype).unsqueeze(3) for x in (q, k, v))
    return _attend(q, k, v, bias, kernel_size, dilation, path).flatten(3, 4)
