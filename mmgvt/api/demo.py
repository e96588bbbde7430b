"""`demo`: the same commands that a user would run on their own data."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from subprocess import PIPE, STDOUT

from ..data import synthetic
from ..errors import InputError
from ..utils.device import unusable_gpu_reason

DETECTOR, SEGMENTOR = 'mask-rcnn_gvt-nat-pico_shapes', 'upernet_gvt-nat-pico_shapes'
ITERS = 400
_VAL_INTERVALS = {DETECTOR: 3, SEGMENTOR: 250}  # a quarter of each config's length, so that the report has curves
_TRAINING_PICTURES, _SCORED_PICTURES = 256, 32
_LINES_OF_A_FAILURE = 40
_SHOWN = {
    'coco/bbox_mAP': 'box mAP',
    'coco/bbox_mAP_50': 'box AP50',
    'coco/segm_mAP': 'mask mAP',
    'coco/segm_mAP_50': 'mask AP50',
    'mIoU': 'mIoU',
}


def _mmgvt(*arguments: object, progress: str) -> None:
    """Shows only the lines that contain `progress`, unless the command fails."""
    words = list(map(str, arguments))
    print(f'\n$ mmgvt {shlex.join(words)}', flush=True)
    command = [sys.executable, '-u', '-m', 'mmgvt', *words]
    on_the_cpu = {**os.environ, 'CUDA_VISIBLE_DEVICES': '-1'} if unusable_gpu_reason() else None
    with subprocess.Popen(command, stdout=PIPE, stderr=STDOUT, text=True, env=on_the_cpu) as process:
        lines = []
        for line in process.stdout or ():
            lines.append(line)
            if progress in line:
                print(line[line.index(progress) :], end='', flush=True)
    if process.returncode:
        raise InputError(f'mmgvt {words[0]} failed:\n{"".join(lines[-_LINES_OF_A_FAILURE:])}')


def demo(*, work_dir: str | Path | None = None, iters: int = ITERS) -> dict[str, float]:
    """Trains and tests a small detector and segmentor on generated pictures, and returns their metrics."""
    root = Path(work_dir or Path('work_dirs', time.strftime('demo_%Y%m%d_%H%M%S')))
    if root.exists() and any(root.iterdir()):
        raise InputError(f'{root} is not empty')
    print(f'Generating pictures of shapes in {root / "data"}')
    coco, ade = synthetic.generate(root / 'data', _TRAINING_PICTURES, _SCORED_PICTURES)
    metrics = {}
    for config, task, data in (DETECTOR, 'detection', [coco]), (SEGMENTOR, 'segmentation', [ade, '--ignore-label', 0]):
        work = root / task
        often = '--cfg-options', f'train_cfg.val_interval={_VAL_INTERVALS[config]}'
        _mmgvt('train', config, '--data', *data, '--iters', iters, '--work-dir', work, *often, progress='Iter(train)')
        _mmgvt('test', work, '--show-dir', work / 'pictures', progress='Iter(test)')
        metrics.update(json.loads(max(work.glob('*/metrics.json')).read_text()))
    print(f'\nOn {_SCORED_PICTURES} pictures that the models did not train on:')
    for key, name in _SHOWN.items():
        print(f'  {name:10}{metrics.get(key, 0):.3f}')
    print(f'{root}/detection and {root}/segmentation each have a report.html, and pictures/ of the predictions.')
    return metrics
