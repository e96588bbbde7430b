"""Runs commands on pretended GPUs, with real values.

    python benchmarks/gpu_rehearse.py --gpus 2 -- tools/dist_train.sh CONFIG 2
    python benchmarks/gpu_rehearse.py train CONFIG + test RUN

After `--` comes any command, and each Python process under it sees the GPUs. Without `--`, mmgvt's commands run one
after another in this process. CUDA autocast, the loss scaler, the fused optimiser, DistributedDataParallel,
SyncBatchNorm and every CUDA branch run. The CPU computes torch's operators, gloo serves for NCCL, and the Triton
kernels run in Triton's slow interpreter.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_model.rehearsal import Rehearsal


def run_mmgvt(words: list[str]) -> int:
    """Runs commands that are joined by +, until one fails. It prints the paths that each took through the model."""
    from mmgvt import cli
    from mmgvt.ops import choices

    for command in (list(part) for between, part in groupby(words, lambda word: word == '+') if not between):
        with choices.recording() as made:
            status = cli.main(command)
        print(f'{command[0]} took the paths {sorted({choice.path for choice in made})}', flush=True)
        if status:
            return status
    return 0


def main(command: list[str], gpus: int, self_test: str, record: Path | None, exclusive: bool) -> int:
    with TemporaryDirectory() as locks:
        rehearsal = Rehearsal(gpus, self_test, str(record.resolve()) if record else None, locks if exclusive else None)
        rehearsal.export()
        if command[0] == '--':
            return subprocess.call(command[1:], env={'PYTHON': sys.executable, **os.environ})
        rehearsal.start()
        return run_mmgvt(command)


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--gpus', type=int, default=1, metavar='N')
    parser.add_argument(
        '--self-test',
        choices=['run', 'passed', 'failed'],
        default='run',
        help="run the kernels' self-test, or assume its result; with 'failed', GVT runs in eager torch, which is quick",
    )
    parser.add_argument(
        '--record', type=Path, metavar='FILE', help='append a line of JSON for each CUDA context and Triton launch'
    )
    parser.add_argument('--exclusive', action='store_true', help='let only one process at a time use each GPU')
    parser.add_argument('command', nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if arguments.command in ([], ['--']):
        parser.error('give a command')
    sys.exit(main(**vars(arguments)))
