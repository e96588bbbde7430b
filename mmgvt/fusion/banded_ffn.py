"""The FFN's own modules, run on a few rows at a time so that the hidden layer stays in a CPU's cache."""

from __future__ import annotations

from torch import Tensor

from ..ops.mode import Mode
from .base import eager_cpu_inference_refusal
from .parts import Block, FFNHalf, opaque_reason
from .slotwise import SlotwiseFusion

HIDDEN_VALUES = 1 << 21  # in one band
_ROWS_PER_HALO_ROW = 8  # in a band, at the least: each halo is computed twice


class BandedFFN(SlotwiseFusion):
    """Serves inference on a CPU, in any precision, and needs no kernels."""

    name = 'FFN in bands'

    def mode_refusal(self, mode: Mode) -> str | None:
        """It needs eager inference on a CPU."""
        return eager_cpu_inference_refusal(mode)

    def block_refusal(self, block: Block, mode: Mode) -> str | None:
        """It needs to know how far the branch looks."""
        if block.ffn.reach is None:
            return f'it is not known how far the FFN looks: {opaque_reason(block.ffn.norm, block.ffn.ffn)}'
        return None

    def ffn_branch(self, half: FFNHalf, x: Tensor, mode: Mode) -> Tensor:
        """Each band is computed with a halo of the rows that it looks at."""
        reach = half.reach or 0
        batch, height, width, _ = x.shape
        rows = max(1, _ROWS_PER_HALO_ROW * reach, HIDDEN_VALUES // (batch * width * half.hidden_channels))
        if rows >= height:
            return super().ffn_branch(half, x, mode)
        out = None
        for top in range(0, height, rows):
            above = min(top, reach)
            band = super().ffn_branch(half, x[:, top - above : top + rows + reach], mode)
            out = band.new_empty(batch, height, *band.shape[2:]) if out is None else out
            out[:, top : top + rows] = band[:, above : above + rows]
        assert out is not None
        return out
