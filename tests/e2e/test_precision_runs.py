"""The default precision in whole runs, on a pretended GPU."""

import sys

import pytest
import torch
from helpers import ROOT, SMALL
from toolbox import metrics, mmgvt, script, search_path, small_config

from mmgvt.weights import read_checkpoint

pytest.importorskip('triton')
pytestmark = [pytest.mark.slow, pytest.mark.integration, pytest.mark.one_stack]
PROBE = """
from mmgvt.network import GVT
from mmgvt.ops.torch_state import autocast_dtype

forward = GVT.forward
GVT.forward = lambda *arguments: print('computes in', autocast_dtype('cuda')) or forward(*arguments)
"""


def on_a_gpu(tmp_path, *commands):
    """For each command, what it printed and the types that GVT computed in. None stands for float32."""
    (tmp_path / 'dtype_probe.py').write_text(PROBE)
    words = [word for command in commands for word in ('+', *command)][1:]
    rehearse = sys.executable, ROOT / 'benchmarks/gpu_rehearse.py', '--self-test', 'failed'
    printed = script(*rehearse, *words, cwd=tmp_path, TORCH_HOME=str(tmp_path), PYTHONPATH=search_path(tmp_path))
    parts = printed.split(' took the paths ')[:-1]
    return parts, [{line.split()[-1] for line in part.splitlines() if 'computes in' in line} for part in parts]


def probed_config(tmp_path, **settings):
    backbone = dict(model__backbone__arch=dict(SMALL, depths=(1, 1, 1, 1)))
    return small_config('segmentor', tmp_path, custom_imports__imports=['mmgvt', 'dtype_probe'], **backbone, **settings)


def test_the_default_is_float16_and_a_resumed_run_keeps_its_type(tmp_path, data, shapes, monkeypatch):
    config = probed_config(tmp_path, optim_wrapper__loss_scale=4.0, train_cfg__max_iters=1, param_scheduler=None)
    train, images = ('train', config, *data['segmentor'], '--iters'), shapes[1] / 'images/validation'
    (tmp_path / 'alone').mkdir()
    (tmp_path / 'alone/step_2.pth').symlink_to(tmp_path / 'run/iter_2.pth')  # with no config beside it
    printed, types = on_a_gpu(
        tmp_path,
        (*train, 1, '--work-dir', 'run'),
        ('test', 'run', '--tta'),
        ('predict', 'run', images),
        ('predict', 'run', images, '--no-amp'),
        (*train, 2, '--work-dir', 'run', '--resume', '--amp-dtype', 'bfloat16'),
        (*train, 3, '--work-dir', 'moved', '--resume', 'alone/step_2.pth'),
    )
    assert types == [{'torch.float16'}] * 3 + [{'None'}] + [{'torch.bfloat16'}] * 2
    assert 'changes from float16 to bfloat16' in printed[4] and 'keeps its precision, bfloat16' in printed[5]

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / 'dtype_probe.py').write_text('')
    assert mmgvt('train', tmp_path / 'moved', '--resume', '--iters', 4) == 0  # on the CPU
    assert read_checkpoint(tmp_path / 'moved/iter_4.pth')['optimizer']['state'][0]['step'] == 4
    assert mmgvt('test', tmp_path / 'run') == mmgvt('predict', tmp_path / 'run', images, '--out', tmp_path / 'out') == 0


def test_no_amp_is_float32_from_inheriting_to_predicting(tmp_path, data, shapes, donor):
    start = dict(type='Inherit', donor=donor, steps=1)
    config = probed_config(tmp_path, model__backbone__init_cfg=start, train_cfg__max_iters=1, param_scheduler=None)
    train = 'train', config, *data['segmentor'], '--work-dir', 'run', '--iters'
    predict = 'predict', 'run', shapes[1] / 'images/validation'
    printed, types = on_a_gpu(tmp_path, (*train, 1, '--no-amp'), (*train, 2, '--resume'), ('test', 'run'), predict)
    assert 'Distilling, step 1 of 1' in printed[0] and types == [{'None'}] * 4


def test_a_prediction_that_overflows_float16_is_made_again_in_float32(tmp_path, trained, shapes):
    """One layer's weights grow beyond float16's range, and its batch norm takes that back."""
    config, checkpoint = trained('segmentor')
    saved = read_checkpoint(checkpoint)
    for key, factor in ('conv.weight', 2**22), ('bn.running_mean', 2**22), ('bn.running_var', 2**44):
        saved['state_dict'][f'decode_head.fpn_bottleneck.{key}'] *= factor
    torch.save(saved, tmp_path / 'large.pth')
    test, predict = ('test', config, 'large.pth'), ('predict', config, 'large.pth', shapes[1] / 'images/validation')
    commands = (*test, '--work-dir', 'half'), (*test, '--work-dir', 'exact', '--no-amp'), predict
    printed, _ = on_a_gpu(tmp_path, *commands, ('test', config, checkpoint, '--work-dir', 'usual'))
    assert [part.count('overflowed float16') for part in printed] == [1, 0, 1, 0]
    assert metrics(tmp_path / 'half') == metrics(tmp_path / 'exact')
