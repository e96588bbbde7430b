"""The norm at a stage's output."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from . import backends
from .choices import choose
from .cpu.output_norm import output_norm


def layer_norm_to_nchw(
    x: Tensor, channels: int, weight: Tensor | None, bias: Tensor | None, eps: float, backend: str = 'auto'
) -> Tensor:
    """Applies LayerNorm to the last axis of (B, H, W, channels), and returns a contiguous (B, channels, H, W)."""
    mode = backends.checked_mode(backend, x)
    reason = backends.cpu_layer_unsupported_reason(mode) or mode.inference_unsupported_reason()
    if reason is None and not all(backends.is_plain_weight(vector, x.shape[3:], x) for vector in (weight, bias)):
        reason = 'its weights are not plain'
    if choose('output norm', {'cpu': reason}) == 'cpu':
        return output_norm(x, weight, bias, eps)
    return F.layer_norm(x, (channels,), weight, bias, eps).permute(0, 3, 1, 2).contiguous()
