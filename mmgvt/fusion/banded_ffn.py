"""The FFN's own modules, run on a few rows at a time so that the hidden layer stays in a CPU's cache."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from ..blocks import DropPathMasks
from ..layers import add_branch
from ..ops.mode import Mode
from .base import Fusion
from .parts import Block, FFNHalf, opaque_reason

HIDDEN_VALUES = 1 << 21  # in one band
_ROWS_PER_HALO_ROW = 8  # in a band, at the least: each halo is computed twice


def eager_cpu_refusal(mode: Mode) -> str | None:
    """Why a shortcut that depends on the input's size cannot serve a call."""
    if mode.device != 'cpu':
        return f'the input is on {mode.device}'
    return mode.formula_reason() or ('the model is being compiled' if mode.compiling else None)


def eager_cpu_inference_refusal(mode: Mode) -> str | None:
    """The same, for one that has no backward pass."""
    return eager_cpu_refusal(mode) or mode.inference_refusal()


class BandedFFN(Fusion):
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

    def run(self, blocks: Sequence[Block], masks: Sequence[DropPathMasks], x: Tensor, mode: Mode) -> Tensor:
        """The block's own `forward`, with `branch` in place of its norm and FFN."""
        for block, mask in zip(blocks, masks):
            x = block.mixer.plain(x, mask.mixer)
            x = add_branch(x, self.branch(block.ffn, x), block.ffn.shortcut_scale, block.ffn.layer_scale, mask.ffn)
            if block.gate is not None:
                x = block.gate.plain(x)
        return x

    def branch(self, half: FFNHalf, x: Tensor) -> Tensor:
        """Each band is computed with a halo of the rows that it looks at."""
        reach = half.reach or 0
        batch, height, width, _ = x.shape
        rows = max(1, _ROWS_PER_HALO_ROW * reach, HIDDEN_VALUES // (batch * width * half.hidden_channels))
        if rows >= height:
            return half.plain_branch(x)
        out = None
        for top in range(0, height, rows):
            above = min(top, reach)
            band = half.plain_branch(x[:, top - above : top + rows + reach])
            out = band.new_empty(batch, height, *band.shape[2:]) if out is None else out
            out[:, top : top + rows] = band[:, above : above + rows]
        assert out is not None
        return out
