"""`mmgvt demo`: the same commands that a user would run on their own data."""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

from ..errors import InputError
from ..mm import shapes
from . import options

DETECTOR, SEGMENTOR = 'mask-rcnn_gvt-nat-pico_shapes', 'upernet_gvt-nat-pico_shapes'
_SHOWN = {
    'coco/bbox_mAP': 'box mAP',
    'coco/bbox_mAP_50': 'box AP50',
    'coco/segm_mAP': 'mask mAP',
    'coco/segm_mAP_50': 'mask AP50',
    'mIoU': 'mIoU',
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', type=Path, help='default: work_dirs/demo_DATE_TIME')
    parser.add_argument('--iters', type=options.positive, default=400, help='for each model (default: %(default)s)')


def _mmgvt(*arguments: object, progress: str) -> None:
    """Shows only the lines that contain `progress`, unless the command fails."""
    words = list(map(str, arguments))
    print(f'\n$ mmgvt {shlex.join(words)}', flush=True)
    command = [sys.executable, '-u', '-m', 'mmgvt', *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        lines = []
        for line in process.stdout or ():
            lines.append(line)
            if progress in line:
                print(line[line.index(progress) :], end='', flush=True)
    if process.returncode:
        raise InputError(f'mmgvt {words[0]} failed:\n{"".join(lines[-40:])}')


def run(args: argparse.Namespace) -> None:
    root = args.work_dir or Path('work_dirs', time.strftime('demo_%Y%m%d_%H%M%S'))
    if root.exists() and any(root.iterdir()):
        raise InputError(f'{root} is not empty')
    print(f'Generating pictures of shapes in {root / "data"}')
    coco, ade = shapes.generate(root / 'data', train=256, val=32)
    metrics = {}
    for config, task, data in (DETECTOR, 'detection', [coco]), (SEGMENTOR, 'segmentation', [ade, '--ignore-label', 0]):
        work = root / task
        _mmgvt('train', config, '--data', *data, '--iters', args.iters, '--work-dir', work, progress='Iter(train)')
        trained = work / f'{config}.py', work / f'iter_{args.iters}.pth'
        _mmgvt('test', *trained, '--show-dir', work / 'pictures', progress='Iter(test)')
        metrics.update(json.loads(max(work.glob('*/metrics.json')).read_text()))
    print('\nOn 32 pictures that the models did not train on:')
    for key, name in _SHOWN.items():
        print(f'  {name:10}{metrics.get(key, 0):.3f}')
    print(f'Pictures of the predictions are in {root}/detection/pictures and {root}/segmentation/pictures')
