"""The Swin Transformer's block."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import ops
from ..layers import GroupedLinear, normal_parameter
from ..utils import arguments
from .base import GroupedBlock, register_block

MAX_WINDOW_SIZE = 64
MASK_PENALTY = 100  # taken from the score of two tokens that only the roll brought together, as in Swin


class WindowMixer(nn.Module):
    """Attention in windows. One gather rolls the map and cuts it up; another undoes both and crops."""

    pads_small_maps = False  # an axis that fits in one window is shifted too, through its padding

    def __init__(self, groups: int, width: int, heads: int, window: int, shift: int) -> None:
        super().__init__()
        self.heads, self.window, self.shift = heads, window, shift
        self.qkv = GroupedLinear(groups, width, 3 * width)
        self.relative_position_bias_table = normal_parameter((2 * window - 1) ** 2, groups * heads)
        self.proj = GroupedLinear(groups, width, width)

    def _axis(self, length: int, padded: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the positions that each window reads, whether each wrapped round, and each position once rolled."""
        position = torch.arange(padded, device=device)
        shift = (position[-1:] >= (0 if self.pads_small_maps else self.window)) * self.shift
        source = (position + shift).reshape(-1, self.window)
        return source % padded, source >= padded, (position[:length] + padded - shift) % padded

    def _bias(self) -> Tensor:
        table, steps = self.relative_position_bias_table, self.window
        offset = torch.arange(steps, device=table.device)
        offset = offset[:, None] - offset + steps - 1
        cells = offset[:, None, :, None] * (2 * steps - 1) + offset[None, :, None, :]
        return table.t().index_select(1, cells.flatten()).reshape(1, -1, steps * steps, steps * steps)

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, groups, channels = x.shape
        side, tokens = self.window, self.window**2
        x = ops.pad_to_multiple(x, side)
        rows, wrapped_y, rolled_y = self._axis(height, x.shape[1], x.device)
        columns, wrapped_x, rolled_x = self._axis(width, x.shape[2], x.device)
        order = rows[:, None, :, None] * x.shape[2] + columns[None, :, None, :]
        qkv = self.qkv(x.flatten(1, 2).index_select(1, order.flatten()))
        windows, d = rows.shape[0] * columns.shape[0], channels // self.heads
        qkv = qkv.reshape(batch, windows, tokens, groups, 3, self.heads, d).permute(4, 0, 1, 3, 5, 2, 6)

        mask = self._bias()
        if self.shift:
            label = (wrapped_y[:, None, :, None] * 2 + wrapped_x[None, :, None, :] * 1).reshape(-1, 1, tokens)
            apart = (label[..., None] != label[:, :, None]).to(mask.dtype)
            mask = (mask - MASK_PENALTY * apart).reshape(1, -1, tokens, tokens)
        q, k, v = qkv.reshape(3, -1, mask.shape[1], tokens, d).unbind(0)
        mixed = ops.attention(q, k, v, mask.to(q.dtype))

        mixed = mixed.reshape(-1, groups * self.heads, tokens, d).transpose(1, 2)
        mixed = self.proj(mixed.reshape(batch, windows * tokens, groups, channels))
        back_y = rolled_y // side * (x.shape[2] * side) + rolled_y % side * side
        back_x = rolled_x // side * tokens + rolled_x % side
        mixed = mixed.index_select(1, (back_y[:, None] + back_x).flatten())
        return mixed.reshape(batch, height, width, groups, channels)

    def extra_macs(self, x: Tensor) -> int:
        return 2 * ops.pad_to_multiple(x, self.window).numel() * self.window**2

    def extra_repr(self) -> str:
        return f'heads={self.heads}, window={self.window}, shift={self.shift}'


@register_block('swin')
class SwinBlock(GroupedBlock):
    """Swin's block in groups, which `block='swin'` selects. Every second block shifts its windows by half."""

    @dataclass(frozen=True)
    class Options(GroupedBlock.Options):
        """The side of a window."""

        window_size: int = 7

        def check(self, depths: tuple[int, ...]) -> None:
            arguments.integer('window_size', self.window_size, 1, MAX_WINDOW_SIZE)

    options: Options

    def make_mixer(self, groups: int, width: int, heads: int) -> nn.Module:
        window = self.options.window_size
        return WindowMixer(groups, width, heads, window, window // 2 if self.spec.index % 2 else 0)
