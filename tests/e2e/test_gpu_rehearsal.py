"""Whole runs through the CUDA branches, on pretended GPUs, and on a real one if there is one."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, SMALL
from toolbox import free_port, metrics, scalars, script, small_config

from mmgvt.ops.triton import self_test, self_test_process
from mmgvt.weights import read_checkpoint

pytest.importorskip('triton')
pytestmark = pytest.mark.slow
psutil = pytest.importorskip('psutil')
SHALLOW = dict(SMALL, depths=(1, 1, 1, 1))


def rehearse(tmp_path, *arguments, **environment):
    environment.update(TORCH_HOME=str(tmp_path))
    environment.setdefault('OMP_NUM_THREADS', '1')  # on a busy machine, threads would mostly wait for each other
    return script(sys.executable, ROOT / 'benchmarks/gpu_rehearse.py', *arguments, **environment)


def events(record, kind):
    """The contexts or the launches in the file that --record wrote."""
    return [event for event in map(json.loads, record.read_text().splitlines()) if event['event'] == kind]


def test_every_task_trains_validates_and_resumes_after_the_kernels_were_rejected(tmp_path, data):
    commands = []
    for kind, dtype in dict(detector='float16', segmentor='bfloat16', classifier='float16').items():
        settings = dict(model__backbone__arch=SHALLOW, default_hooks__logger__interval=1)
        config = small_config(kind, tmp_path, optim_wrapper__loss_scale=4.0, **settings)
        commands += [
            'train',
            config,
            *data[kind],
            '--amp-dtype',
            dtype,
            '--iters',
            2,
            '--work-dir',
            tmp_path / kind,
            '+',
        ]
    saved = tmp_path / 'segmentor/segmentor.py', tmp_path / 'segmentor/iter_2.pth'
    commands += ['train', saved[0], '--resume', '--cfg-options', 'train_cfg.max_iters=3', '+', 'test', *saved, '--amp']
    printed = rehearse(tmp_path, '--self-test', 'failed', *commands)

    # One line for each run, so validation took the precision of training.
    assert printed.count('their self-test is assumed to have failed') == 5
    assert printed.count(f'WARNING - {self_test.FALLBACK}') == 5 and 'triton fused' not in printed
    assert 'Resumed at' in printed and (tmp_path / 'segmentor/iter_3.pth').exists()
    for kind in 'detector', 'segmentor', 'classifier':
        optimiser = read_checkpoint(tmp_path / kind / 'iter_2.pth')['optimizer']
        assert optimiser['loss_scaler']['scale'] == 4 and optimiser['param_groups'][0]['fused']
        assert optimiser['state'][0]['step'] == 2 and optimiser['state'][0]['exp_avg'].any()
        assert torch.tensor(list(scalars(tmp_path / kind, 'loss').values())).isfinite().all()


def test_a_run_that_inherits_asks_for_all_its_probes_at_once(tmp_path, data, donor):
    start = dict(type='Inherit', donor=donor, steps=2)
    config = small_config('segmentor', tmp_path, model__backbone__arch=SHALLOW, model__backbone__init_cfg=start)
    train = 'train', config, *data['segmentor'], '--iters', 1, '--work-dir', tmp_path / 'run'
    printed = rehearse(tmp_path, '--self-test', 'failed', *train, '--cfg-options', 'default_hooks.eta.after=0')
    assert 'a rough estimate' in printed
    (log,) = (tmp_path / 'run').glob('*/*.log')
    assert log.read_text().count(self_test.FALLBACK) == printed.count(self_test.FALLBACK) == 2  # float16 and bfloat16
    assert 'Distilling, step 2 of 2' in printed and 'use --amp' not in printed
    assert printed.count('The self-test would run here') == 2  # the probes, and then their fallbacks
    (made,) = (tmp_path / 'run/inherited').glob('*.pth')
    assert all(tensor.isfinite().all() for tensor in read_checkpoint(made)['state_dict'].values())


def test_the_launch_scripts_train_and_test_through_the_kernels_on_two_gpus(tmp_path, data):
    backbone = dict(arch=SHALLOW, groups=2, out_indices=(0,))
    settings = {f'model__backbone__{name}': value for name, value in backbone.items()}
    loaders = {f'{name}_dataloader__batch_size': 1 for name in ('train', 'val')}
    settings.update(model__head__in_channels=32, optim_wrapper__loss_scale=4.0)
    config = small_config('classifier', tmp_path, **settings, **loaders)
    text = config.read_text().replace('crop_size=56', 'crop_size=24').replace('scale=56', 'scale=24')
    config.write_text(text)
    run, record = tmp_path / 'run', tmp_path / 'record'
    machine = '--gpus', 2, '--self-test', 'passed', '--exclusive', '--record', record, '--'
    flags = *data['classifier'], '--amp', '--iters', 1, '--work-dir', run
    printed = rehearse(tmp_path, *machine, ROOT / 'tools/dist_train.sh', config, 2, *flags)
    assert printed.count('GVT takes its fused GPU kernels') == 1
    assert 0 < scalars(run, 'grad_norm')[1] < torch.inf

    contexts, launches = events(record, 'context'), events(record, 'launch')
    assert sorted(event['gpu'] for event in contexts) == [0, 1]
    assert {(event['pid'], event['gpu']) for event in launches} == {(event['pid'], event['gpu']) for event in contexts}
    first, second = ({event['variant'] for event in launches if event['gpu'] == gpu} for gpu in (0, 1))
    assert first == second and any('weight_grads' in variant for variant in first)

    rehearse(tmp_path, *machine, ROOT / 'tools/dist_test.sh', run, 2, '--amp', '--work-dir', tmp_path / 'test')
    assert metrics(tmp_path / 'test')['accuracy/top1'] == scalars(run, 'accuracy/top1')[1]


def test_a_shipped_config_with_no_flag_takes_the_fused_kernels_on_exclusive_gpus(tmp_path, shapes):
    """Nothing is patched: the self-test runs for real. The run is stopped after its first step."""
    (tmp_path / 'data/ade').mkdir(parents=True)
    (tmp_path / 'data/ade/ADEChallengeData2016').symlink_to(shapes[1])
    machine = sys.executable, ROOT / 'benchmarks/gpu_rehearse.py', '--exclusive', '--record', tmp_path / 'record', '--'
    command = ROOT / 'tools/dist_train.sh', ROOT / 'configs/demo/upernet_gvt-nat-pico_shapes.py', '1'
    environment = dict(os.environ, TORCH_HOME=str(tmp_path), PORT=free_port(), PYTHONUNBUFFERED='1')
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    printed = ''
    with subprocess.Popen([*machine, *command], cwd=tmp_path, env=environment, **pipes) as job:
        try:
            for line in job.stdout:
                printed += line
                if 'Backend:' in line:
                    break
        finally:
            for process in psutil.Process(job.pid).children(recursive=True):
                process.kill()
    assert 'mixed precision; triton fused blocks in 100% of the blocks' in printed, printed[-4000:]
    assert 'GVT takes its fused GPU kernels in torch.float16: 8 probes passed' in printed
    probed, launched = set(), set()
    for event in events(tmp_path / 'record', 'launch'):
        (probed if self_test_process.MODULE in event['argv'] else launched).add(event['variant'])
    assert len(launched) > 30 and launched <= probed


def test_a_segmentor_keeps_its_sync_batch_norm_on_two_gpus(tmp_path, data):
    config = small_config('segmentor', tmp_path, model__backbone__arch=SHALLOW)
    train = ROOT / 'tools/dist_train.sh', config, 2, *data['segmentor'], '--iters', 2, '--work-dir', tmp_path / 'run'
    rehearse(tmp_path, '--gpus', 2, '--self-test', 'failed', '--', *train)
    (log,) = (tmp_path / 'run').glob('*/*[0-9].log')
    assert 'GPU 0,1: pretended' in log.read_text() and 'reverted' not in log.read_text()
    weights = read_checkpoint(tmp_path / 'run/iter_2.pth')['state_dict']
    assert weights['decode_head.bottleneck.bn.running_mean'].abs().sum() > 0


def test_two_ranks_compute_what_one_cpu_does(tmp_path):
    launcher = sys.executable, '-m', 'torch.distributed.run', '--nproc_per_node', 2, '--master_port', free_port()
    printed = rehearse(tmp_path, '--gpus', 2, '--', *launcher, ROOT / 'tests/pretended_ranks.py')
    assert printed.count('agrees with the CPU') == 2


def test_a_context_keeps_other_processes_off_its_gpu(tmp_path):
    program = """
import subprocess, sys, torch

def child(gpu):
    command = [sys.executable, '-c', f'import torch; torch.ones(1, device="cuda:{gpu}")']
    print('child:', subprocess.run(command, capture_output=True, text=True).stderr.strip()[-19:] or 'ran')

torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.get_device_name(1), torch.cuda.get_device_capability(1)
child(1)
torch.cuda.set_device(1)
child(1)
child(0)
"""
    record = tmp_path / 'record'
    printed = rehearse(tmp_path, '--gpus', 2, '--exclusive', '--record', record, '--', sys.executable, '-c', program)
    assert re.findall('child: (.*)', printed) == ['ran', 'busy or unavailable', 'ran']
    contexts = [(event['gpu'], event['cause'], event['argv'][-1] == program) for event in events(record, 'context')]
    assert contexts == [(1, 'tensor', False), (1, 'set_device', True), (0, 'tensor', False)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason='it needs a GPU')
@pytest.mark.parametrize('kind', ['detector', 'segmentor', 'classifier'])
def test_a_real_gpu(tmp_path, data, donor, kind):
    config = small_config(kind, tmp_path, model__backbone__init_cfg=dict(type='Inherit', donor=donor, steps=2))
    train = 'train', config, *data[kind], '--amp', '--iters', 4, '--work-dir', tmp_path / 'run'
    gpu = dict(CUDA_VISIBLE_DEVICES=os.environ.get('CUDA_VISIBLE_DEVICES', '0'))
    printed = script(sys.executable, '-m', 'mmgvt', *train, **gpu)
    assert ('GVT takes its fused GPU kernels' in printed) == (self_test.unsupported_reason(0, torch.float16) is None)
    assert (tmp_path / 'run/iter_4.pth').exists()
