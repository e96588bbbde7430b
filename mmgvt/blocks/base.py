"""The grouped block: a whole transformer layer in each group of channels, then one gate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..layers import FFN, Gate, GlobalAttention, GroupedNorm, split_groups
from .spec import BlockSpec


class DropPathMasks(NamedTuple):
    """One call's drop-path factors for the two branches of a block; None where nothing is dropped."""

    mixer: Tensor | None
    ffn: Tensor | None


def add_branch(
    x: Tensor, branch: Tensor, shortcut_scale: Tensor | None, layer_scale: Tensor | None, mask: Tensor | None
) -> Tensor:
    """Returns shortcut_scale * x + layer_scale * mask * branch. A factor that is None counts as 1."""
    if shortcut_scale is not None:
        x = x * shortcut_scale
    factor = layer_scale if mask is None else mask if layer_scale is None else layer_scale * mask
    return x + branch if factor is None else torch.addcmul(x, branch, factor)


def _vector(channels: int, value: float | None) -> nn.Parameter | None:
    return None if value is None else nn.Parameter(torch.full((channels,), float(value)))


class GroupedBlock(nn.Module):
    """Maps (B, H, W, C) to the same. A base block overrides `make_mixer`, and whatever else differs.

    The base block's norms, FFN and scales serve all groups. The global groups differ only in their mixer.
    """

    default_mlp_ratio: ClassVar[float] = 4
    norm_eps: ClassVar[float] = 1e-5

    @dataclass(frozen=True)
    class Options:
        """The constructor arguments that only one base block has. `GVT` passes on those that it does not know."""

        def check(self, depths: tuple[int, ...]) -> None:
            """Raises ValueError for a bad value."""

    def __init__(self, spec: BlockSpec, options: Options | None = None) -> None:
        super().__init__()
        self.spec, self.options = spec, options or self.Options()
        grouping = spec.grouping
        self.mixer_groups = grouping.groups if grouping.group_attention else 1
        self.local_groups = grouping.groups - grouping.global_groups if grouping.group_attention else 1
        self.ffn_groups = grouping.groups if grouping.group_ffn else 1
        global_groups = self.mixer_groups - self.local_groups
        width, ffn_width = spec.channels // self.mixer_groups, spec.channels // self.ffn_groups
        heads = spec.heads * grouping.groups // self.mixer_groups

        # Checkpoints keep the optimiser's state by position, so these must stay in this order.
        self.position_conv = self.make_position_conv()
        self.norm1 = self.make_norm(self.mixer_groups, width)
        self.local_mixer = self.make_mixer(self.local_groups, width, heads) if self.local_groups else None
        self.global_mixer = (
            GlobalAttention(global_groups, width, heads, grouping.global_grid) if global_groups else None
        )
        self.norm2 = self.make_ffn_norm(self.ffn_groups, ffn_width)
        self.ffn = self.make_ffn(self.ffn_groups, ffn_width, max(1, int(ffn_width * spec.mlp_ratio)))
        self.gamma1, self.gamma2 = (_vector(spec.channels, spec.layer_scale) for _ in range(2))
        self.shortcut_scale1, self.shortcut_scale2 = (_vector(spec.channels, self.shortcut_scale()) for _ in range(2))
        self.gate = Gate(spec.channels) if grouping.rescale else None

    def forward(self, x: Tensor) -> Tensor:
        """Computes the paper's Fig. 3: the mixer's half, the FFN's half, and the gate."""
        masks = self.draw_masks(x)
        x = self.mixer_half(x, masks.mixer)
        x = self.ffn_half(x, masks.ffn)
        return x if self.gate is None else self.gate(x)

    def draw_masks(self, x: Tensor) -> DropPathMasks:
        """Draws two (B, 1, 1, 1) masks, each of which drops a branch for whole images and keeps its mean."""
        if not (self.training and self.spec.drop_path):
            return DropPathMasks(None, None)
        keep_rate = 1 - self.spec.drop_path
        return DropPathMasks(*x.new_empty(2, x.shape[0], 1, 1, 1).bernoulli_(keep_rate).div_(keep_rate).unbind())

    def mixer_half(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns x_i + Mix_i(LN_i x_i) for each group i."""
        if self.position_conv is not None:
            x = x + self.position_conv(x)
        return add_branch(x, self.mixer_branch(x), self.shortcut_scale1, self.gamma1, mask)

    def ffn_half(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns x_i + FFN_i(LN_i x_i) for each group i."""
        return add_branch(x, self.ffn_branch(x), self.shortcut_scale2, self.gamma2, mask)

    def mixer_branch(self, x: Tensor) -> Tensor:
        """Applies the norm, then the base block's mixer in the local groups and ViT attention in the global ones."""
        x = self.norm1(split_groups(x, self.mixer_groups))
        mixers = [mixer for mixer in (self.local_mixer, self.global_mixer) if mixer is not None]
        if len(mixers) == 1:
            return mixers[0](x).flatten(3)
        parts = x.split([self.local_groups, self.mixer_groups - self.local_groups], 3)
        return torch.cat([mixer(part).flatten(3) for mixer, part in zip(mixers, parts)], 3)

    def ffn_branch(self, x: Tensor) -> Tensor:
        return self.ffn(self.norm2(split_groups(x, self.ffn_groups))).flatten(3)

    def make_mixer(self, groups: int, width: int, heads: int) -> nn.Module:
        """Builds the local groups' token mixer, which maps (B, H, W, groups, width) to the same."""
        raise NotImplementedError

    def make_position_conv(self) -> nn.Module | None:
        """Builds a module whose output is added to the block's input, if the base block has one."""
        return None

    def make_norm(self, groups: int, width: int) -> nn.Module:
        """Builds the norm before the mixer and, unless `make_ffn_norm` is overridden, before the FFN."""
        return GroupedNorm(groups, width, self.norm_eps)

    def make_ffn_norm(self, groups: int, width: int) -> nn.Module:
        """Builds the norm before the FFN."""
        return self.make_norm(groups, width)

    def make_ffn(self, groups: int, width: int, hidden: int) -> nn.Module:
        """Builds the FFN, which maps (B, H, W, groups, width) to the same."""
        return FFN(groups, width, hidden, self.spec.grouping.ffn_output_act)

    def shortcut_scale(self) -> float | None:
        """Returns the initial value of a learned scale on the shortcuts, or None for no such scale."""
        return None


BLOCKS: dict[str, type[GroupedBlock]] = {}
BlockClass = TypeVar('BlockClass', bound='type[GroupedBlock]')


def register_block(name: str) -> Callable[[BlockClass], BlockClass]:
    """Makes a subclass of `GroupedBlock` available as `block=name`."""

    def register(block: BlockClass) -> BlockClass:
        if name in BLOCKS:
            raise ValueError(f'A block named {name!r} is registered already')
        BLOCKS[name] = block
        return block

    return register
