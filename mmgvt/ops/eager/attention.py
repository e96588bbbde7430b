"""torch's fused attention, with the derivatives that its kernels lack."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..registry import formula_gradients
from ..torch_state import is_recording, is_transformed

_HAS_CUDNN_ATTENTION = hasattr(torch.backends.cuda, 'enable_cudnn_sdp')  # torch 2.1 has none


def _formula(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.to(q.dtype).transpose(-1, -2)
    return (scores if mask is None else scores + mask).softmax(-1).to(v.dtype) @ v


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Computes attention by any of torch's kernels but cuDNN's, which plans each new shape for up to half a second."""
    if not (q.is_cuda and _HAS_CUDNN_ATTENTION and torch.backends.cuda.cudnn_sdp_enabled()):
        return F.scaled_dot_product_attention(q, k, v, mask)
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return F.scaled_dot_product_attention(q, k, v, mask)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


class _HigherOrder(torch.autograd.Function):
    """Passes a first gradient on to the fused kernel. One that is to be differentiated again takes the formula."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*inputs)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # create_graph=True
            return (None, *formula_gradients(_formula, ctx.saved_tensors, grad))
        return grad, None, None, None, None


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns softmax(q k / sqrt(d) + mask) v, for (B, heads, tokens, d) tensors."""
    if is_recording():
        return F.scaled_dot_product_attention(q, k, v, mask)
    if is_transformed() or q.numel() == 0:
        return _formula(q, k, v, mask)
    out = fused_attention(q, k, v, mask)
    return _HigherOrder.apply(out, q, k, v, mask) if out.requires_grad else out
