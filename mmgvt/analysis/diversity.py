"""Measures the paper's feature diversity (Eq. 13), and draws feature maps and gates."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Sequence

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from ..layers import Gate
from ..network import GVT
from ..utils.files import output

_CHANNELS_DRAWN = 12


def diversity(features: Tensor) -> Tensor:
    """Returns each image's mean cosine distance, 1 - similarity, over all pairs of channels: (B, C, H, W) to (B,)."""
    unit, channels = F.normalize(features.flatten(2).double(), dim=2), features.shape[1]
    similarity = unit.sum(1).square().sum(1) - unit.square().sum((1, 2))
    return 1 - similarity / (channels * (channels - 1))


def by_group(features: Tensor, groups: int) -> Tensor:
    """Returns the diversity of all channels and then of each group's channels, as (B, 1 + groups)."""
    return torch.stack([diversity(part) for part in (features, *features.chunk(groups, 1))], 1)


@torch.no_grad()
def observe(network: GVT, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Returns each stage's NCHW output before its output norm, which a classifier never trains, and each gate."""
    maps: list[Tensor] = []
    gates: list[Tensor] = []
    with ExitStack() as hooks:
        for stage in network.stages:
            hooks.enter_context(stage.register_forward_hook(lambda _, x, out: maps.append(out.permute(0, 3, 1, 2))))
        for gate in (module for module in network.modules() if isinstance(module, Gate)):
            hook = gate.register_forward_hook(lambda module, x, _: gates.append(module.scale(x[0].mean((1, 2)))))
            hooks.enter_context(hook)
        network(images)
    return maps, gates


def draw_maps(image: Image, maps: Sequence[Tensor], groups: int, path: Path) -> None:
    """Draws a row for each stage: the image, and then evenly spaced channels."""
    from matplotlib.figure import Figure

    figure = Figure((15, 1.4 * len(maps)), layout='constrained')
    for stage, (row, features) in enumerate(zip(figure.subplots(len(maps), 1 + _CHANNELS_DRAWN, squeeze=False), maps)):
        row[0].imshow(image)
        row[0].set_title(f'stage {stage + 1}', fontsize=8)
        for column, axes in enumerate(row[1:]):
            channel = column * len(features) // _CHANNELS_DRAWN
            axes.imshow(features[channel])
            axes.set_title(f'group {channel * groups // len(features) + 1}, #{channel}', fontsize=8)
    for axes in figure.axes:
        axes.axis('off')
    with output(path) as partial:
        figure.savefig(partial, dpi=100)


def draw_gates(gates: Sequence[Tensor], groups: int, path: Path) -> None:
    """Draws a row for each block's gate, with the channels stretched to one width."""
    from matplotlib.figure import Figure

    widest = max(map(len, gates))
    figure = Figure((9, 1.5 + 0.2 * len(gates)), layout='constrained')
    axes = figure.subplots()
    rows = torch.stack([gate.repeat_interleave(widest // len(gate)) for gate in gates])
    extent = (0.5, groups + 0.5, len(gates) + 0.5, 0.5)
    figure.colorbar(axes.imshow(rows, aspect='auto', interpolation='nearest', extent=extent), label='mean gate')
    axes.set(xlabel='group', ylabel='block', xticks=range(1, groups + 1))
    with output(path) as partial:
        figure.savefig(partial, dpi=100)
