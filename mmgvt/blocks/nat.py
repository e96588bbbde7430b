"""The Neighborhood Attention Transformer's block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import torch
from torch import Tensor, nn

from .. import ops
from ..layers import GroupedLinear, HasBackend, normal_parameter
from ..utils import arguments
from .base import GroupedBlock, register_block

MAX_KERNEL_SIZE = 63
ROPE_BASE = 100


def rotate(x: Tensor) -> Tensor:
    """Applies axial rotary positions to (B, H, W, groups, heads, d). Half the pairs turn with y, and half with x."""
    _, height, width, _, _, d = x.shape
    dtype = torch.promote_types(x.dtype, torch.float32)
    rates = ROPE_BASE ** (-torch.arange(d // 4, device=x.device).to(dtype) / (d // 4))
    down = torch.arange(height, device=x.device)[:, None, None].to(dtype) * rates
    across = torch.arange(width, device=x.device)[None, :, None].to(dtype) * rates
    angles = torch.cat([down.expand(-1, width, -1), across.expand(height, -1, -1)], 2)[:, :, None, None]
    first, second = x.chunk(2, 5)
    return torch.cat([first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], 5)


class NeighborhoodMixer(HasBackend, nn.Module):
    """Neighbourhood attention, with a relative position bias or rotary positions."""

    pads_small_maps = False

    def __init__(self, groups: int, width: int, heads: int, kernel_size: int, dilation: int, position: str) -> None:
        super().__init__()
        if position == 'rope' and width // heads % 4:
            raise ValueError(f"position='rope' needs a head size that is a multiple of 4, got {width // heads}")
        self.heads, self.kernel_size, self.dilation = heads, kernel_size, dilation
        side = 2 * kernel_size - 1
        self.qkv = GroupedLinear(groups, width, 3 * width)
        self.relative_position_bias_table = normal_parameter(groups * heads, side, side) if position == 'bias' else None
        self.proj = GroupedLinear(groups, width, width)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[1:3]
        if self.pads_small_maps:
            x = ops.pad_to_at_least(x, self.kernel_size * self.dilation)
        qkv = self.qkv(x).reshape(*x.shape[:4], 3, self.heads, x.shape[4] // self.heads)
        bias = self.relative_position_bias_table
        if bias is None:
            q, k, v = qkv.unbind(4)
            qkv = torch.stack([rotate(q).to(v.dtype), rotate(k).to(v.dtype), v], 4)
        mixed = ops.packed_neighborhood_attention(qkv, self.kernel_size, self.dilation, bias, self.backend)
        return self.proj((ops.crop(mixed, height, width) if self.pads_small_maps else mixed).flatten(4))

    def extra_macs(self, x: Tensor) -> int:
        def pairs(length: int) -> int:
            classes = (len(range(first, length, self.dilation)) for first in range(self.dilation))
            return sum(count * min(count, self.kernel_size) for count in classes)

        return 2 * len(x) * pairs(x.shape[1]) * pairs(x.shape[2]) * x.shape[3:].numel()

    def extra_repr(self) -> str:
        return f'heads={self.heads}, kernel_size={self.kernel_size}, dilation={self.dilation}'


@register_block('nat')
class NATBlock(GroupedBlock):
    """NAT's block in groups, which `block='nat'` selects."""

    @dataclass(frozen=True)
    class Options(GroupedBlock.Options):
        """The neighbourhood's side and dilation, and the kind of positions: 'bias' or 'rope'."""

        kernel_size: int = 7
        # Per stage: a list with one dilation per block, or one number for its second, fourth, ... block.
        dilations: Sequence[int | Sequence[int]] = (1, 1, 1, 1)
        position: str = 'bias'

        def check(self, depths: tuple[int, ...]) -> None:
            if arguments.integer('kernel_size', self.kernel_size, 1, MAX_KERNEL_SIZE) % 2 == 0:
                raise ValueError(f'kernel_size must be odd, got {self.kernel_size}')
            arguments.one_of('position', self.position, ('bias', 'rope'))
            if not isinstance(self.dilations, (list, tuple)) or len(self.dilations) != len(depths):
                raise ValueError(f'dilations must have one entry per stage, got {self.dilations!r}')
            for stage, (entry, depth) in enumerate(zip(self.dilations, depths)):
                arguments.integers(f'dilations[{stage}]', [entry] * depth if isinstance(entry, int) else entry, depth)

    options: Options

    def make_mixer(self, groups: int, width: int, heads: int) -> nn.Module:
        options, index = self.options, self.spec.index
        entry = options.dilations[self.spec.stage]
        dilation = (entry if index % 2 else 1) if isinstance(entry, int) else entry[index]
        return NeighborhoodMixer(groups, width, heads, options.kernel_size, dilation, options.position)
