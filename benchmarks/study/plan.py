"""Every run of the study, and the `mmgvt` command that each one is."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models import BACKBONES, HOOK_OF

from mmgvt.mm.config import load_config, save_config

CONFIGS = Path(__file__).parent / 'configs'
SEEDS = (0, 1, 2)
RIVALS = ('gvt', 'nat', 'swin')
MAIN = (*RIVALS, 'gvt-fan-in')  # these get every seed, on both data sets
RATES = (5e-4, 1e-3, 2e-3)
STEPS = dict(tuning=200, cifar=780, camvid=500, imagenette=280)
# Per data set: its training images, then the size, batch and steps of distilling on them.
TEACHING = dict(camvid=('camvid/images/train', 128, 8, 700), imagenette=('imagenette160/train', 96, 16, 900))


@dataclass(frozen=True)
class Run:
    data: str
    model: str = 'gvt'
    variant: str = 'random'  # or 'teaching' (the distillation itself), 'distilled', 'longer', or a rate to try
    seed: int = 0

    @property
    def name(self) -> str:
        return f'{self.data}_{self.model}_{self.variant}_{self.seed}'

    @property
    def needs(self) -> list[Run]:
        if self.data == 'cifar':
            return [Run('tuning', model, str(rate)) for model in RIVALS for rate in RATES]
        teaching = Run(self.data, variant='teaching')
        random = [Run(self.data, seed=seed) for seed in SEEDS]
        return dict(distilled=[teaching], longer=[teaching, *random]).get(self.variant, [])


def runs() -> list[Run]:
    found = [Run('tuning', model, str(rate)) for model in RIVALS for rate in RATES]
    found += [Run('cifar', model, seed=seed) for seed in SEEDS for model in MAIN]
    for data in 'imagenette', 'camvid':
        found.append(Run(data, variant='teaching'))
        found += [Run(data, variant=start, seed=seed) for seed in SEEDS for start in ('distilled', 'random')]
        found.append(Run(data, variant='longer'))
    found += [Run('camvid', model, seed=seed) for seed in SEEDS for model in MAIN if model != 'gvt']
    switches = [model for model in BACKBONES if model not in MAIN]
    return found + [Run('cifar', model, seed=seed) for seed in SEEDS[:2] for model in switches]


@dataclass(frozen=True)
class Study:
    data: Path
    out: Path
    length: float

    def result(self, run: Run) -> Any:
        """None until the run is finished."""
        path = self.out / f'{run.name}.json'
        return json.loads(path.read_text()) if path.exists() else None

    def best_rate(self) -> float:
        """One for all models, since a single short trial is too noisy to choose for one."""
        return max(RATES, key=lambda rate: sum(self.result(Run('tuning', m, str(rate)))['score'] for m in RIVALS))

    def steps(self, run: Run) -> int:
        if run.variant == 'longer':
            teaching, *random = map(self.result, run.needs)
            return random[0]['steps'] + round(teaching['seconds'] / min(result['step_seconds'] for result in random))
        return max(4, round((TEACHING[run.data][3] if run.variant == 'teaching' else STEPS[run.data]) * self.length))

    def command(self, run: Run) -> list[Any]:
        """Writes the run's config, and returns the arguments that train it."""
        config = self.out / run.name / 'given' / 'config.py'
        save_config(self._config(run), config)
        flags = ['--iters', self.steps(run), '--work-dir', self.out / run.name]
        if run.variant == 'teaching':
            images, size, batch, _ = TEACHING[run.data]
            flags += ['--images', self.data / images, '--size', size, '--batch-size', batch]
            overrides = 'randomness.seed=0', 'train_dataloader.num_workers=0', 'val_dataloader.num_workers=0'
            return ['distill', '--student', config, *flags, '--cfg-options', *overrides]
        if run.variant == 'distilled':
            flags += ['--pretrained', self.out / run.needs[0].name / f'iter_{self.steps(run.needs[0])}.pth']
        if run.data == 'camvid':
            flags += ['--data', self.data / 'camvid', '--ignore-label', 11]
        elif run.data == 'imagenette':
            flags += ['--data', self.data / 'imagenette160']
        return ['train', config, *flags]

    def _config(self, run: Run) -> Any:
        cfg = load_config(CONFIGS / f'{"cifar" if run.data == "tuning" else run.data}.py')
        cfg.randomness = dict(seed=run.seed)
        cfg.custom_hooks = [dict(type=HOOK_OF[run.model])] if run.model in HOOK_OF else []
        cfg.model.backbone = {**cfg.model.backbone, **BACKBONES[run.model]}
        widths = [cfg.model.backbone.arch.embed_dims << stage for stage in range(4)]
        if run.data == 'camvid':
            cfg.model.decode_head.in_channels, cfg.model.auxiliary_head.in_channels = widths, widths[2]
        else:
            cfg.model.head.in_channels = widths[3]
        if run.data in ('cifar', 'tuning'):
            self._use_cifar(cfg, run)
        return cfg

    def _use_cifar(self, cfg: Any, run: Run) -> None:
        cfg.model.backbone['window_size' if run.model == 'swin' else 'kernel_size'] = 3
        cfg.optim_wrapper.optimizer.lr = float(run.variant) if run.data == 'tuning' else self.best_rate()
        for loader, split in ('train', 'train'), ('val', 'test'):
            listing = f'tune_{split}.txt' if run.data == 'tuning' else f'{split}.txt'
            cfg[f'{loader}_dataloader'].dataset.update(data_root=str(self.out / 'cifar10'), ann_file=listing)
