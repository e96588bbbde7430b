"""Tries mmgvt on a GPU machine that has no network, in under 10 minutes: python3 bundle/run.py

It installs the bundle's wheels into a temporary folder, runs the kernels' self-test, and times the backbones. Then it
trains and validates Mask R-CNN and UperNet, with GVT-Tiny and with the toolbox's Swin-T. A step that fails or runs out
of time does not stop the others, and all results go to one JSON file. Without a GPU it does the same at small sizes.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import socket
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from steps import PASSED, SKIPPED, Report, Step

BUNDLE = Path(__file__).resolve().parent
GPU_MINUTES, CPU_MINUTES = 9.5, 60.0
# The seconds that are kept for each step on a GPU. A GVT's first steps wait for Triton's compiler.
SECONDS = {'set-up': 60, 'self-test': 120, 'timings': 60, 'prepare': 20, 'gvt': 80, 'swin': 60, 'inherit': 50}
CPU_SLOWDOWN = 4
GPU_ITERS, CPU_ITERS, INHERIT_ITERS = 60, 4, 2
GPU_LOG_INTERVAL = 5
_LOG_FIELDS = {'lr', 'time', 'data_time', 'memory', 'step', 'iter', 'epoch'}
_GPU_CHECK_LINES = 1000  # its output is its result


def training_figures(work_dir: Path, output: str) -> dict[str, Any]:
    """Reads a run's log, whole or not. Times and memory are of its second half, when the kernels have been compiled."""
    logs = work_dir.glob('*/vis_data/scalars.json')
    rows = [json.loads(line) for log in logs for line in log.read_text().splitlines() if line.endswith('}')]
    training, validation = [row for row in rows if 'loss' in row], [row for row in rows if 'loss' not in row]
    figures: dict[str, Any] = dict(backend=next(iter(re.findall(r'Backend: .*', output)), None))
    if training:
        steady = training[len(training) // 2 :]
        figures.update(
            steps=training[-1]['step'],
            step_ms=round(1e3 * statistics.median(row['time'] for row in steady), 1),
            data_ms=round(1e3 * statistics.median(row['data_time'] for row in steady), 1),
            memory_mb=max((row['memory'] for row in steady if 'memory' in row), default=None),  # logged only on a GPU
            logged_step_ms=[round(1e3 * row['time']) for row in training],
            logged_losses=[f'{row["loss"]:.4g}' for row in training],  # as text, since JSON has no NaN
        )
    if validation:
        figures['scores'] = {name: f'{value}' for name, value in validation[-1].items() if name not in _LOG_FIELDS}
    return figures


def training_step(name: str, config: str, flags: list[object], folder: Path, processes: int, seconds: float) -> Step:
    """Returns the step that trains and validates a config through the installed tools/dist_train.sh."""
    with socket.socket() as free:  # a port of its own, which no run that was killed can still hold
        free.bind(('127.0.0.1', 0))
        port = free.getsockname()[1]
    work_dir, script = folder / 'runs' / name, folder / 'site/mmgvt/.mim/tools/dist_train.sh'
    command = ['env', f'PORT={port}', 'bash', script, f'{config}.py', processes, '--work-dir', work_dir, *flags]
    return Step(name, command, seconds, is_optional=name == 'inherit', figures=partial(training_figures, work_dir))


def plan(args: argparse.Namespace, folder: Path, has_gpu: bool) -> list[Step]:
    """Returns the steps that follow the installation."""
    seconds = {name: value * (1 if has_gpu else CPU_SLOWDOWN) for name, value in SECONDS.items()}
    check = [sys.executable, BUNDLE / 'benchmarks/gpu_check.py', *([] if has_gpu else ['--rehearse']), '--only']
    steps = [
        Step(name, [*check, name], seconds[name], kept_lines=_GPU_CHECK_LINES) for name in ('self-test', 'timings')
    ]
    sizes = ['--log-interval', GPU_LOG_INTERVAL] if has_gpu else ['--log-interval', 1, '--small']
    steps.append(Step('prepare', [sys.executable, BUNDLE / 'prepare.py', *sizes], seconds['prepare']))

    void = args.ignore_label if args.segmentation_data else 0
    data: dict[str, list[object]] = {
        'mask-rcnn': ['--data', args.detection_data or folder / 'data/coco', '--no-tiles'],
        'upernet': ['--data', args.segmentation_data or folder / 'data/ade', '--no-tiles'],
    }
    data['upernet'] += [] if void is None else ['--ignore-label', void]
    # GVT takes the default precision, which is mixed on a GPU. Swin-T is told to do the same.
    backbones = {'gvt': ['--pretrained', 'none'], 'swin': ['--amp'] if has_gpu else []}
    for model in data:
        for backbone, flags in backbones.items():
            name, all_flags = (
                f'{model}_{backbone}',
                [*data[model], *flags, '--iters', GPU_ITERS if has_gpu else CPU_ITERS],
            )
            steps.append(training_step(name, name, all_flags, folder, args.processes, seconds[backbone]))
    donor = [
        f'model.backbone.init_cfg.{setting}' for setting in (f'donor={folder}/donor.pth', f'steps={INHERIT_ITERS}')
    ]
    inherit = [*data['upernet'], '--iters', INHERIT_ITERS, '--cfg-options', *donor]
    return [*steps, training_step('inherit', 'upernet_gvt', inherit, folder, args.processes, seconds['inherit'])]


def machine_facts(output: str) -> dict[str, Any]:
    """Finds the line of JSON that machine.py printed, among any warnings."""
    return json.loads(next(line for line in output.splitlines() if line.startswith('{')))


def run(args: argparse.Namespace, folder: Path) -> Report:
    """Installs the wheels into `folder`, and runs every step there."""
    search_path = os.pathsep.join(filter(None, [str(folder / 'site'), os.environ.get('PYTHONPATH')]))
    settings = dict(PYTHON=sys.executable, PYTHONPATH=search_path, PYTHONUNBUFFERED='1', HF_HUB_OFFLINE='1')
    # Each module is compiled when it is first imported, and only once.
    report = Report(args.report, folder, {**os.environ, **settings, 'PYTHONDONTWRITEBYTECODE': ''})
    pip = [sys.executable, '-m', 'pip', 'install', '--no-index', '--no-deps', '--no-compile', '--no-cache-dir']
    install = Step('install', [*pip, '--target', folder / 'site', *BUNDLE.glob('wheels/*.whl')], SECONDS['set-up'])
    describe = Step('machine', [sys.executable, BUNDLE / 'machine.py'], SECONDS['set-up'], figures=machine_facts)
    report.run(install, install.seconds)
    facts = report.run(describe, describe.seconds)['figures']
    has_gpu = bool(facts.get('gpus', any(Path('/dev').glob('nvidia[0-9]*'))))
    minutes = args.minutes or (GPU_MINUTES if has_gpu else CPU_MINUTES)
    report.run_all(plan(args, folder, has_gpu), 60 * minutes)
    return report


def existing_folder(text: str) -> Path:
    """An argument's folder, as an absolute path."""
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f'{text} is not a folder')
    return Path(text).resolve()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default = time.strftime('report_%Y%m%d_%H%M%S.json')
    parser.add_argument('--report', type=Path, default=default, help='a new file (default: report_DATE_TIME.json)')
    parser.add_argument('--minutes', type=float, help=f'the deadline (default: {GPU_MINUTES}; on a CPU, {CPU_MINUTES})')
    parser.add_argument('--processes', type=int, default=1, help='for training, one for each GPU (default: 1)')
    for task in 'detection', 'segmentation':
        parser.add_argument(f'--{task}-data', type=existing_folder, metavar='DIR', help='default: generated shapes')
    parser.add_argument('--ignore-label', help='the void label of --segmentation-data, as for `mmgvt train`')
    args = parser.parse_args()
    if not (BUNDLE / 'wheels').is_dir():
        parser.error('run the copy that `make bundle` puts in dist/bundle, beside the wheels')
    if args.report.exists():
        parser.error(f'{args.report} exists already')
    args.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix='mmgvt-bundle-') as folder:
        report = run(args, Path(folder))
    failed = [name for name, entry in report.steps.items() if entry['status'] not in (PASSED, SKIPPED)]
    print(f'{"These steps did not pass: " + ", ".join(failed) if failed else "No step failed"}. See {args.report}.')
    return 1 if failed else 0


if __name__ == '__main__':
    sys.exit(main())
