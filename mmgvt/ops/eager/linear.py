"""The grouped linear layer, from (..., groups, in) to (..., groups, out), by two of torch's routes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def by_batched_product(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """Computes the layer as one batched matrix product over strided views."""
    matrices = weight.reshape(groups, -1, weight.shape[1]).transpose(1, 2)
    tokens = x.reshape(-1, groups, weight.shape[1]).transpose(0, 1)
    out = tokens @ matrices if bias is None else torch.baddbmm(bias.reshape(groups, 1, -1), tokens, matrices)
    return out.transpose(0, 1).reshape(*x.shape[:-1], matrices.shape[2])


def by_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """Computes the layer as a grouped 1x1 convolution. On a CPU, oneDNN's can be twice as fast as MKL's product."""
    tokens = x.reshape(1, -1, 1, groups * int(weight.shape[1])).contiguous().permute(0, 3, 1, 2)
    out = F.conv2d(tokens, weight[..., None, None], bias, groups=groups)
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], int(weight.shape[0]) // groups)
