"""Activations that torch lacks."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .torch_state import is_transformed


def star_relu(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Returns scale * relu(x) ** 2 + bias, computed in the precision of `scale`."""
    positive = F.relu(x).to(scale.dtype)
    if torch.is_grad_enabled() or is_transformed():
        out = torch.addcmul(bias, positive * positive, scale)
    else:
        out = positive.mul_(positive).mul_(scale).add_(bias)
    if x.dtype == torch.float16:  # the square of anything above 256 would be infinite
        out = out.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
    return out.to(x.dtype)
