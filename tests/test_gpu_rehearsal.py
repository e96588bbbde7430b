"""Whole runs with --amp through the CUDA branches, on a pretended card, and on a real one if there is one."""

import os
import sys

import pytest
import torch
from helpers import ROOT, SMALL
from toolbox import scalars, script, small_config

from mmgvt.ops.triton import verdict
from mmgvt.weights import read_checkpoint

pytest.importorskip('triton')
pretended = pytest.mark.skipif(torch.version.cuda is not None, reason="the pretended card needs torch's CPU build")
SHALLOW = dict(SMALL, depths=(1, 1, 1, 1))


def rehearse(tmp_path, *arguments, **environment):
    paths = dict(TORCH_HOME=str(tmp_path), PYTHONPATH=str(ROOT / 'tests'))
    return script(sys.executable, ROOT / 'benchmarks/gpu_rehearse.py', *arguments, **paths, **environment)


@pretended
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
    printed = rehearse(tmp_path, '--verdict', 'planted_check', *commands, PLANTED='crash')

    # One line for each run, so validation took the precision of training.
    assert printed.count('GVT runs in plain torch, without its fused GPU kernels: their check crashed') == 5
    assert printed.count('GVT runs in plain torch') == 5 and 'triton fused' not in printed
    assert 'Resumed at' in printed and (tmp_path / 'segmentor/iter_3.pth').exists()
    for kind in 'detector', 'segmentor', 'classifier':
        optimiser = read_checkpoint(tmp_path / kind / 'iter_2.pth')['optimizer']
        assert optimiser['loss_scaler']['scale'] == 4 and optimiser['param_groups'][0]['fused']
        assert optimiser['state'][0]['step'] == 2 and optimiser['state'][0]['exp_avg'].any()
        assert torch.tensor(list(scalars(tmp_path / kind, 'loss').values())).isfinite().all()


@pretended
def test_a_run_inherits_on_the_card_and_settles_the_kernels_once_for_each_precision(tmp_path, data, donor):
    start = dict(type='Inherit', donor=donor, steps=2)
    config = small_config('segmentor', tmp_path, model__backbone__arch=SHALLOW, model__backbone__init_cfg=start)
    train = 'train', config, *data['segmentor'], '--amp', '--iters', 1, '--work-dir', tmp_path / 'run'
    printed = rehearse(tmp_path, *train)
    (log,) = (tmp_path / 'run').glob('*/*.log')
    assert log.read_text().count('GVT runs in plain torch') == printed.count('GVT runs in plain torch') == 2
    assert 'Distilling, step 2 of 2' in printed and 'use --amp' not in printed
    (made,) = (tmp_path / 'run/inherited').glob('*.pth')
    assert all(tensor.isfinite().all() for tensor in read_checkpoint(made)['state_dict'].values())


@pretended
def test_a_classifier_trains_through_the_kernels(tmp_path, data):
    backbone = dict(arch=SHALLOW, groups=2, out_indices=(0,))
    settings = {f'model__backbone__{name}': value for name, value in backbone.items()}
    loaders = {f'{name}_dataloader__batch_size': 1 for name in ('train', 'val')}
    config = small_config('classifier', tmp_path, model__head__in_channels=32, **settings, **loaders)
    text = config.read_text().replace('crop_size=56', 'crop_size=24').replace('scale=56', 'scale=24')
    config.write_text(text)
    train = 'train', config, *data['classifier'], '--amp', '--iters', 1, '--work-dir', tmp_path / 'run'
    printed = rehearse(tmp_path, '--verdict', 'passed', *train)
    assert printed.count('GVT takes its fused GPU kernels') == 1 and "'triton fused blocks'" in printed


@pytest.mark.skipif(not torch.cuda.is_available(), reason='it needs a GPU')
@pytest.mark.parametrize('kind', ['detector', 'segmentor', 'classifier'])
def test_a_real_card(tmp_path, data, donor, kind):
    config = small_config(kind, tmp_path, model__backbone__init_cfg=dict(type='Inherit', donor=donor, steps=2))
    train = 'train', config, *data[kind], '--amp', '--iters', 4, '--work-dir', tmp_path / 'run'
    card = dict(CUDA_VISIBLE_DEVICES=os.environ.get('CUDA_VISIBLE_DEVICES', '0'))
    printed = script(sys.executable, '-m', 'mmgvt', *train, **card)
    assert ('GVT takes its fused GPU kernels' in printed) == (verdict.unfit(0, torch.float16) is None)
    assert (tmp_path / 'run/iter_4.pth').exists()
