"""Does one run, and measures what it trained."""

from __future__ import annotations

import json
import re
import sys
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from models import BACKBONES
from plan import RANDOM_STEPS, Run, Study

from mmgvt.analysis.cost import count
from mmgvt.analysis.diversity import diversity, observe
from mmgvt.analysis.speed import hardware
from mmgvt.cli import main
from mmgvt.mm.config import load_config
from mmgvt.mm.model import build_model
from mmgvt.pretrain.hook import FOLDER
from mmgvt.weights.manifest import BEST

_SCORES = ('accuracy/top1', 'mIoU', 'coco/bbox_mAP')
_DIVERSITY_IMAGES = 100


def logged(work: Path) -> dict[str, Any]:
    rows = [json.loads(row) for row in next(work.glob('*/vis_data/scalars.json')).read_text().splitlines()]
    steps = [row for row in rows if 'lr' in row]
    scores = [(row['step'], row[key] * (100 if 'mAP' in key else 1)) for row in rows for key in _SCORES if key in row]
    return dict(
        score=scores[-1][1],
        scores=scores,
        losses=[(row['step'], round(row['loss'], 4)) for row in steps],
        step_seconds=sum(row['time'] for row in steps) / len(steps),
    )


def _unsigned_diversity(maps: torch.Tensor) -> float:
    """Returns Eq. 13 with 1 - |cos|. In Eq. 13 itself, a channel's copies and its negated copies cancel."""
    unit, channels = torch.nn.functional.normalize(maps.flatten(2), dim=2), maps.shape[1]
    first, second = torch.triu_indices(channels, channels, 1)
    return 1 - (unit @ unit.mT)[:, first, second].abs().mean().item()


def _backbone_figures(cfg: Any, checkpoint: Path) -> dict[str, Any]:
    model = build_model(cfg, str(checkpoint))
    loader = Runner.build_dataloader({**cfg.val_dataloader, 'batch_size': 1, 'persistent_workers': False})
    images = [model.data_preprocessor(batch, False)['inputs'] for batch in islice(loader, _DIVERSITY_IMAGES)]
    stages = [torch.cat(maps) for maps in zip(*(observe(model.backbone, image)[0] for image in images))]
    cost = count(model.backbone, lambda: model.backbone(images[0]))
    return dict(
        parameters=cost.parameters,
        macs=cost.macs,
        diversity=[diversity(maps).mean().item() for maps in stages],
        unsigned_diversity=[_unsigned_diversity(maps) for maps in stages],
    )


def _printed_figures(log: str) -> dict[str, Any]:
    """Returns the scores that `mmgvt inherit` and `mmgvt distill` print at their end."""
    stages = re.findall(r'by stage: ([\d., ]+)\)', log)
    stages = stages[-1].split(',') if stages else re.findall(r'held_out/stage\d: ([\d.]+)', log)[-4:]
    right = re.findall(r'\((\d+) right; the teacher has (\d+)\)', log)
    agreement = list(map(float, stages))
    return dict(score=sum(agreement) / 4, agreement=agreement, top1=list(map(int, right[-1])) if right else None)


@HOOKS.register_module()
class StartTimeHook(Hook):
    """Notes the processor time at the first step."""

    seconds = 0.0

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        StartTimeHook.seconds = StartTimeHook.seconds or time.process_time()


def measure(study: Study, run: Run) -> dict[str, Any]:
    command, work = study.command(run), study.out / run.name
    is_resumed = any(work.glob('iter_*.pth'))  # and so its time is not known
    start = time.process_time()  # a run has one thread, so other programs do not lengthen it
    if main(list(map(str, command))):
        raise RuntimeError(f'{run.name} failed')
    result = dict(length=study.length, seconds=time.process_time() - start, processor=hardware(torch.device('cpu')))
    if run.data == 'weights':
        sys.stdout.flush()
        steps = study.steps(run) if run.variant == 'distilled' else 0
        if is_resumed:
            result['seconds'] = None
        return dict(result, steps=steps, **_printed_figures((study.out / f'{run.name}.log').read_text()))
    cfg = load_config(next(work.glob('*.py')))
    steps, rate = cfg.train_cfg.max_iters, cfg.optim_wrapper.optimizer.lr
    figures = _backbone_figures(cfg, work / f'iter_{steps}.pth') if run.model in BACKBONES else {}
    if run.makes_weights:
        figures['preparation_seconds'] = StartTimeHook.seconds - start
        next(work.glob(f'{FOLDER}/backbone-*.pth')).rename(study.weights(run))
    elif run.data in RANDOM_STEPS and run.needs:
        result['seconds'] += study.result(run.needs[0])['preparation_seconds']
    for checkpoint in (*work.glob('iter_*.pth'), *work.glob(BEST)):
        checkpoint.unlink()
    return dict(result, steps=steps, rate=rate, **logged(work), **figures)
