"""The precision that a config and its flags ask for, on a GPU and on a CPU."""

import mmengine.device.utils
import pytest
import torch
from mmengine.config import Config
from toolbox import SHIPPED

from mmgvt.errors import InputError
from mmgvt.mm.config import config_text, load_config, settings_in, shipped_configs
from mmgvt.mm.config.precision import (
    amp_flag,
    inheriting_dtype,
    loop_dtype,
    prediction_dtype,
    set_precision,
    training_dtype,
)

HALF, BFLOAT, FULL = torch.float16, torch.bfloat16, torch.float32
GPU, CPU = torch.device('cuda'), torch.device('cpu')
OWN_AMP = {'optim_wrapper.type': 'AmpOptimWrapper', 'optim_wrapper.dtype': 'float16', 'val_cfg.fp16': True}


@pytest.fixture(autouse=True)
def move_to(monkeypatch):
    """Each test begins on a GPU."""

    def move_to(device):
        monkeypatch.setattr(mmengine.device.utils, 'DEVICE', device)

    move_to('cuda')
    return move_to


def shipped(options=None):
    return load_config(SHIPPED['segmentor'], options)


def without_the_key(options=None):
    cfg = shipped(options)
    cfg.pop('amp')
    return cfg


def dtypes(cfg):
    return training_dtype(cfg), loop_dtype(cfg, 'val_cfg'), loop_dtype(cfg, 'test_cfg')


def saved(cfg):
    return settings_in(config_text(cfg))


@pytest.mark.one_stack
def test_every_shipped_config_is_mixed_on_a_gpu_and_float32_on_a_cpu(move_to):
    configs = [Config.fromfile(path) for path in shipped_configs()]
    for device, dtype in (GPU, HALF), (CPU, FULL):
        move_to(device.type)
        assert {(*dtypes(set_precision(cfg)), prediction_dtype(cfg, None, device)) for cfg in configs} == {(dtype,) * 4}


def test_the_given_config_is_left_alone_and_a_second_call_changes_nothing():
    cfg = shipped()
    before, once = cfg.to_dict(), set_precision(cfg)
    assert cfg.to_dict() == before != once.to_dict() == set_precision(once).to_dict()


@pytest.mark.parametrize(
    ('options', 'wanted'),
    [
        ({'optim_wrapper.dtype': 'bfloat16'}, (BFLOAT, BFLOAT, BFLOAT)),
        ({'val_cfg.fp16': False}, (HALF, FULL, FULL)),
        ({'test_cfg.fp16': False}, (HALF, HALF, FULL)),
        ({'val_cfg.type': 'MyLoop', 'test_cfg.type': 'MyLoop'}, (HALF, FULL, FULL)),
        ({'optim_wrapper.type': 'MyWrapper'}, (FULL, FULL, FULL)),
        ({'optim_wrapper.type': 'OptimWrapper'}, (FULL, FULL, FULL)),
        ({'optim_wrapper': dict(_delete_=True, head=dict(optimizer=dict(type='SGD')))}, (FULL, FULL, FULL)),
        ({'amp': False}, (FULL, FULL, FULL)),
    ],
    ids=str,
)
def test_a_configs_own_choice_is_kept(options, wanted):
    assert dtypes(set_precision(shipped(options), amp_flag(None, None, options))) == wanted


def test_a_loss_scale_is_kept():
    assert set_precision(shipped({'optim_wrapper.loss_scale': 4.0})).optim_wrapper.loss_scale == 4


def test_a_config_without_the_key_gets_only_what_it_asks_for():
    for cfg in without_the_key(), without_the_key({'optim_wrapper.type': 'AmpOptimWrapper'}):
        assert set_precision(cfg).to_dict() == cfg.to_dict() and prediction_dtype(cfg, None, GPU) == FULL
    assert dtypes(set_precision(without_the_key(), True)) == (HALF, HALF, FULL)


@pytest.mark.parametrize(
    ('options', 'flags', 'message'),
    [
        ({'optim_wrapper.type': 'MyWrapper'}, dict(amp=True), 'cannot replace'),
        ({'optim_wrapper.type': 'MyAmpWrapper'}, dict(amp=False), 'cannot replace'),
        ({'test_cfg.type': 'MyLoop'}, dict(amp=True, testing=True), 'TestLoop'),
        ({}, dict(amp=False, amp_dtype='bfloat16'), 'no --amp-dtype'),
        ({'amp': 'off'}, {}, "'auto' or False"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(options, flags, message):
    with pytest.raises(InputError, match=message):
        set_precision(shipped(options), **flags)


def test_no_amp_is_float32_throughout_and_afterwards():
    assert inheriting_dtype(set_precision(shipped())) == BFLOAT
    run = set_precision(shipped({**OWN_AMP, 'optim_wrapper.loss_scale': 4.0, 'test_cfg.fp16': True}), False)
    assert {*dtypes(run), inheriting_dtype(run), prediction_dtype(run, None, GPU)} == {FULL}
    assert not {'dtype', 'loss_scale'} & set(run.optim_wrapper)
    assert loop_dtype(set_precision(run, testing=True), 'test_cfg') == FULL
    assert loop_dtype(set_precision(set_precision(run, True, testing=True)), 'test_cfg') == HALF


def test_a_run_that_loads_its_weights_inherits_nothing():
    assert inheriting_dtype(shipped({'load_from': 'weights.pth'})) is None
    assert inheriting_dtype(load_config(SHIPPED['classifier'])) is None


@pytest.mark.parametrize('make', [shipped, without_the_key, lambda: shipped(OWN_AMP), lambda: shipped({'amp': False})])
@pytest.mark.parametrize('flags', [{}, dict(amp=False), dict(amp=True), dict(amp_dtype='bfloat16')], ids=str)
def test_a_resumed_run_keeps_its_precision(make, flags):
    first = set_precision(make(), **flags)
    second = set_precision(make(), earlier=saved(first))
    third = set_precision(make(), earlier=saved(second))
    assert dtypes(first)[:2] == dtypes(second)[:2] == dtypes(third)[:2]


def test_a_run_of_a_config_without_the_key_is_resumed_with_the_shipped_one():
    resumed = set_precision(shipped(), earlier=saved(without_the_key()))
    assert {*dtypes(resumed), prediction_dtype(resumed, None, GPU)} == {FULL}
    with_amp = without_the_key({**OWN_AMP, 'optim_wrapper.dtype': 'bfloat16', 'amp_dtype': 'bfloat16'})
    assert dtypes(set_precision(shipped(), earlier=saved(with_amp)))[:2] == (BFLOAT, BFLOAT)


def test_a_flag_or_the_config_changes_a_resumed_run():
    earlier = saved(set_precision(shipped()))
    assert dtypes(set_precision(shipped(), amp_dtype='bfloat16', earlier=earlier))[:2] == (BFLOAT, BFLOAT)
    assert dtypes(set_precision(shipped({'optim_wrapper.dtype': 'bfloat16'}), earlier=earlier))[:2] == (BFLOAT, BFLOAT)
    assert dtypes(set_precision(shipped({'amp': False}), earlier=earlier)) == (FULL, FULL, FULL)
    assert training_dtype(set_precision(shipped(), True, earlier=saved(set_precision(shipped(), False)))) == HALF


def test_a_gpus_run_visits_a_cpu(move_to):
    run = set_precision(shipped({'optim_wrapper.loss_scale': 4.0}), amp_dtype='bfloat16')
    move_to('cpu')
    visit = set_precision(shipped(), earlier=saved(run))
    assert {*dtypes(visit)[1:], *dtypes(set_precision(run))[1:], prediction_dtype(run, None, CPU)} == {FULL}
    assert loop_dtype(set_precision(set_precision(run, True, testing=True)), 'test_cfg') == BFLOAT
    move_to('cuda')
    back = set_precision(shipped(), earlier=saved(visit))
    assert dtypes(back) == (BFLOAT,) * 3 and back.optim_wrapper.loss_scale == 4


def test_a_cpus_run_moves_to_a_gpu(move_to):
    move_to('cpu')
    run = set_precision(shipped())
    move_to('cuda')
    assert loop_dtype(set_precision(run, testing=True), 'test_cfg') == prediction_dtype(run, None, GPU) == HALF
    assert training_dtype(set_precision(run, earlier=saved(run))) == FULL


def test_a_saved_config_is_read_without_running_it(tmp_path):
    text = f"amp = False\nother = open({str(tmp_path / 'ran')!r}, 'w')\nwrapper = dict(scale=dict(first=4.0), bad=f())"
    assert settings_in(text).to_dict() == dict(amp=False, wrapper=dict(scale=dict(first=4.0)))
    assert not (tmp_path / 'ran').exists() and not settings_in('not a config')
