"""LayerNorm from NHWC to contiguous NCHW in one pass, for inference."""

from __future__ import annotations

from torch import Tensor

from ..parameters import Norm
from ..registry import define
from . import kernels
from .interface import Extent
from .maps import as_rows, empty


def _run(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    out, norm = empty(x.shape[0], x.shape[3], *x.shape[1:3]), Norm(weight.contiguous(), bias.contiguous(), eps)
    kernels.run('output_norm', Extent(*x.shape[:3]), as_rows(x, 1, x.shape[3]), norm, out.flatten(2))
    return out


output_norm = define(
    'output_norm(Tensor x, Tensor weight, Tensor bias, float eps) -> Tensor',
    _run,
    lambda x, *_: x.new_empty(x.shape[0], x.shape[3], x.shape[1], x.shape[2]),
)
