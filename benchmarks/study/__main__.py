"""Trains the models of docs/study.md, and writes its tables and curves: python benchmarks/study DATA OUT

DATA holds cifar10_jpeg.npz (JPEG bytes packed as train_jpeg, train_offsets and train_y, and likewise test_), camvid/
(images/ and annotations/, void label 11), imagenette160/ (class folders in train/ and val/), imagenet250/ (class
folders) and coco/ (100 images of each split). Stop it at any time: the same command keeps the finished runs, resumes a
distillation, and starts the others afresh. With --docs it continues the published study, which is in results/.
"""

from __future__ import annotations

import argparse
import fcntl
import json
import multiprocessing
import os
import shutil
import sys
import time
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

import cifar
import coco_cut
import report
import torch
from measure import measure
from plan import PUBLISHED, Run, Study, runs

from mmgvt.utils.files import write_text

_TAKEN = 3  # a child's exit status when another process has its run


def _attempt(study: Study, run: Run) -> None:
    """Does a run unless another process has it. It is forked, since mmengine's loggers and scopes are global."""
    with open(study.out / f'{run.name}.log', 'a') as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(_TAKEN)
        if not study.is_done(run):
            for stream in 1, 2:
                os.dup2(log.fileno(), stream)
            if run.data != 'weights':
                shutil.rmtree(study.out / run.name, ignore_errors=True)
            write_text(study.out / f'{run.name}.json', json.dumps(measure(study, run)))


def run_all(study: Study, waiting: list[Run], jobs: int) -> None:
    running: dict[Run, multiprocessing.process.BaseProcess] = {}
    while waiting or running:
        ready = [run for run in waiting if all(map(study.is_done, run.needs))]
        for run in ready[: jobs - len(running)]:
            waiting.remove(run)
            running[run] = multiprocessing.get_context('fork').Process(target=_attempt, args=(study, run))
            running[run].start()
        time.sleep(0.2)
        for run in [run for run, process in running.items() if not process.is_alive()]:
            status, result = running.pop(run).exitcode, study.result(run)
            if result and not status:
                print(f'{run.name}: {result["score"]:.2f}', flush=True)
            elif status == _TAKEN:  # by another copy of this command
                waiting.append(run)
            else:
                sys.exit(f'{run.name} failed: see {study.out / run.name}.log')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path)
    parser.add_argument('out', type=Path)
    parser.add_argument('--jobs', type=int, default=2, help='runs at once, on one thread each (default: 2)')
    parser.add_argument('--length', type=float, default=1.0, help='multiplies the steps of every run')
    parser.add_argument('--only', nargs='+', default=['*'], help="runs by name, such as 'camvid_*'")
    parser.add_argument('--docs', action='store_true', help='write study.md and study.png in docs/, not in OUT')
    args = parser.parse_args()
    study = Study(args.data.absolute(), args.out.absolute(), args.length, args.docs)
    if {result['length'] for result in map(study.result, runs()) if result} - {study.length}:
        sys.exit(f'{args.out} holds runs of another --length')
    torch.set_num_threads(1)
    chosen = [run for run in runs() if any(fnmatch(run.name, pattern) for pattern in args.only)]
    chosen = [run for run in chosen if not study.result(run)]
    study.out.mkdir(parents=True, exist_ok=True)
    if any(run.data == 'cifar' for run in chosen):
        cifar.unpack(study.data / 'cifar10_jpeg.npz', study.out / 'cifar10')
    if any(run.data == 'coco' for run in chosen):
        coco_cut.cut(study.data / 'coco', study.out / 'coco')
    wanted = dict.fromkeys(each for run in chosen for each in (*run.needs, run))
    for package in 'mmpretrain.datasets', 'mmpretrain.models', 'mmseg.datasets', 'mmseg.models', 'mmdet.models':
        import_module(package)  # once, and not in the time of each run
    run_all(study, [run for run in wanted if not study.is_done(run)], args.jobs)
    for path in study.out.glob('*.json') if args.docs else ():
        shutil.copy(path, PUBLISHED)
    report.write(study, report.PAGE.parent if args.docs else study.out)


if __name__ == '__main__':
    main()
