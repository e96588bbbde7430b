"""`mmgvt cost`."""

from __future__ import annotations

import argparse
from typing import Any

import torch

from .. import archs
from ..cost import NOT_COUNTED, Cost, classifier_cost, count
from ..errors import InputError
from . import options

_SIZES = {'detection': (800, 1280), 'segmentation': (512, 2048), 'classification': (224, 224)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('model', nargs='?', help='a preset or a config; without one, the table of all presets')
    parser.add_argument('--size', type=options.size, help='HEIGHTxWIDTH (default: 224, 800x1280 or 512x2048 by task)')
    options.add_settings(parser)


def table() -> str:
    lines = ['| `block` | `arch` | Width | Depths | MLP ratio | Parameters | Paper | GMACs | Paper |', '|---' * 9 + '|']
    rows = [(preset.get('block', 'nat'), name, preset) for name, preset in {**archs.STATED, **archs.ORIGINALS}.items()]
    rows += [(block, name, preset) for block, presets in archs.MATCHED.items() for name, preset in presets.items()]
    for block, name, preset in rows:
        cost = classifier_cost(arch=name, block=block)
        paper = archs.PAPER_COSTS[block].get(f'{name}-matched' if name in archs.STATED else name)
        listed = (f'{paper[0]}M', paper[1]) if paper else ('', '')
        structure = f'{preset["embed_dims"]} | {", ".join(map(str, preset["depths"]))} | {preset["mlp_ratio"] or 4}'
        figures = f'{cost.parameters / 1e6:.1f}M | {listed[0]} | {cost.macs / 1e9:.1f} | {listed[1]}'
        lines.append(f'| {block} | {name} | {structure} | {figures} |')
    return '\n'.join(lines)


def config_cost(name: str, size: tuple[int, int] | None, settings: dict[str, Any]) -> tuple[Cost, tuple[int, int]]:
    from ..mm.config import load_config, task_of
    from ..mm.model import build_model

    cfg = load_config(name, settings)
    size = size or _SIZES[task_of(cfg)]
    model, samples = build_model(cfg), None
    if task_of(cfg) == 'detection':
        from mmdet.structures import DetDataSample

        samples = [DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1, 1)))]
    images = torch.randn(
        1, getattr(model.backbone, 'in_channels', 3), *size, generator=torch.Generator().manual_seed(0)
    )
    return count(model, lambda: model(images, samples, mode='tensor')), size


def run(args: argparse.Namespace) -> None:
    if args.model is None:
        print(table())
        return
    if archs.is_preset(args.model):
        size, what = args.size or (224, 224), f'{args.model} with a 1000-class head'
        try:
            cost = classifier_cost(size, arch=args.model, **dict(args.set))
        except (TypeError, ValueError) as error:
            raise InputError(error) from error
    else:
        (cost, size), what = config_cost(args.model, args.size, dict(args.set)), args.model
    print(f'{what}: {cost.parameters:,} parameters, {cost.macs / 1e9:.2f} GMACs at {size[0]}x{size[1]}')
    print(f'Not counted: {"; ".join([NOT_COUNTED, *cost.unknown])}.')
