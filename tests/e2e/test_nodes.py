"""Two nodes on loopback, each with a disk of its own, through the Slurm scripts.

Stand-ins for srun and scontrol start a task in each node's folder. Everything below them is real.
"""

import os
import shutil

import pytest
import torch
from toolbox import metrics, small_config, tool, weights

SRUN = """#!/usr/bin/env bash
echo "srun $*" | head -1
while [ "$1" != bash ]; do shift; done
for node in 0 1; do
    (cd node$node && SLURM_NODEID=$node SLURM_JOB_ID=1 SLURM_STEP_NODELIST=both exec "$@") &
    tasks+=($!)
done
wait ${tasks[0]} && wait ${tasks[1]}
"""


@pytest.mark.slow
def test_they_train_on_own_data_and_resume(tmp_path, data):
    for name, text in dict(srun=SRUN, scontrol='#!/bin/sh\necho 127.0.0.1; echo 127.0.0.1\n').items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    nodes = tmp_path / 'node0/run', tmp_path / 'node1/run'
    for node in nodes:
        node.parent.mkdir()
    probes = dict(custom_imports__imports=['mmgvt', 'probes'], custom_hooks=[dict(type='SaveEachRank')])
    config = small_config('segmentor', tmp_path, default_hooks__checkpoint__interval=80000, **probes)
    cluster = dict(cwd=tmp_path, GPUS='2', GPUS_PER_NODE='1', PATH=f'{tmp_path}:{os.environ["PATH"]}')
    cluster.update(OMP_NUM_THREADS='1')
    train = 'slurm_train.sh', 'a partition', 'job', config, 'run', *data['segmentor'], '--iters', 4

    printed = tool(*train, **cluster)
    assert '--partition a partition --job-name job --nodes 2 --ntasks-per-node 1 --gres gpu:1' in printed
    assert all((node / 'data/train.json').exists() for node in nodes) and not list(nodes[1].glob('iter_*'))
    assert 'mIoU' in printed

    (nodes[0] / 'iter_4.pth').unlink()
    shutil.rmtree(nodes[1])
    assert 'Resumed at epoch 0, iteration 2' in tool(*train, '--resume', **cluster)
    saved, other = weights(nodes[0] / 'iter_4.pth'), weights(nodes[1] / 'rank_1.pth')
    assert all(torch.equal(saved[key], other[key]) for key in saved)

    tool(
        'slurm_test.sh', 'p', 'job', nodes[0] / config.name, nodes[0] / 'iter_4.pth', '--work-dir', 'scores', **cluster
    )
    assert 'mIoU' in metrics(tmp_path / 'node0/scores')
