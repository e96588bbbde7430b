"""The one restatement of `GroupedBlock.forward`, for the fusions that speed up only some slots of a block."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ..blocks.base import DropPathMasks, add_branch
from ..layers import split_groups
from ..ops.mode import Mode
from .base import Fusion
from .parts import Block, FFNHalf, Mixer, MixerHalf


class SlotwiseFusion(Fusion):
    """Computes each step of a block by the block's modules. A subclass overrides the steps that it speeds up."""

    def run(self, blocks: Sequence[Block], masks: Sequence[DropPathMasks], x: Tensor, mode: Mode) -> Tensor:
        for block, mask in zip(blocks, masks):
            x = self.ffn_half_and_gate(block, self.mixer_half(block.mixer, x, mask.mixer, mode), mask, mode)
        return x

    def mixer_half(self, half: MixerHalf, x: Tensor, mask: Tensor | None, mode: Mode) -> Tensor:
        if half.position is not None:
            x = x + half.position.module(x)
        normed = self.norm(half, x, mode)
        mixers = [mixer for mixer in (half.local_mixer, half.global_mixer) if mixer is not None]
        if len(mixers) == 1:
            branch = self.mixer(mixers[0], normed).flatten(3)
        else:
            inputs = normed.split([half.groups - half.global_groups, half.global_groups], 3)
            branch = torch.cat([self.mixer(mixer, part).flatten(3) for mixer, part in zip(mixers, inputs)], 3)
        return add_branch(x, branch, half.shortcut_scale, half.layer_scale, mask)

    def ffn_half_and_gate(self, block: Block, x: Tensor, masks: DropPathMasks, mode: Mode) -> Tensor:
        x = self.ffn_half(block.ffn, x, masks.ffn, mode)
        return x if block.gate is None else block.gate.module(x)

    def ffn_half(self, half: FFNHalf, x: Tensor, mask: Tensor | None, mode: Mode) -> Tensor:
        return add_branch(x, self.ffn_branch(half, x, mode), half.shortcut_scale, half.layer_scale, mask)

    def ffn_branch(self, half: FFNHalf, x: Tensor, mode: Mode) -> Tensor:
        return half.ffn_module(self.norm(half, x, mode)).flatten(3)

    def norm(self, half: MixerHalf | FFNHalf, x: Tensor, mode: Mode) -> Tensor:
        """Applies a half's norm to (B, H, W, C), and returns (B, H, W, groups, width)."""
        return half.norm_module(split_groups(x, half.groups))

    def mixer(self, mixer: Mixer, x: Tensor) -> Tensor:
        """Mixes the tokens of (B, H, W, groups, width), and returns the same shape."""
        return mixer.module(x)
