"""Every run of the study, and the `mmgvt` command that each one is."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models import ABLATIONS, BACKBONES, HOOK_OF

from mmgvt.mm.config import load_config, save_config
from mmgvt.pretrain.donor import SWIN_TINY

CONFIGS = Path(__file__).parent / 'configs'
PUBLISHED = Path(__file__).parent / 'results'
SEEDS = (0, 1, 2)

# The small models of each dataset. A name without `unit-gain` has init='small'.
UNIT_GAIN = ('gvt-unit-gain', 'nat-unit-gain', 'swin-unit-gain')
CIFAR_MODELS = ('gvt-unit-gain', 'nat-unit-gain', 'nat', 'swin', 'gvt')
_TWO_SEEDS_ON_CIFAR = ('nat-unit-gain', *ABLATIONS)

# The whole GVT-Tiny. `quick` is 300 steps on CamVid. In `timed` and `coco`, a random start has more steps, so that
# it trains for at least as long as the other takes to prepare and to train.
STARTS = ('random', 'inherited', 'distilled', 'donor')
STEPS = dict(cifar=780, camvid=500, quick=300, timed=1300, coco=600)
RANDOM_STEPS = dict(timed=1850, coco=760)
WEIGHTS = dict(camvid=('camvid', 128, 8, 800), imagenette=('imagenette160', 224, 4, 500))  # images, size, batch, steps
RANDOM_RATE = 0.5  # of the head's rate, for a random backbone at equal time. A pretrained one takes a fifth.
_NO_WORKERS = 'train_dataloader.num_workers=0', 'val_dataloader.num_workers=0'


@dataclass(frozen=True)
class Run:
    data: str  # a key of STEPS; or 'weights', with a key of WEIGHTS as its model
    model: str = 'tiny'
    variant: str = 'random'  # one of STARTS, or 'small' for random weights with init='small'
    seed: int = 0

    @property
    def name(self) -> str:
        return f'{self.data}_{self.model}_{self.variant}_{self.seed}'

    @property
    def makes_weights(self) -> bool:
        return self.data == 'weights' or (self.data in RANDOM_STEPS and self.variant == 'inherited' and not self.seed)

    @property
    def needs(self) -> list[Run]:
        """The runs whose weights this one starts from."""
        if self.data == 'quick' and self.variant in ('inherited', 'distilled'):
            return [Run('weights', 'camvid', self.variant)]
        if self.data in RANDOM_STEPS and self.variant == 'inherited' and self.seed:  # the first seed prepares for all
            return [Run(self.data, 'tiny', 'inherited')]
        return []


def runs() -> list[Run]:
    found = [Run('weights', images, start) for start in ('inherited', 'distilled') for images in WEIGHTS]
    found += [Run('quick', 'tiny', start, seed) for seed in SEEDS for start in STARTS] + [Run('quick', 'tiny', 'small')]
    found += [
        Run(data, 'tiny', x, seed) for data in ('timed', 'coco') for seed in SEEDS for x in ('inherited', 'random')
    ]
    found += [Run('camvid', model, seed=seed) for seed in SEEDS for model in (*UNIT_GAIN, 'gvt')]
    for model in (*CIFAR_MODELS, *ABLATIONS):
        found += [Run('cifar', model, seed=seed) for seed in (SEEDS[:2] if model in _TWO_SEEDS_ON_CIFAR else SEEDS)]
    return found


@dataclass(frozen=True)
class Study:
    data: Path
    out: Path
    length: float
    continues: bool = False  # whether the published results count as done

    def result(self, run: Run) -> Any:
        """Returns what a run measured, or None until it is finished."""
        paths = (folder / f'{run.name}.json' for folder in (self.out, *[PUBLISHED] * self.continues))
        return next((json.loads(path.read_text()) for path in paths if path.exists()), None)

    def is_done(self, run: Run) -> bool:
        """Returns whether another run can build on this one. Published results come without their weights."""
        return bool(self.result(run)) and (not run.makes_weights or self.weights(run).exists())

    def weights(self, run: Run) -> Path:
        return self.out / run.name / ('inherited.pth' if run.variant == 'inherited' else f'iter_{self.steps(run)}.pth')

    def steps(self, run: Run) -> int:
        steps = {**STEPS, **RANDOM_STEPS} if run.variant == 'random' else STEPS
        return max(4, round((WEIGHTS[run.model][3] if run.data == 'weights' else steps[run.data]) * self.length))

    def command(self, run: Run) -> list[Any]:
        """Writes the run's config, and returns the arguments that make or train it."""
        flags = ['--iters', self.steps(run), '--work-dir', self.out / run.name]
        if run.data == 'weights':
            folder, size, batch, _ = WEIGHTS[run.model]
            inputs = ['--images', self.data / folder, '--size', size]
            inputs += ['--top1', self.data / 'imagenet250'] * (run.model == 'imagenette')
            if run.variant == 'inherited':
                return ['inherit', *inputs, '--out', self.weights(run), '--effort', min(1, self.length)]
            steps = self.steps(run)
            rarely = f'train_cfg.val_interval={steps}', f'default_hooks.checkpoint.interval={max(1, round(steps / 4))}'
            options = '--cfg-options', 'randomness.seed=0', *rarely, *_NO_WORKERS
            return ['distill', *inputs, *flags, '--batch-size', batch, '--resume', *options]
        config = self.out / run.name / 'given' / 'config.py'
        save_config(self._config(run), config)
        if run.data == 'coco':
            flags += ['--data', self.out / 'coco', '--no-tiles']
        elif run.data != 'cifar':
            flags += ['--data', self.data / 'camvid', '--ignore-label', 11]
        if run.variant in ('inherited', 'distilled'):
            flags += ['--pretrained', self.weights(run.needs[0]) if run.needs else 'inherit']
        return ['train', config, *flags, *['--pretrained', SWIN_TINY] * (run.variant == 'donor')]

    def _config(self, run: Run) -> Any:
        names = dict(quick='camvid_full', timed='camvid_full', coco='coco_full')
        cfg = load_config(CONFIGS / f'{names.get(run.data, run.data)}.py')
        cfg.randomness = dict(seed=run.seed)
        cfg.custom_hooks = [dict(type=HOOK_OF[run.model])] if run.model in HOOK_OF else []
        full_size = dict(small=dict(init='small'), donor=dict(arch='swin-tiny')).get(run.variant, {})
        cfg.model.backbone = {**cfg.model.backbone, **BACKBONES.get(run.model, full_size)}
        arch = cfg.model.backbone.arch
        widths = [({'tiny': 128, 'swin-tiny': 96}.get(str(arch)) or arch.embed_dims) << stage for stage in range(4)]
        if 'decode_head' in cfg.model:
            cfg.model.decode_head.in_channels, cfg.model.auxiliary_head.in_channels = widths, widths[2]
        if run.data in RANDOM_STEPS:
            cfg.custom_hooks.append(dict(type='StartTimeHook'))
            cfg.train_cfg.val_interval = cfg.default_hooks.checkpoint.interval = cfg.train_cfg.get('max_iters', 12)
            if run.variant == 'random':
                cfg.optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult = RANDOM_RATE
        if run.data == 'cifar':
            cfg.model.head.in_channels = widths[3]
            cfg.model.backbone['window_size' if run.model.startswith('swin') else 'kernel_size'] = 3
            for loader, listing in (cfg.train_dataloader, 'train.txt'), (cfg.val_dataloader, 'test.txt'):
                loader.dataset.update(data_root=str(self.out / 'cifar10'), ann_file=listing)
        return cfg
