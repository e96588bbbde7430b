"""The `cost` command, which counts parameters and MACs. A preset needs only torch."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

import torch

from ..analysis.cost import IMAGENET_SIZE, Cost, classifier_cost, count
from ..errors import InputError
from ..network import presets


def cost(
    model: str | Path, *, size: tuple[int, int] | None = None, settings: Mapping[str, object] | None = None
) -> tuple[Cost, tuple[int, int]]:
    """Returns the cost of a config, or of a preset with a 1000-class head, and the (height, width) of the count."""
    if presets.is_preset(str(model)):
        try:
            return classifier_cost(size or IMAGENET_SIZE, arch=model, **(settings or {})), size or IMAGENET_SIZE
        except (TypeError, ValueError) as error:
            raise InputError(error) from error
    from ..mm.config import load_config
    from ..mm.model import build_model
    from ..mm.tasks import toolbox_task_of

    cfg = load_config(model, settings)
    task, network = toolbox_task_of(cfg), build_model(cfg)
    size = size or task.cost_size
    channels, samples = getattr(network.backbone, 'in_channels', 3), task.blank_samples(size)
    images = torch.randn(1, channels, *size, generator=torch.Generator().manual_seed(0))
    return count(network, lambda: network(images, samples, mode='tensor')), size


def preset_table() -> str:
    """Returns a Markdown table of every preset's structure and cost, beside the paper's figures."""
    lines = ['| `block` | `arch` | Width | Depths | MLP ratio | Parameters | Paper | GMACs | Paper |', '|---' * 9 + '|']
    named = {**presets.NANO, **presets.STATED, **presets.ORIGINALS}
    rows = [(spec.get('block', 'nat'), name, spec) for name, spec in named.items()]
    rows += [(block, name, spec) for block, matched in presets.MATCHED.items() for name, spec in matched.items()]
    for block, name, preset in rows:
        counted = classifier_cost(arch=name, block=block)
        paper = presets.PAPER_COSTS[block].get(f'{name}-matched' if name in presets.STATED else name)
        listed = (f'{paper[0]}M', paper[1]) if paper else ('', '')
        structure = f'{preset["embed_dims"]} | {", ".join(map(str, preset["depths"]))} | {preset["mlp_ratio"] or 4}'
        figures = f'{counted.parameters / 1e6:.1f}M | {listed[0]} | {counted.macs / 1e9:.1f} | {listed[1]}'
        lines.append(f'| {block} | {name} | {structure} | {figures} |')
    return '\n'.join(lines)
