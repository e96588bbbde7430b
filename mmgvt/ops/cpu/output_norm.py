"""LayerNorm from NHWC to contiguous NCHW in one pass, for inference."""

from __future__ import annotations

from torch import Tensor

from ..registry import define
from . import library


def _run(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    out = library.current.empty(x.shape[0], x.shape[3], *x.shape[1:3])
    tokens = library.rows(x).reshape(-1, 1, 1, x.shape[3])
    library.current.call('output_norm', tokens, weight.contiguous(), bias.contiguous(), eps, out.flatten(2))
    return out


output_norm = define(
    'output_norm(Tensor x, Tensor weight, Tensor bias, float eps) -> Tensor',
    _run,
    lambda x, *_: x.new_empty(x.shape[0], x.shape[3], x.shape[1], x.shape[2]),
)
