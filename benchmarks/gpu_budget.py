"""Counts a bf16 step on a GPU, with no GPU, and estimates its time on an H100: python benchmarks/gpu_budget.py

It traces the path that `auto` takes once the kernels have passed their self-test.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from gpu_model.counting import CountingGPU
from gpu_model.estimate import estimate
from gpu_model.pretend import pretending
from gpu_model.self_test import assume_self_test_passed

from mmgvt.analysis import peers
from mmgvt.api.benchmark import Case
from mmgvt.utils.files import require_writable, write_text

CASES = ['train:2x800x1344', 'train:128x224x224', 'infer:2x800x1344']
PEER = 'mmdet-swin'
MODELS = [PEER, 'gvt', 'gvt-torch', 'swin-tiny']


def host_times(train: bool) -> dict[str, float]:
    """Measures the host's milliseconds in a process of its own, where no GPU is pretended."""
    with TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).with_name('gpu_host_time.py')]
        flags = ['--json', f'{folder}/times.json', *['--inference'] * (not train)]
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, 'times.json').read_text())


def main(cases: list[str], models: list[str], json_file: Path | None, counts_only: bool) -> None:
    require_writable([json_file] if json_file else [])
    results: dict[str, dict[str, dict[str, float]]] = {case: {} for case in cases}
    entries = peers.all_entries()
    networks = {name: entries[name].build((224, 224)) for name in [PEER, *models]}  # none depends on the size
    measured = {} if counts_only else {train: host_times(train) for train in (False, True)}
    print(
        '| Case | Model | Launches | GB moved | GB saved | Estimated ms | GPU busy | Host busy | If nothing overlaps |'
    )
    print('|---|---' + '|--:' * 7 + '|')
    with pretending(CountingGPU()) as gpu:
        assume_self_test_passed()
        for case in map(Case.parse, cases):
            images = torch.empty(case.batch, 3, *case.size, device='cuda')
            for name, network in networks.items():
                gpu.step(network.cuda(), images, False, torch.bfloat16)  # fills the caches of constants
                step = gpu.step(network, images, case.train, torch.bfloat16)
                row = results[case.name][name] = step.totals()
                times = ['' for _ in range(4)]
                if not counts_only:
                    host = measured[case.train]  # any other model is charged as the peer is, for each launch
                    host_ms = host.get(name) or host[PEER] * row['launches'] / results[case.name][PEER]['launches']
                    estimates = (*estimate(step.calls, host_ms), estimate(step.calls, host_ms, overlap=False).total)
                    times, row['estimated_h100_ms'] = [f'{ms:.1f}' for ms in estimates], estimates[0]
                counts = str(row['launches']), f'{row["bytes_moved"] / 1e9:.1f}', f'{row["bytes_saved"] / 1e9:.1f}'
                print(f'| {" | ".join([case.name, name, *counts, *times])} |', flush=True)
    if json_file:
        write_text(json_file, json.dumps(results, indent=1))


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--cases', nargs='+', default=CASES)
    parser.add_argument('--models', nargs='+', default=MODELS, help="`mmgvt benchmark`'s names")
    parser.add_argument('--json', dest='json_file', type=Path, metavar='FILE')
    parser.add_argument('--counts-only', action='store_true', help='leave out the estimate, which compiles the kernels')
    main(**vars(parser.parse_args()))
