"""`api.demo`, which runs on generated data the same commands that a user would run on real data."""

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
from .defaults import DEMO_ITERS

DETECTOR, SEGMENTOR = 'mask-rcnn_gvt-nat-pico_shapes', 'upernet_gvt-nat-pico_shapes'
_VALIDATIONS = 4  # so that the report has curves
_TRAIN_IMAGES, _VAL_IMAGES = 256, 32
_ERROR_LINES = 40
_METRIC_NAMES = {
    'coco/bbox_mAP': 'box mAP',
    'coco/bbox_mAP_50': 'box AP50',
    'coco/segm_mAP': 'mask mAP',
    'coco/segm_mAP_50': 'mask AP50',
    'mIoU': 'mIoU',
}


def _run_command(*arguments: object, progress: str) -> None:
    """Runs a command in a new process. Shows only the lines that contain `progress`, unless the command fails."""
    words = list(map(str, arguments))
    print(f'\n$ mmgvt {shlex.join(words)}', flush=True)
    command = [sys.executable, '-u', '-m', 'mmgvt', *words]
    env = {**os.environ, 'CUDA_VISIBLE_DEVICES': '-1'} if unusable_gpu_reason() else None
    with subprocess.Popen(command, stdout=PIPE, stderr=STDOUT, text=True, env=env) as process:
        lines = []
        for line in process.stdout or ():
            lines.append(line)
            if progress in line:
                print(line[line.index(progress) :], end='', flush=True)
    if process.returncode:
        raise InputError(f'mmgvt {words[0]} failed:\n{"".join(lines[-_ERROR_LINES:])}')


def demo(*, work_dir: str | Path | None = None, iters: int = DEMO_ITERS) -> dict[str, float]:
    """Trains and tests a small detector and segmentor on generated images, and returns their metrics."""
    root = Path(work_dir or Path('work_dirs', time.strftime('demo_%Y%m%d_%H%M%S')))
    if root.exists() and any(root.iterdir()):
        raise InputError(f'{root} is not empty')
    print(f'Generating images of shapes in {root / "data"}')
    coco, ade = synthetic.generate(root / 'data', _TRAIN_IMAGES, _VAL_IMAGES)
    metrics = {}
    for config, task, data in (DETECTOR, 'detection', [coco]), (SEGMENTOR, 'segmentation', [ade, '--ignore-label', 0]):
        work = root / task
        options = '--iters', iters, '--cfg-options', f'train_cfg.val_interval={max(1, iters // _VALIDATIONS)}'
        _run_command('train', config, '--data', *data, '--work-dir', work, *options, progress='Iter(train)')
        _run_command('test', work, '--show-dir', work / 'predictions', progress='Iter(test)')
        metrics.update(json.loads(max(work.glob('*/metrics.json')).read_text()))
    print(f'\nOn {_VAL_IMAGES} images that the models did not train on:')
    for key, name in _METRIC_NAMES.items():
        print(f'  {name:10}{metrics.get(key, 0):.3f}')
    print(f'{root}/detection and {root}/segmentation each have a report.html, and the drawn images in predictions/.')
    return metrics
