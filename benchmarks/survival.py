"""Kills training at random moments and times a late resume: python benchmarks/survival.py OUT [KILLS]

One run is killed again and again, every second time while it writes a checkpoint, and resumed each time.
It must then have logged the learning rates of an unbroken run. Two more, on one rank and on two, get SIGTERM instead.
"""

from __future__ import annotations

import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

from mmgvt.data import synthetic
from mmgvt.weights import read_checkpoint

OFTEN = 'default_hooks.logger.interval=1', 'default_hooks.checkpoint.interval=1'


def start(*arguments: object, ranks: int = 1) -> subprocess.Popen:
    command = [sys.executable, '-u', '-m', 'mmgvt', 'train', *map(str, arguments)]
    if ranks > 1:
        command = [str(Path(__file__).parents[1] / 'tools/dist_train.sh'), command[5], str(ranks), *command[6:]]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def first_step(run: subprocess.Popen) -> int:
    for line in run.stdout:
        if step := re.search(r'Iter\(train\) \[ *(\d+)', line):
            return int(step[1])
    raise RuntimeError('The run took no step')


def finish(run: subprocess.Popen) -> None:
    printed = run.communicate()[0]
    if run.returncode:
        raise RuntimeError(printed)


def rates(work: Path) -> set[tuple[int, float]]:
    lines = [line for log in work.glob('*/vis_data/scalars.json') for line in log.open() if line.endswith('\n')]
    return {(row['step'], row['lr']) for row in map(json.loads, lines) if 'lr' in row}


def kills(config: Path, out: Path, count: int) -> None:
    work, during_save = out / 'killed', 0
    for number in range(count):
        saved = max((int(path.stem[5:]) for path in work.glob('iter_*.pth')), default=0)
        run = start(config, '--work-dir', work, '--resume', '--cfg-options', *OFTEN)
        if (step := first_step(run)) != saved + 1:
            raise RuntimeError(f'Resumed at step {step} from the checkpoint of step {saved}')
        first_step(run)  # the step before is now saved, so every kill leaves progress to resume from
        time.sleep(random.uniform(0, 1.5))
        now = time.time()
        while number % 2 and run.poll() is None and not _being_written(work, now):
            time.sleep(0.001)
        run.kill()
        run.wait()
        during_save += _being_written(work, now)
    finish(start(config, '--work-dir', work, '--resume', '--cfg-options', *OFTEN))
    same = rates(work) == rates(config.parent)
    print(f'{count} kills, {during_save} during a save. Each resumed at the right step. Same learning rates: {same}')


def signals(config: Path, out: Path, count: int, ranks: int) -> None:
    """Validations come often, so that some signals fall in one."""
    work, last, lost = out / f'stopped_{ranks}', 0, 0
    flags = '--work-dir', work, '--resume', '--cfg-options', OFTEN[0], 'train_cfg.val_interval=2'
    for _ in range(count):
        run = start(config, *flags, ranks=ranks)
        step = first_step(run)
        lost += last + 1 - step
        time.sleep(random.uniform(0, 1.5))
        run.terminate()
        last = max([step, *map(int, re.findall(r'Iter\(train\) \[ *(\d+)', run.stdout.read()))])
        run.wait()
    lost += last - read_checkpoint(work / 'stopped.pth')['meta']['iter']
    print(f'{count} times SIGTERM on {ranks} rank(s), up to step {last}: {lost} steps were lost')


def _being_written(work: Path, since: float) -> bool:
    try:
        return any(path.stat().st_mtime >= since for path in work.glob('.iter_*.partial'))
    except FileNotFoundError:
        return False


def late_resume(config: Path, out: Path) -> None:
    checkpoint = read_checkpoint(max(config.parent.glob('iter_*.pth')))
    checkpoint['meta']['iter'] = 100_000
    torch.save(checkpoint, out / 'late.pth')
    for name, flags in ('fresh', ()), ('late', ('--resume', out / 'late.pth')):
        begin = time.perf_counter()
        run = start(config, '--work-dir', out / name, *flags, '--cfg-options', *OFTEN, 'train_cfg.max_iters=160000')
        print(f'{name} start: step {first_step(run)} after {time.perf_counter() - begin:.1f} s')
        run.kill()


def main(out: Path, count: int) -> None:
    random.seed(0)
    _, ade = synthetic.generate(out / 'data', train=64, val=2)
    name, flags = 'upernet_gvt-nat-pico_shapes', ('--data', ade, '--iters', 4 * count, '--work-dir', out / 'whole')
    finish(start(name, *flags, '--cfg-options', OFTEN[0]))
    kills(out / 'whole' / f'{name}.py', out, count)
    for ranks in 1, 2:
        signals(out / 'whole' / f'{name}.py', out, count // 4, ranks)
    late_resume(out / 'whole' / f'{name}.py', out)


if __name__ == '__main__':
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 20)
