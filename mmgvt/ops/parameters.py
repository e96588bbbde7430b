"""The parameters of a block's layers, or their gradients, as the fusions, the kernels and the export all take them.

Each tensor stacks the groups along its first axis.
"""

from __future__ import annotations

from typing import NamedTuple, Optional

from torch import Tensor

MaybeTensor = Optional[Tensor]


class Linear(NamedTuple):
    """One linear layer per group."""

    weight: Tensor  # (groups * out, in)
    bias: MaybeTensor = None


class Norm(NamedTuple):
    """A LayerNorm over each group's channels. One that `is_fixed` only applies its weight and bias."""

    weight: Tensor  # (groups * width,)
    bias: MaybeTensor = None
    eps: float = 0.0
    is_fixed: bool = False


class Activation(NamedTuple):
    """The exact GELU, or StarReLU: scale * relu(x) ** 2 + bias, with one pair of scalars per group."""

    scale: MaybeTensor = None
    bias: MaybeTensor = None
    is_gelu: bool = False


GELU = Activation(is_gelu=True)


class FeedForward(NamedTuple):
    """The FFN, which computes fc2(activation(fc1(x)))."""

    fc1: Linear
    activation: Activation
    fc2: Linear
