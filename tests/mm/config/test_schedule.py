"""Our rewrites of a schedule, a batch and an optimiser keep what the user's settings mean."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import SMALL, small
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.optim import OptimWrapper, build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS
from toolbox import mmgvt, scalars, small_config

from mmgvt import GVTBackbone
from mmgvt.mm.config import load_config, schedule
from mmgvt.mm.config.defaults import with_defaults
from mmgvt.mm.engine import optimizer

pytestmark = pytest.mark.integration


def stretched(cfg, steps_per_epoch, **length):
    return schedule.without_empty_schedulers(schedule.stretch(cfg, steps_per_epoch, **length), steps_per_epoch)


def rates(cfg, steps_per_epoch):
    """At each step, as mmengine's own schedulers give them."""
    wrapper = OptimWrapper(torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0))
    given = dict(optimizer=wrapper, epoch_length=steps_per_epoch)
    schedulers = [PARAM_SCHEDULERS.build(dict(each), default_args=given) for each in cfg.param_scheduler]
    found = []
    for step in range(cfg.train_cfg.get('max_iters') or cfg.train_cfg.max_epochs * steps_per_epoch):
        found.append(wrapper.get_lr()['lr'][0])
        wrapper.step()
        for scheduler in schedulers:
            if not scheduler.by_epoch or (step + 1) % steps_per_epoch == 0:
                scheduler.step()
    return np.array(found)


@pytest.fixture(scope='module')
def coco():
    cfg = load_config('mask-rcnn_gvt-nat-t_fpn_1x_coco')
    return {key: cfg.to_dict()[key] for key in ('train_cfg', 'param_scheduler')}


@given(epochs=st.integers(1, 14), steps=st.integers(40, 70))
def test_any_number_of_epochs_decays_where_the_recipe_does(coco, epochs, steps):
    cfg = Config(coco)
    cfg = stretched(cfg, steps, epochs=epochs)
    found = rates(cfg, steps)
    assert found[0] < 0.01 and found[len(found) // 10] == pytest.approx(1)
    for rate, share in (0.1, 3 / 12), (0.01, 1 / 12):
        assert np.isclose(found[len(found) // 2 :], rate).sum() == pytest.approx(share * len(found), abs=1.5)


def test_a_short_run_keeps_a_usable_warm_up():
    cfg = load_config('upernet_gvt-nat-t_8xb2-160k_ade20k-512x512')
    cfg = stretched(cfg, 100, iters=3000)
    found = rates(cfg, 100)
    assert found.argmax() + 1 == 150 and found.max() == pytest.approx(1) and found[-1] < 0.001


def test_validation_settings_are_stretched():
    options = {'train_cfg.val_begin': 80000, 'train_cfg.dynamic_intervals': [(120000, 4000)]}
    cfg = load_config('upernet_gvt-nat-t_8xb2-160k_ade20k-512x512', options)
    cfg = stretched(cfg, 100, iters=1600)
    assert (cfg.train_cfg.val_begin, cfg.train_cfg.dynamic_intervals) == (800, [(1200, 40)])


@pytest.mark.parametrize(
    ('options', 'factor'),
    [
        ([], 1 / 8),
        (['optim_wrapper.accumulative_counts=8'], 1),
        (['auto_scale_lr.enable=False'], 1),
        (['auto_scale_lr.enable=True', 'optim_wrapper.accumulative_counts=4'], 1 / 2),
    ],
)
def test_the_rate_follows_the_batch_of_a_whole_step(tmp_path, data, options, factor):
    flat = dict(param_scheduler=None, default_hooks__checkpoint=None)
    config = small_config('classifier', tmp_path, auto_scale_lr__base_batch_size=16, **flat)
    options = ['--cfg-options', 'val_cfg.fp16=False', *options]
    assert mmgvt('train', config, *data['classifier'], '--iters', 1, '--work-dir', tmp_path / 'run', *options) == 0
    assert scalars(tmp_path / 'run', 'lr')[1] == pytest.approx(1e-3 * factor)


def groups_by_name(wrapper, model):
    group = {id(parameter): group for group in wrapper.param_groups for parameter in group['params']}
    return {name: group[id(parameter)] for name, parameter in model.named_parameters()}


def with_a_head(**settings):
    return torch.nn.ModuleDict(dict(backbone=small(GVTBackbone, **settings), head=torch.nn.Linear(2, 2)))


def built_by_the_runner(model, settings):
    wrapper = dict(optimizer=dict(type='AdamW', lr=1.0, weight_decay=0.05), **settings)
    cfg = with_defaults(Config(dict(model=dict(backbone=dict(type='GVTBackbone')), optim_wrapper=wrapper)))
    build = partial(build_optim_wrapper, model)
    return optimizer.build_optim_wrapper(build, cfg.optim_wrapper, model, cfg.substitutions, saved_groups=0)


def is_exempt(name):
    return any(word in name for word in ('norm', 'bias_table', 'gate.bias', 'shortcut_scale', 'act.scale', 'act.bias'))


@pytest.mark.parametrize('block', ['caformer', 'nat'])
def test_a_config_without_exemptions_obeys_the_backbone(block):
    model = with_a_head(block=block)
    groups = groups_by_name(built_by_the_runner(model, {}), model)
    assert {name: not group['weight_decay'] for name, group in groups.items()} == {x: is_exempt(x) for x in groups}


@pytest.mark.parametrize(
    'name', ['mask-rcnn_gvt-caformer-m_fpn_1x_coco', 'upernet_gvt-caformer-m_8xb2-160k_ade20k-512x512']
)
def test_shipped_configs_obey_it_in_any_runner(name):
    model = with_a_head(block='caformer')
    groups = groups_by_name(build_optim_wrapper(model, load_config(name).optim_wrapper), model)
    exempt = {f'backbone.{name}' for name in model.backbone.no_weight_decay()}
    assert exempt == {name for name, group in groups.items() if not group['weight_decay']}
    assert any('shortcut_scale' in name for name in exempt) and any('act.scale' in name for name in exempt)


@pytest.mark.parametrize('constructor', ['GVTLayerDecayConstructor', 'LearningRateDecayOptimizerConstructor'])
@pytest.mark.parametrize(
    ('settings', 'levels'),
    [(dict(), (7, 6, 4, 1)), (dict(decay_type='stage_wise'), (5, 4, 3, 1)), (dict(num_layers=3), (4, 3, 2, 1))],
)
def test_layer_decay(constructor, settings, levels):
    assert sum(SMALL['depths']) == 6
    model = with_a_head()
    wrapper = built_by_the_runner(model, dict(constructor=constructor, paramwise_cfg=dict(decay_rate=0.5, **settings)))
    groups = groups_by_name(wrapper, model)
    names = ['stem.conv1', *(f'stages.{stage}.blocks.0.ffn.fc1' for stage in (0, 1, 3))]
    assert [groups[f'backbone.{name}.weight']['lr'] for name in names] == [0.5**level for level in levels]
    assert groups['head.weight']['lr'] == groups['backbone.norm0.weight']['lr'] == 1
