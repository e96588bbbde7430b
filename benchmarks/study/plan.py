"""Every run of the study, and the `mmgvt` command that each one is."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models import BACKBONES, HOOK_OF

from mmgvt.mm.config import load_config, save_config
from mmgvt.pretrain.donor import SWIN_TINY

CONFIGS = Path(__file__).parent / 'configs'
PUBLISHED = Path(__file__).parent / 'results'
SEEDS = (0, 1, 2)

# Small models.
RIVALS = ('gvt', 'nat', 'swin')
UNIT_GAIN = tuple(f'{model}-unit-gain' for model in RIVALS)
RATES = (5e-4, 1e-3, 2e-3)

# The whole GVT-Tiny. `quick` is 300 steps on CamVid. In `timed` and `coco`, a random start has more steps, so that
# it trains for at least as long as the other takes to prepare and to train.
STARTS = ('small', 'random', 'inherited', 'distilled', 'donor')
STEPS = dict(tuning=200, cifar=780, camvid=500, quick=300, timed=1300, coco=600)
RANDOM_STEPS = dict(timed=1850, coco=760)
WEIGHTS = dict(camvid=('camvid', 128, 8, 800), imagenette=('imagenette160', 224, 4, 500))  # images, size, batch, steps
RANDOM_RATE = 0.5  # of the head's, for a random backbone that has time. A pretrained one takes a fifth.
_NO_WORKERS = 'train_dataloader.num_workers=0', 'val_dataloader.num_workers=0'


@dataclass(frozen=True)
class Run:
    data: str  # a key of STEPS; or 'weights', with a key of WEIGHTS as its model
    model: str = 'tiny'
    variant: str = 'random'  # a start, or a rate to try
    seed: int = 0

    @property
    def name(self) -> str:
        return f'{self.data}_{self.model}_{self.variant}_{self.seed}'

    @property
    def makes_weights(self) -> bool:
        return self.data == 'weights' or (self.data in RANDOM_STEPS and self.variant == 'inherited' and not self.seed)

    @property
    def needs(self) -> list[Run]:
        if self.data == 'cifar':
            return [Run('tuning', model, str(rate)) for model in RIVALS for rate in RATES]
        if self.data == 'quick' and self.variant in ('inherited', 'distilled'):
            return [Run('weights', 'camvid', self.variant)]
        if self.data in RANDOM_STEPS and self.variant == 'inherited' and self.seed:  # the first seed prepares for all
            return [Run(self.data, 'tiny', 'inherited')]
        return []


def runs() -> list[Run]:
    found = [Run('weights', images, start) for start in ('inherited', 'distilled') for images in WEIGHTS]
    found += [Run('quick', 'tiny', start, seed) for seed in SEEDS for start in STARTS]
    found += [
        Run(data, 'tiny', x, seed) for data in ('timed', 'coco') for seed in SEEDS for x in ('inherited', 'random')
    ]
    found += [Run('camvid', model, seed=seed) for seed in SEEDS for model in (*UNIT_GAIN, *RIVALS)]
    found += [Run('tuning', model, str(rate)) for model in RIVALS for rate in RATES]
    main = (*RIVALS, UNIT_GAIN[0])
    return found + [Run('cifar', x, seed=seed) for x in BACKBONES for seed in (SEEDS if x in main else SEEDS[:2])]


@dataclass(frozen=True)
class Study:
    data: Path
    out: Path
    length: float
    continues: bool = False  # the published study, whose results count as done

    def result(self, run: Run) -> Any:
        """None until the run is finished."""
        paths = (folder / f'{run.name}.json' for folder in (self.out, *[PUBLISHED] * self.continues))
        return next((json.loads(path.read_text()) for path in paths if path.exists()), None)

    def is_done(self, run: Run) -> bool:
        """For another run to build on. Published results come without their weights."""
        return bool(self.result(run)) and (not run.makes_weights or self.weights(run).exists())

    def weights(self, run: Run) -> Path:
        return self.out / run.name / ('inherited.pth' if run.variant == 'inherited' else f'iter_{self.steps(run)}.pth')

    def best_rate(self) -> float:
        """One for all models, since a single short trial is too noisy to choose for one."""
        return max(RATES, key=lambda rate: sum(self.result(Run('tuning', m, str(rate)))['score'] for m in RIVALS))

    def steps(self, run: Run) -> int:
        steps = {**STEPS, **RANDOM_STEPS} if run.variant == 'random' else STEPS
        return max(4, round((WEIGHTS[run.model][3] if run.data == 'weights' else steps[run.data]) * self.length))

    def command(self, run: Run) -> list[Any]:
        """Writes the run's config, and returns the arguments that make or train it."""
        flags = ['--iters', self.steps(run), '--work-dir', self.out / run.name]
        if run.data == 'weights':
            folder, size, batch, _ = WEIGHTS[run.model]
            given = ['--images', self.data / folder, '--size', size]
            given += ['--top1', self.data / 'imagenet250'] * (run.model == 'imagenette')
            if run.variant == 'inherited':
                return ['inherit', *given, '--out', self.weights(run), '--effort', min(1, self.length)]
            rarely = 'train_cfg.val_interval=20000', 'default_hooks.checkpoint.interval=5000'
            options = '--cfg-options', 'randomness.seed=0', *rarely, *_NO_WORKERS
            return ['distill', *given, *flags, '--batch-size', batch, '--resume', *options]
        config = self.out / run.name / 'given' / 'config.py'
        save_config(self._config(run), config)
        if run.data == 'coco':
            flags += ['--data', self.out / 'coco', '--no-tiles']
        elif run.data not in ('cifar', 'tuning'):
            flags += ['--data', self.data / 'camvid', '--ignore-label', 11]
        if run.variant in ('inherited', 'distilled'):
            flags += ['--pretrained', self.weights(run.needs[0]) if run.needs else 'inherit']
        return ['train', config, *flags, *['--pretrained', SWIN_TINY] * (run.variant == 'donor')]

    def _config(self, run: Run) -> Any:
        names = dict(tuning='cifar', quick='camvid_full', timed='camvid_full', coco='coco_full')
        cfg = load_config(CONFIGS / f'{names.get(run.data, run.data)}.py')
        cfg.randomness = dict(seed=run.seed)
        cfg.custom_hooks = [dict(type=HOOK_OF[run.model])] if run.model in HOOK_OF else []
        whole = dict(small=dict(init='small'), donor=dict(arch='swin-tiny')).get(run.variant, {})
        cfg.model.backbone = {**cfg.model.backbone, **BACKBONES.get(run.model, whole)}
        arch = cfg.model.backbone.arch
        widths = [({'tiny': 128, 'swin-tiny': 96}.get(str(arch)) or arch.embed_dims) << stage for stage in range(4)]
        if 'decode_head' in cfg.model:
            cfg.model.decode_head.in_channels, cfg.model.auxiliary_head.in_channels = widths, widths[2]
        if run.data in RANDOM_STEPS:
            cfg.custom_hooks.append(dict(type='StartTimeHook'))
            cfg.train_cfg.val_interval = cfg.default_hooks.checkpoint.interval = cfg.train_cfg.get('max_iters', 12)
            if run.variant == 'random':
                cfg.optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult = RANDOM_RATE
        if run.data in ('cifar', 'tuning'):
            cfg.model.head.in_channels = widths[3]
            self._use_cifar(cfg, run)
        return cfg

    def _use_cifar(self, cfg: Any, run: Run) -> None:
        cfg.model.backbone['window_size' if run.model.startswith('swin') else 'kernel_size'] = 3
        cfg.optim_wrapper.optimizer.lr = float(run.variant) if run.data == 'tuning' else self.best_rate()
        for loader, split in ('train', 'train'), ('val', 'test'):
            listing = f'tune_{split}.txt' if run.data == 'tuning' else f'{split}.txt'
            cfg[f'{loader}_dataloader'].dataset.update(data_root=str(self.out / 'cifar10'), ann_file=listing)
