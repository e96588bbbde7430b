"""For each probe of the self-test, modules that can be computed both in eager torch and by the probe's kernels."""

from __future__ import annotations

from typing import Tuple

import torch
from torch import Tensor, nn

from .. import ops
from ..blocks import BlockSpec, DropPathMasks, GroupedBlock, Grouping
from ..blocks.caformer import StarReLU
from ..blocks.nat import NATBlock, NeighborhoodMixer
from ..blocks.swin import SwinBlock, WindowMixer
from ..fusion.describe import describe_block
from ..fusion.describe.mixers import describe_mixer
from ..fusion.parts import Block
from ..fusion.triton_blocks import FusedRun, block_probes
from ..fusion.triton_halves import window_attention
from ..layers import GroupedNorm, init_unit_gain, split_groups
from ..ops.mode import Mode
from ..ops.triton import operators
from ..ops.triton.probes import ATTENTION, NORM, Probe
from ..ops.triton.shapes import Attention, Geometry

Shape = Tuple[int, ...]

# (B, H, W) of the maps, by the largest number of heads. Each is odd and ends in a partial tile. Few heads also get a
# map with tiles that touch no border and more keys than the global groups keep, and one smaller than any tile. Kernels
# for more heads have the same branches, and each head costs as much again where Triton's interpreter runs the probes.
_MAPS = {8: [(2, 13, 17), (3, 2, 3)], 16: [(2, 7, 11)], float('inf'): [(2, 3, 11)]}


def _maps(attention: Attention | None, step: int) -> list[Shape]:
    heads = (attention.local_groups + attention.global_groups) * attention.heads if attention else 0
    dilation = step if attention and attention.local_groups and not attention.windows else 1
    sizes = next(sizes for max_heads, sizes in _MAPS.items() if heads <= max_heads)
    return [(images, height, width * dilation) for images, height, width in sizes]


class ProbeModule(nn.Module):
    """The modules of one probe. `forward` computes them in eager torch, and `fused` with the kernels."""

    maps: list[Shape]  # (B, H, W) of each input to try
    token_shape: Shape  # the inputs' further axes

    def fused(self, x: Tensor) -> Tensor:
        """Computes the result of `forward` with the kernels."""
        raise NotImplementedError


class _Norm(ProbeModule):
    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self.norm, self.dtype = GroupedNorm(*probe.sizes), getattr(torch, probe.dtype)  # type: ignore[arg-type]
        self.maps, self.token_shape = _maps(None, 0), self.norm.weight.shape

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(split_groups(x, self.norm.groups)).flatten(3)

    def fused(self, x: Tensor) -> Tensor:
        assert self.norm.bias is not None
        return operators.grouped_norm(x, self.norm.weight, self.norm.bias, self.norm.groups, self.norm.eps, self.dtype)


class _Mixer(ProbeModule):
    def __init__(self, probe: Probe) -> None:
        super().__init__()
        attention = Attention(*probe.sizes)
        groups, _, heads, head_size, size, windows, _ = attention
        self.maps, self.token_shape = _maps(attention, probe.step), (groups, heads * head_size)
        settings = groups, heads * head_size, heads, size, probe.step
        self.mixer = WindowMixer(*settings) if windows else NeighborhoodMixer(*settings, position='bias')

    def forward(self, x: Tensor) -> Tensor:
        return self.mixer(x)

    def fused(self, x: Tensor) -> Tensor:
        mixer = self.mixer
        if isinstance(mixer, WindowMixer):
            return window_attention(describe_mixer(mixer, 'mixer', x, *self.token_shape), x)  # type: ignore[arg-type]
        qkv, table = mixer.qkv(x).unflatten(4, (3, mixer.heads, -1)), mixer.relative_position_bias_table
        mixed = ops.packed_neighborhood_attention(qkv, mixer.kernel_size, mixer.dilation, table, backend='triton')
        return mixer.proj(mixed.flatten(4))


def _block(probe: Probe, geometry: Geometry) -> GroupedBlock:
    groups, width, hidden = geometry[:3]
    attention = geometry.attention or Attention(groups, 0, 1, width, 1, 0, 0)
    grouping = Grouping(groups, attention.global_groups, attention.grid or None, rescale=probe.gated)
    ratio, layer_scale = (hidden + 0.5) / width, 0.5 if probe.scaled else None
    spec = BlockSpec(groups * width, attention.heads, mlp_ratio=ratio, layer_scale=layer_scale, grouping=grouping)
    block: GroupedBlock
    if attention.windows:
        block = SwinBlock(spec, SwinBlock.Options(attention.size))
    else:
        block = NATBlock(spec, NATBlock.Options(attention.size or 1))
    if geometry.attention and block.local_mixer is not None:
        setattr(block.local_mixer, 'shift' if attention.windows else 'dilation', probe.step)
    if geometry.star_relu:
        block.ffn.act = StarReLU(groups)
    if geometry.shortcut_scale:
        block.shortcut_scale2 = nn.Parameter(torch.ones(groups * width))
    if not geometry.attention:  # so that every parameter which is left has a gradient
        for unused in block.norm1, block.local_mixer:
            unused.requires_grad_(False)  # type: ignore[union-attr]
        block.gamma1 = None
    return block


class _Blocks(ProbeModule):
    """Two whole blocks, since the first of a run launches other variants than the rest; or one FFN half."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        geometry = Geometry.from_ints(probe.sizes)
        self.probe, self.with_mixer = probe, geometry.attention is not None
        self.maps, self.token_shape = _maps(geometry.attention, probe.step), (geometry.groups * geometry.width,)
        self.blocks = nn.ModuleList(_block(probe, geometry) for _ in range(2 if self.with_mixer else 1))

    def _masks(self, x: Tensor) -> DropPathMasks:
        """Returns factors that differ for each image and branch. A dropped branch would hide its mistakes."""
        if not self.training:
            return DropPathMasks(None, None)
        factors = torch.linspace(0.5, 1.5, 2 * len(x)).to(x).view(2, -1, 1, 1, 1)
        return DropPathMasks(*factors)

    def forward(self, x: Tensor) -> Tensor:
        masks = self._masks(x)
        for block in self.blocks.children():
            assert isinstance(block, GroupedBlock)
            x = block.ffn_half(block.mixer_half(x, masks.mixer) if self.with_mixer else x, masks.ffn)
            x = x if block.gate is None else block.gate(x)
        return x

    def fused(self, x: Tensor) -> Tensor:
        mode = Mode.of('triton', x)
        described = [part for part in (describe_block(block, x) for block in self.blocks) if isinstance(part, Block)]
        if len(described) < len(self.blocks) or self.probe not in block_probes(described[0], mode, self.with_mixer):
            raise RuntimeError(f'The blocks that were built are not those of the probe {self.probe!r}')
        return FusedRun(described, mode, self.with_mixer).run([self._masks(x)] * len(described), x)


def probe_module(probe: Probe) -> ProbeModule:
    """Builds the modules of a probe. Their parameters are moved off the zeros and ones that would hide mistakes."""
    module = {NORM: _Norm, ATTENTION: _Mixer}.get(probe.operator, _Blocks)(probe)
    init_unit_gain(module)
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(torch.randn_like(weight), alpha=min(0.1, 0.6 / weight.shape[1:].numel() ** 0.5))
    return module.train(probe.training)
