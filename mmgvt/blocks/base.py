"""The grouped block: a whole transformer layer in each group of channels, then one gate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ..layers import FFN, Gate, GlobalAttention, GroupedLinear, GroupedNorm, split_groups
from . import fused


@dataclass(frozen=True)
class BlockSpec:
    """What the network tells a block. `heads` is per group; `stage` and `index` (within the stage) count from 0."""

    channels: int
    heads: int
    stage: int = 0
    index: int = 0
    groups: int = 4
    global_groups: int = 1
    global_grid: int | None = 14
    mlp_ratio: float = 4
    layer_scale: float | None = None
    drop_path: float = 0.0
    rescale: bool = True
    group_attention: bool = True
    group_ffn: bool = True
    ffn_output_act: bool = False
    backend: str = 'auto'


def _vector(channels: int, value: float | None) -> nn.Parameter | None:
    return None if value is None else nn.Parameter(torch.full((channels,), float(value)))


class GroupedBlock(nn.Module):
    """Maps (B, H, W, C) to the same. A base block overrides `make_mixer`, and whatever else differs.

    The base block's norms, FFN and scales serve all groups. The global groups differ only in their mixer.
    """

    default_mlp_ratio: ClassVar[float] = 4
    norm_eps: ClassVar[float] = 1e-5
    backends: ClassVar[tuple[str, ...]] = ('auto', 'torch', 'cpu', 'triton')

    @dataclass(frozen=True)
    class Options:
        """A base block's own constructor arguments. `GVT` passes on those that it does not know."""

        def check(self, depths: tuple[int, ...]) -> None:
            """Raises ValueError for a bad value."""

    def __init__(self, spec: BlockSpec, options: Any = None) -> None:
        super().__init__()
        self.spec = spec
        self.options: Any = options or self.Options()
        self.mixer_groups = spec.groups if spec.group_attention else 1
        self.local_groups = spec.groups - spec.global_groups if spec.group_attention else 1
        self.ffn_groups = spec.groups if spec.group_ffn else 1
        width, heads = spec.channels // self.mixer_groups, spec.heads * spec.groups // self.mixer_groups
        far, ffn_width = self.mixer_groups - self.local_groups, spec.channels // self.ffn_groups

        self.position_conv = self.make_position_conv()
        self.norm1 = self.make_norm(self.mixer_groups, width)
        self.local_mixer = self.make_mixer(self.local_groups, width, heads) if self.local_groups else None
        self.global_mixer = GlobalAttention(far, width, heads, spec.global_grid) if far else None
        self.norm2 = self.make_ffn_norm(self.ffn_groups, ffn_width)
        self.ffn = self.make_ffn(self.ffn_groups, ffn_width, max(1, int(ffn_width * spec.mlp_ratio)))
        self.gamma1, self.gamma2 = (_vector(spec.channels, spec.layer_scale) for _ in range(2))
        self.shortcut_scale1, self.shortcut_scale2 = (_vector(spec.channels, self.shortcut_scale()) for _ in range(2))
        self.gate = Gate(spec.channels) if spec.rescale else None
        for module in self.modules():
            if isinstance(module, GroupedLinear):
                module.backend = spec.backend

    def make_mixer(self, groups: int, width: int, heads: int) -> nn.Module:
        """The local groups' token mixer, from (B, H, W, groups, width) to the same."""
        raise NotImplementedError

    def make_position_conv(self) -> nn.Module | None:
        """A module whose output is added to the block's input."""
        return None

    def make_norm(self, groups: int, width: int) -> nn.Module:
        return GroupedNorm(groups, width, self.norm_eps)

    def make_ffn_norm(self, groups: int, width: int) -> nn.Module:
        return self.make_norm(groups, width)

    def make_ffn(self, groups: int, width: int, hidden: int) -> nn.Module:
        return FFN(groups, width, hidden, self.spec.ffn_output_act)

    def shortcut_scale(self) -> float | None:
        """The initial value of a learned scale on the shortcuts, if there is one."""
        return None

    @classmethod
    def run_fused(cls, blocks: Any, x: Tensor) -> Tensor | None:
        """The output of a stage's blocks, if one kernel can compute it for this input."""
        return None

    def _mix(self, x: Tensor) -> Tensor:
        x = self.norm1(split_groups(x, self.mixer_groups))
        if self.local_mixer is None or self.global_mixer is None:
            return (self.local_mixer or self.global_mixer)(x).flatten(3)  # type: ignore[misc]
        local, far = x.split([self.local_groups, self.mixer_groups - self.local_groups], 3)
        return torch.cat([self.local_mixer(local).flatten(3), self.global_mixer(far).flatten(3)], 3)

    def _add(self, x: Tensor, scale: Tensor | None, branch: Tensor, gamma: Tensor | None) -> Tensor:
        if scale is not None:
            x = x * scale
        if self.training and self.spec.drop_path:
            keep = 1 - self.spec.drop_path
            survivors = x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(keep) / keep
            gamma = survivors if gamma is None else gamma * survivors
        return x + branch if gamma is None else torch.addcmul(x, branch, gamma)

    def forward(self, x: Tensor) -> Tensor:
        if self.position_conv is not None:
            x = x + self.position_conv(x)
        x = self._add(x, self.shortcut_scale1, self._mix(x), self.gamma1)
        if fused.has_triton_tail(self, x):
            return fused.triton_tail(self, x)
        x = self._add(x, self.shortcut_scale2, fused.feed_forward(self, x), self.gamma2)
        return x if self.gate is None else self.gate(x)


BLOCKS: dict[str, type[GroupedBlock]] = {}
Block = TypeVar('Block', bound='type[GroupedBlock]')


def register_block(name: str) -> Callable[[Block], Block]:
    """Makes a subclass of `GroupedBlock` available as `block=name`."""

    def register(block: Block) -> Block:
        if name in BLOCKS:
            raise ValueError(f'A block named {name!r} is registered already')
        BLOCKS[name] = block
        return block

    return register
