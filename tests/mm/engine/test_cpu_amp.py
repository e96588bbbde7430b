"""On a CPU, --amp is taken only where it is faster."""

import pytest
import torch
from helpers import SMALL
from toolbox import SHIPPED, forget_managers, mmgvt, small_config

from mmgvt import GVT
from mmgvt.mm.config import load_config
from mmgvt.mm.inference import amp
from mmgvt.mm.model import build_model
from mmgvt.ops.cpu import library
from mmgvt.ops.torch_state import autocast_dtype

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ('config', 'backbone', 'trains', 'predicts'),
    [
        (SHIPPED['segmentor'], {}, True, True),
        (SHIPPED['segmentor'], dict(backend='torch'), False, False),
        (SHIPPED['segmentor'], dict(block='caformer'), False, True),
        ('upernet_gvt-nat-pico_shapes', {}, False, False),
        ('mask-rcnn_gvt-nat-pico_shapes', {}, False, False),
    ],
)
def test_even_with_fast_bfloat16_only_some_models_gain(monkeypatch, config, backbone, trains, predicts):
    monkeypatch.setattr(amp, 'has_fast_bfloat16', lambda: True)
    forget_managers()
    model = build_model(load_config(config, {'model.backbone': backbone}))
    assert [amp.cpu_amp_unsupported_reason(model, training) is None for training in (True, False)] == [trains, predicts]


@pytest.mark.parametrize('level', [library.NO_BFLOAT16, library.SLOW_BFLOAT16])
def test_only_amds_instruction_or_amx_is_fast(monkeypatch, level):
    monkeypatch.setattr(torch.cpu, '_is_amx_tile_supported', lambda: False, raising=False)
    monkeypatch.setattr(library.current(), 'bfloat16_level', level)
    assert not amp.has_fast_bfloat16()


def test_without_onednn_bfloat16_is_slow(monkeypatch):
    monkeypatch.setattr(library.current(), 'bfloat16_level', library.FAST_BFLOAT16)
    with torch.backends.mkldnn.flags(enabled=False):
        assert not amp.has_fast_bfloat16()


@pytest.mark.parametrize('command', ['train', 'test', 'predict', 'distill'])
@pytest.mark.parametrize('is_fast', [False, True])
def test_every_command_follows_the_rule(tmp_path, trained, data, shapes, donor, monkeypatch, capsys, command, is_fast):
    run, images, work = (
        trained('segmentor')[0].parent,
        shapes[1] / 'images/validation',
        ('--work-dir', tmp_path / 'run'),
    )
    student = '--set', f'arch={SMALL}'
    loaders = [f'{name}_dataloader.num_workers=0' for name in ('train', 'val')]
    arguments = dict(
        train=(small_config('segmentor', tmp_path), *data['segmentor'], '--iters', 1, *work),
        test=(run, *work),
        predict=(run, images, '--out', tmp_path / 'out'),
        distill=('--images', shapes[1], '--teacher-weights', donor, '--size', 64, '--pretrained', 'none', *student)
        + ('--iters', 1, '--batch-size', 2, *work, '--cfg-options', *loaders),
    )
    seen, forward = set(), GVT.forward
    monkeypatch.setattr(GVT, 'forward', lambda *given: seen.add(autocast_dtype('cpu')) or forward(*given))
    monkeypatch.setattr(amp, 'has_fast_bfloat16', lambda: is_fast)
    monkeypatch.setattr(amp, 'MIN_PARAMETERS', 0)
    capsys.readouterr()
    assert mmgvt(command, *arguments[command], '--amp') == 0
    assert (torch.bfloat16 in seen) == is_fast
    assert capsys.readouterr().out.count('ignores --amp and stays in float32') == (not is_fast)
