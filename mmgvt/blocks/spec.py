"""The settings that the network gives to each block."""

from __future__ import annotations

from dataclasses import dataclass

from ..utils import arguments


@dataclass(frozen=True)
class Grouping:
    """The settings of the grouping, which are the same in every block. `GVT` takes each as a keyword argument.

    Attributes:
        groups: Groups of channels.
        global_groups: How many of them use ViT attention. `GVT` makes it 0 by default if there is only one group.
        global_grid: Global attention sees at most this many keys per side. None keeps every key.
        rescale: Whether a block ends with the gate.
        group_attention: False runs the mixer ungrouped (the paper's Table 7).
        group_ffn: False runs the FFN ungrouped (Table 7).
        ffn_output_act: Adds an activation after the FFN's second layer (Eq. 8).
    """

    groups: int = 4
    global_groups: int = 1
    global_grid: int | None = 14
    rescale: bool = True
    group_attention: bool = True
    group_ffn: bool = True
    ffn_output_act: bool = False

    def __post_init__(self) -> None:
        arguments.integer('groups', self.groups)
        arguments.integer('global_groups', self.global_groups, 0, self.groups)
        if self.global_grid is not None:
            arguments.integer('global_grid', self.global_grid)
        for name, default in vars(Grouping).items():
            if isinstance(default, bool):
                arguments.flag(name, getattr(self, name))


@dataclass(frozen=True)
class BlockSpec:
    """One block's size and position. `heads` is per group; `stage` and `index` (within the stage) count from 0."""

    channels: int
    heads: int
    stage: int = 0
    index: int = 0
    mlp_ratio: float = 4
    layer_scale: float | None = None
    drop_path: float = 0.0
    grouping: Grouping = Grouping()
