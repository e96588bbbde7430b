"""Whole NAT and Swin blocks by the CPU kernels, forward and backward."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from ..blocks import DropPathMasks
from ..ops import backends
from ..ops.cpu.block import BlockInputs
from ..ops.cpu.block_operator import fused_block, strips_to_map
from ..ops.cpu.interface import Extent
from ..ops.cpu.kernels import Call
from ..ops.mode import Mode
from .base import Fusion, equal_runs
from .cpu_ffn import ffn_unsupported_reason
from .cpu_halves import CpuHalves
from .cpu_parts import WIDEST_WINDOW, attention_of, ffn_of, gate_of, is_attention, mask_of, mixers_with_groups, norm_of
from .parts import Block, first_opaque_reason


def _run_same_groups(blocks: Sequence[Block], masks: Sequence[DropPathMasks], x: Tensor, mode: Mode) -> Tensor:
    extent, gate = Extent(x.shape[0], x.shape[1], x.shape[2]), None
    call, x = Call(extent, backends.cpu_precision(mode)), x.reshape(extent.tokens, blocks[0].mixer.groups, -1)
    for block, mask in zip(blocks, masks):
        mixers = [attention_of(*slot) for slot in mixers_with_groups(block.mixer)]
        factors = mask_of(mask.mixer), mask_of(mask.ffn)
        layers = norm_of(block.mixer.norm), mixers, norm_of(block.ffn.norm), ffn_of(block.ffn)
        x, mean = fused_block(call, BlockInputs(x, gate, factors, *layers), mode.gradients)
        gate = None if block.gate is None else gate_of(block.gate, mean)
    return strips_to_map(x, gate, list(extent))


class CpuBlocks(Fusion):
    """Serves training and inference, with one operator for each block. Blocks hand the map on as strips."""

    name = 'cpu fused blocks'

    def mode_unsupported_reason(self, mode: Mode) -> str | None:
        return backends.cpu_layer_unsupported_reason(mode)

    def block_unsupported_reason(self, block: Block, mode: Mode) -> str | None:
        half, reason = block.mixer, first_opaque_reason(block) or ffn_unsupported_reason(block.ffn)
        if reason:
            return reason
        if not all([mixer is None or is_attention(mixer) for mixer in (half.local_mixer, half.global_mixer)]):
            return f'its windows are over {WIDEST_WINDOW} wide'
        if half.shortcut_scale is not None:
            return 'the mixer scales its shortcut'
        return 'the two halves differ in groups' if half.groups != block.ffn.groups else None

    def run(self, blocks: Sequence[Block], masks: Sequence[DropPathMasks], x: Tensor, mode: Mode) -> Tensor:
        # Eager inference needs no operator, and `CpuHalves` works in place.
        if not CpuHalves().mode_unsupported_reason(mode) and not any(block.drop_path for block in blocks):
            return CpuHalves().run(blocks, masks, x, mode)
        for start, end in equal_runs([block.mixer.groups for block in blocks]):
            x = _run_same_groups(blocks[start:end], masks[start:end], x, mode)
        return x
