"""Triton kernels. This file imports no Triton: the kernels are loaded when first called."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..registry import define

MAX_FFN_WIDTH = 256  # a wider group's tokens and weights would not fit in shared memory


def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    from . import feed_forward

    return feed_forward.forward(*arguments)


ffn_with_mean = define(
    'ffn_with_mean(Tensor x, Tensor[] weights, Tensor? gamma, float eps) -> (Tensor, Tensor)',
    _run,
    lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape[0], x.shape[3])),
)
