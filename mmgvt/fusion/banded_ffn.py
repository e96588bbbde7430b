"""Runs the FFN's modules on a few rows at a time, so that the hidden layer stays in a CPU's cache."""

from __future__ import annotations

from torch import Tensor

from ..ops.mode import Mode
from .base import eager_cpu_unsupported_reason
from .parts import Block, FFNHalf, opaque_reason
from .slotwise import SlotwiseFusion

HIDDEN_VALUES = 1 << 21  # in one band
_ROWS_PER_HALO_ROW = 8  # in a band, at the least: each halo is computed twice


class BandedFFN(SlotwiseFusion):
    """Serves inference on a CPU, in any precision, with no kernels. Each band has a halo of the rows that it reads."""

    name = 'FFN in bands'

    def mode_unsupported_reason(self, mode: Mode) -> str | None:
        return eager_cpu_unsupported_reason(mode) or mode.inference_unsupported_reason()

    def block_unsupported_reason(self, block: Block, mode: Mode) -> str | None:
        if block.ffn.reach is None:
            return f'the receptive field of the FFN is not known: {opaque_reason(block.ffn.norm, block.ffn.ffn)}'
        return None

    def ffn_branch(self, half: FFNHalf, x: Tensor, mode: Mode) -> Tensor:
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
