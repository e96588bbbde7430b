"""The FFN's half of a block in one CPU kernel, forward and backward. The hidden layer is never stored."""

from __future__ import annotations

from torch import Tensor

from ..ops import backends
from ..ops.cpu.feed_forward import ffn_half
from ..ops.mode import Mode
from ..ops.parameters import FeedForward, Norm
from .cpu_parts import ffn_of, mask_of, norm_of
from .parts import Block, FFNHalf, opaque_reason
from .slotwise import SlotwiseFusion


def ffn_unsupported_reason(half: FFNHalf) -> str | None:
    """Returns why the CPU kernels have no backward pass for this FFN half, or None."""
    if not (isinstance(half.norm, Norm) and isinstance(half.ffn, FeedForward)):
        return opaque_reason(half.norm, half.ffn)
    if not half.ffn.activation.is_gelu:
        return 'ffn.act is a StarReLU'
    if half.norm.bias is None or half.ffn.fc1.bias is None or half.ffn.fc2.bias is None:
        return 'norm2 or the FFN lacks a bias'
    return 'the FFN scales its shortcut' if half.shortcut_scale is not None else None


class CpuFFN(SlotwiseFusion):
    """Serves training and inference, around any mixer."""

    name = 'cpu fused FFN'

    def mode_unsupported_reason(self, mode: Mode) -> str | None:
        return backends.cpu_layer_unsupported_reason(mode)

    def block_unsupported_reason(self, block: Block, mode: Mode) -> str | None:
        return ffn_unsupported_reason(block.ffn)

    def ffn_half(self, half: FFNHalf, x: Tensor, mask: Tensor | None, mode: Mode) -> Tensor:
        assert isinstance(half.norm, Norm)
        if not backends.is_plain_weight(half.norm.weight, x.shape[3:], x) or (mask is not None and len(mask) != len(x)):
            return super().ffn_half(half, x, mask, mode)  # an opaque mixer has changed the map
        norm, (fc1, _, fc2) = norm_of(half.norm), ffn_of(half)
        return ffn_half(x, mask_of(mask), norm.weight, norm.bias, *fc1, *fc2, norm.eps, backends.cpu_precision(mode))
