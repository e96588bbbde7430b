"""Every run of the conversion study, as the `mmgvt` command that it is."""

from __future__ import annotations

import json
import random
import re
import resource
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mmgvt import api
from mmgvt.analysis.speed import hardware
from mmgvt.utils.files import write_text

HERE = Path(__file__).parent
PUBLISHED = HERE / 'results'
SEEDS = (0, 1, 2)
SCORES = dict(camvid={'mIoU': 'mIoU'}, pedestrians={'box AP': 'coco/bbox_mAP', 'mask AP': 'coco/segm_mAP'})
UNGROUPED = dict(arch=dict(embed_dims=48, depths=(2, 2, 6, 2), num_heads=(2, 4, 8, 16), mlp_ratio=2), groups=1)
ITERS = 600  # of a student
_TEACHER_FLAGS = dict(camvid=('--iters', 700), pedestrians=('--epochs', 12, '--amp'))
_DATA_FLAGS = dict(camvid=('--ignore-label', 11), pedestrians=())
_PEDESTRIAN_SPLITS = dict(test=slice(40), val=slice(40, 65), train=slice(65, None))


class Run(NamedTuple):
    data: str  # a key of SCORES
    model: str  # 'teacher', 'tiny', 'nano', 'ungrouped', 'random' or 'teacher-longer'
    seed: int = 0

    @property
    def name(self) -> str:
        return f'{self.data}_{self.model}_{self.seed}'


def runs() -> list[Run]:
    """Returns the runs, each after those that it needs."""
    models = 'tiny', 'nano', 'ungrouped', 'random'
    students = [Run(data, model, seed) for model in models for seed in SEEDS for data in SCORES]
    return [Run(data, 'teacher') for data in SCORES] + students + [Run(data, 'teacher-longer') for data in SCORES]


def split_pedestrians(source: Path, target: Path) -> None:
    """Copies Penn-Fudan's 170 photos and masks into splits of 105, 25 and 40."""
    names = sorted(path.stem for path in (source / 'PNGImages').iterdir())
    random.Random(0).shuffle(names)
    for split, chosen in _PEDESTRIAN_SPLITS.items():
        for folder, pattern in ('images', 'PNGImages/{}.png'), ('masks', 'PedMasks/{}_mask.png'):
            (target / split / folder).mkdir(parents=True, exist_ok=True)
            for name in names[chosen]:
                shutil.copy(source / pattern.format(name), target / split / folder)


@dataclass(frozen=True)
class Study:
    data: Path
    out: Path

    def folder(self, data: str) -> Path:
        return self.data / 'camvid' if data == 'camvid' else self.out / 'pedestrians'

    def result(self, name: str) -> Any:
        """Returns what a run measured, or None until it is finished."""
        path = self.out / f'{name}.json'
        return json.loads(path.read_text()) if path.exists() else None

    def step_seconds(self, run: Run) -> float:
        """Returns the median time of a run's training steps, from its log."""
        log = (self.out / f'{run.name}.log').read_text()
        return statistics.median(map(float, re.findall(r'\(train\).* time: ([\d.]+)', log)))

    def command(self, run: Run) -> list[Any]:
        teacher = Run(run.data, 'teacher')
        data, options = ('--data', self.folder(run.data), *_DATA_FLAGS[run.data]), [f'randomness.seed={run.seed}']
        if run.model == 'teacher':
            command = ['train', HERE / f'{run.data}.py', *data, *_TEACHER_FLAGS[run.data]]
        elif run.model == 'teacher-longer':  # a second schedule, whose steps take as long as nano's whole conversion
            iters = round(self.result(Run(run.data, 'nano').name)['seconds'] / self.step_seconds(teacher))
            command = ['train', self.out / teacher.name, *data, '--iters', iters]
        else:
            settings = ['--set', *(f'{key}={value}' for key, value in UNGROUPED.items()), 'rescale=False']
            student = dict(tiny=['tiny'], ungrouped=['tiny', *settings]).get(run.model, ['nano'])
            iters = 0 if run.model == 'tiny' else ITERS
            command = ['convert', self.out / teacher.name, '--student', *student, '--iters', iters]
            options += ['model.backbone.init_cfg=None'] * (run.model == 'random')
        return [*command, '--work-dir', self.out / run.name, '--resume', '--cfg-options', *options]

    def measure(self, run: Run) -> None:
        """Does or resumes a run in a process of its own, and scores its best checkpoint on the test split."""
        work = self.out / run.name
        is_resumed, before, start = work.exists(), _processor_seconds(), time.perf_counter()
        with open(self.out / f'{run.name}.log', 'a') as log:
            command = [sys.executable, '-m', 'mmgvt', *map(str, self.command(run))]
            subprocess.run(command, stdout=log, stderr=log, check=True)
        times = dict(seconds=time.perf_counter() - start, processor_seconds=_processor_seconds() - before)
        self.score(run, dict.fromkeys(times) if is_resumed else times)

    def score(self, run: Run, times: dict[str, Any]) -> None:
        work = self.out / run.name
        metrics = api.test(work, data=self.folder(run.data), split='test', work_dir=work / 'test')
        scores = {name: float(metrics[key]) * (100 if 'mAP' in key else 1) for name, key in SCORES[run.data].items()}
        log = max((work / 'test').glob('*/*.log')).read_text()  # mmseg gives each class's IoU only in its table
        classes = {
            name: float(iou) for name, iou in re.findall(r'^\| +(\w[\w ]*?) +\| +([\d.]+) +\| +[\d.]+ +\|$', log, re.M)
        }
        result = dict(times, scores=scores, classes=classes, threads=torch.get_num_threads())
        write_text(self.out / f'{run.name}.json', json.dumps(dict(result, processor=hardware(torch.device('cpu')))))


def _processor_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
