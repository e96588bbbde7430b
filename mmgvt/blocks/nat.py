"""The Neighborhood Attention Transformer's block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from .. import arguments
from ..layers import Gate, GlobalAttention, GroupedLinear
from ..layers.gate import GATE_OFFSET
from ..layers.grouped import normal_parameter
from ..ops import backends
from ..ops.cpu.stage import Weights, nat_stage
from ..ops.neighborhood import grouped_neighborhood_attention
from . import fused
from .base import GroupedBlock, register_block

MAX_KERNEL_SIZE = 63


def rotate(x: Tensor) -> Tensor:
    """Axial rotary positions on (B, H, W, groups, heads, d): half the channel pairs turn with y, half with x."""
    _, height, width, _, _, d = x.shape
    dtype = torch.promote_types(x.dtype, torch.float32)
    rates = 100 ** (-torch.arange(d // 4, device=x.device).to(dtype) / (d // 4))
    down = torch.arange(height, device=x.device)[:, None, None].to(dtype) * rates
    across = torch.arange(width, device=x.device)[None, :, None].to(dtype) * rates
    angles = torch.cat([down.expand(-1, width, -1), across.expand(height, -1, -1)], 2)[:, :, None, None]
    first, second = x.chunk(2, 5)
    return torch.cat([first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], 5)


class NeighborhoodMixer(nn.Module):
    def __init__(
        self, groups: int, width: int, heads: int, kernel_size: int, dilation: int, position: str, backend: str
    ) -> None:
        super().__init__()
        if position == 'rope' and width // heads % 4:
            raise ValueError(f"position='rope' needs a head size that is a multiple of 4, got {width // heads}")
        reason = backends.missing(backend, has_bias=position == 'bias')
        if reason:
            raise backends.BackendError(f'backend={backend!r} cannot run: {reason}')
        self.heads, self.kernel_size, self.dilation, self.backend = heads, kernel_size, dilation, backend
        side = 2 * kernel_size - 1
        self.qkv = GroupedLinear(groups, width, 3 * width)
        self.relative_position_bias_table = normal_parameter(groups * heads, side, side) if position == 'bias' else None
        self.proj = GroupedLinear(groups, width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.qkv(x).reshape(*x.shape[:4], 3, self.heads, -1)]
        bias = self.relative_position_bias_table
        if bias is None:
            q, k, v = parts[0].unbind(4)
            parts = [rotate(q), rotate(k), v]
        mixed = grouped_neighborhood_attention(parts, self.kernel_size, self.dilation, bias, self.backend)
        return self.proj(mixed.flatten(4))

    def extra_macs(self, x: Tensor) -> int:
        def pairs(length: int) -> int:
            classes = (len(range(first, length, self.dilation)) for first in range(self.dilation))
            return sum(count * min(count, self.kernel_size) for count in classes)

        return 2 * len(x) * pairs(x.shape[1]) * pairs(x.shape[2]) * x.shape[3:].numel()

    def extra_repr(self) -> str:
        return f'heads={self.heads}, kernel_size={self.kernel_size}, dilation={self.dilation}'


@register_block('nat')
class NATBlock(GroupedBlock):
    backends = (*GroupedBlock.backends, 'natten')

    @dataclass(frozen=True)
    class Options(GroupedBlock.Options):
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

    def make_mixer(self, groups: int, width: int, heads: int) -> nn.Module:
        options, index = self.options, self.spec.index
        entry = options.dilations[self.spec.stage]
        dilation = (entry if index % 2 else 1) if isinstance(entry, int) else entry[index]
        return NeighborhoodMixer(
            groups, width, heads, options.kernel_size, dilation, options.position, self.spec.backend
        )

    @classmethod
    def run_fused(cls, blocks: Any, x: Tensor) -> Tensor | None:
        kinds = (NATBlock, NeighborhoodMixer, GlobalAttention, Gate, *fused.PLAIN_FFN)
        first = blocks[0]
        if first.options.position != 'bias' or first.mixer_groups != first.ffn_groups:
            return None
        for block in blocks:
            if not (fused.is_inference(block) and fused.runs_natively(block, x)):
                return None
            if not (backends.untouched(block, kinds) and fused.has_plain_ffn(block)):
                return None
        far = first.global_mixer
        return nat_stage(
            x,
            [weight for block in blocks for weight in _weights(block)],
            [block.local_mixer.dilation if block.local_groups else 1 for block in blocks],
            first.mixer_groups,
            first.mixer_groups - first.local_groups,
            (first.local_mixer if far is None else far).heads,
            None if far is None else far.grid,
            first.norm1.eps,
            GATE_OFFSET,
        )


def _weights(block: Any) -> Weights:
    parts: dict[str, Tensor] = {}
    local, far, gate = block.local_mixer, block.global_mixer, block.gate
    if local is not None:
        parts.update(qkv_weight=local.qkv.weight, qkv_bias=local.qkv.bias, table=local.relative_position_bias_table)
        parts.update(local_weight=local.proj.weight, local_bias=local.proj.bias)
    if far is not None:
        parts.update(q_weight=far.q.weight, q_bias=far.q.bias, kv_weight=far.kv.weight, kv_bias=far.kv.bias)
        parts.update(global_weight=far.proj.weight, global_bias=far.proj.bias)
    if gate is not None:
        parts.update(gate_weight=gate.weight, gate_bias=gate.bias)
    return Weights(block.norm1.weight, block.norm1.bias, block.gamma1, block.gamma2, *fused.ffn_weights(block), **parts)
