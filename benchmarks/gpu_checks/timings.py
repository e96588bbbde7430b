"""The backbones' timings, at fixed sizes and at sizes that change in every step."""

from __future__ import annotations

import random
from functools import partial
from itertools import cycle

import torch

from mmgvt import api
from mmgvt.analysis import peers, speed

from . import attempt

CASES = ['train:2x800x1344', 'train:128x224x224', 'infer:2x800x1344']
MODELS = ['mmdet-swin', 'timm-swin', 'timm-convnext', 'gvt', 'gvt-torch']  # those that are installed
_OF_ONE_SIZE = 'timm-swin'
ROUNDS = 15
_SIZE_STEP = 32  # mmdet pads to this


def _at_one_size(device: torch.device, dtype: str, rounds: int, case: str, models: list[str]) -> bool:
    return bool(api.benchmark(cases=[case], models=models, device=device, dtype=dtype, rounds=rounds))


def _at_changing_sizes(device: torch.device, dtype: str, rounds: int, sides: range, models: list[str]) -> bool:
    """Times steps that each have a new size, as in COCO's augmentation, so that planning for a size is counted."""
    sizes = [(height, width) for height in sides for width in sides]
    batches = [torch.randn(2, 3, *size, device=device) for size in random.Random(0).sample(sizes, 2 * rounds)]
    steps = {}
    for name in (name for name in models if name != _OF_ONE_SIZE):
        model = peers.all_entries()[name].build((sides[0], sides[0])).to(device)
        queue = cycle([speed.make_step(model, images, True, getattr(torch, dtype)) for images in batches])
        steps[name] = lambda queue=queue: next(queue)()
    print('\n| Training at changing sizes | Median ms |\n|---|--:|')
    for name, seconds in speed.median_seconds(steps, device, rounds).items():
        print(f'| {name} | {1e3 * seconds:.1f} |', flush=True)
    return True


def time_backbones(dtype: str, rehearse: bool) -> bool:
    """Prints the tables, and returns whether all could be made. Where one model fails, the others are timed alone."""
    setting = (torch.device('cpu'), 'float32', 2) if rehearse else (torch.device('cuda', 0), dtype, ROUNDS)
    sides = range(32, 97, _SIZE_STEP) if rehearse else range(640, 1345, _SIZE_STEP)
    tables = {case: partial(_at_one_size, *setting, case) for case in (['train:1x224x224'] if rehearse else CASES)}
    tables['changing sizes'] = partial(_at_changing_sizes, *setting, sides)
    models, all_made = [name for name in MODELS if name in peers.all_entries()], True
    for title, table in tables.items():
        if not attempt(title, partial(table, models)):
            all_made = False
            for name in models:
                attempt(f'{title}, {name}', partial(table, [name]))
    return all_made
