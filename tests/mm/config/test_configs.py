import re

import pytest
import torch
import yaml
from helpers import ROOT, SMALL
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import Compose
from mmengine.optim import OptimWrapper, build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS
from toolbox import SHIPPED, mmgvt, small_config

from mmgvt.cli.options import setting
from mmgvt.mm.config import load_config, save_config, shipped_configs
from mmgvt.mm.config.schedule import stretch, without_empty_schedulers
from mmgvt.mm.config_nodes import pipeline_of
from mmgvt.mm.model import build_model

pytestmark = pytest.mark.integration


@pytest.mark.parametrize('path', [p for p in shipped_configs() if p.parent.name != 'distill'], ids=lambda p: p.stem)
def test_every_config_builds_and_its_widths_agree(path, monkeypatch):
    cfg = load_config(path)
    monkeypatch.setattr(torch.Tensor, 'normal_', lambda tensor, *_, **__: tensor)  # most of the time to build
    monkeypatch.setattr(torch.Tensor, 'uniform_', lambda tensor, *_, **__: tensor)
    model = build_model(cfg)
    widths = model.backbone.out_channels
    if cfg.default_scope == 'mmdet':
        assert model.neck.in_channels == widths
    elif cfg.default_scope == 'mmseg':
        assert (model.decode_head.in_channels, model.auxiliary_head.in_channels) == (widths, widths[2])
    else:
        assert [model.head.in_channels] == widths
    assert 'pico' in path.name or f'{model.backbone.architecture.block}-' in path.name
    for pipeline in pipeline_of(cfg.train_dataloader), pipeline_of(cfg.test_dataloader), cfg.get('tta_pipeline', []):
        Compose(pipeline)


def test_the_model_index_lists_every_config_and_claims_no_results():
    files = yaml.safe_load((ROOT / 'model-index.yml').read_text())['Import']
    models = [model for file in files for model in yaml.safe_load((ROOT / file).read_text())['Models']]
    assert sorted(ROOT / model['Config'] for model in models) == [p for p in shipped_configs() if 'pico' not in p.name]
    assert not any(model.get('Results') or model.get('Weights') for model in models)


@pytest.mark.parametrize('kind', ['detector', 'segmentor', 'classifier'])
@pytest.mark.parametrize('block', ['nat', 'swin', 'stvit'])
def test_weight_decay_on_the_built_optimiser(tmp_path, kind, block):
    cfg = load_config(small_config(kind, tmp_path, model__backbone__block=block))
    model = build_model(cfg)
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    decay = {id(parameter): group['weight_decay'] for group in groups for parameter in group['params']}
    for name, parameter in model.backbone.named_parameters():
        exempt = 'norm' in name or name.endswith(('bias_table', 'gate.bias'))
        exempt |= kind == 'classifier' and parameter.dim() == 1
        assert (decay[id(parameter)] == 0) == exempt, name


def test_mmpretrains_layer_decay(tmp_path):
    cfg = load_config(small_config('classifier', tmp_path))
    model = build_model(cfg)
    cfg.optim_wrapper.update(constructor='LearningRateDecayOptimWrapperConstructor')
    cfg.optim_wrapper.paramwise_cfg = dict(layer_decay_rate=0.5)
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    rates = {id(parameter): group['lr'] for group in groups for parameter in group['params']}
    assert rates[id(model.backbone.stem.conv1.weight)] == 1e-3 * 0.5 ** (sum(SMALL['depths']) + 1)
    assert rates[id(model.head.fc.weight)] == 1e-3


def learning_rates(cfg, steps_per_epoch):
    """Each iteration's rate as a share of the peak, by mmengine's own schedulers."""
    optimiser = OptimWrapper(torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0))
    epochs = cfg.train_cfg.get('max_epochs')
    total = epochs * steps_per_epoch if epochs else cfg.train_cfg.max_iters
    schedulers, rates = [], []
    for entry in cfg.param_scheduler or []:
        entry = {'end': epochs if entry.get('by_epoch', True) else total, **entry}
        defaults = dict(optimizer=optimiser, epoch_length=steps_per_epoch)
        schedulers.append(PARAM_SCHEDULERS.build(entry, default_args=defaults))
    optimiser.optimizer.step()
    for step in range(1, total + 1):
        rates.append(optimiser.get_lr()['lr'][0])
        for scheduler in schedulers:
            if not scheduler.by_epoch or step % steps_per_epoch == 0:
                scheduler.step()
    return rates


@pytest.mark.parametrize(
    ('kind', 'steps', 'total', 'points'),
    [
        ('classifier', 4, 1240, {0: 1e-3, 20: 1, 610: 0.505, 1200: 0.01, 1239: 0.01}),
        ('detector', 100, 1200, {0: 1e-3, 500: 1, 799: 1, 800: 0.1, 1100: 0.01}),
        ('cascade', 100, 3600, {2699: 1, 2700: 0.1, 3300: 0.01}),
        ('segmentor', 100, 160_000, {0: 1e-6, 1500: 1, 80_750: 0.5}),
    ],
)
def test_the_recipes_schedules(kind, steps, total, points):
    rates = learning_rates(load_config(SHIPPED[kind]), steps)
    assert len(rates) == total
    assert {step: rates[step] for step in points} == pytest.approx(points, rel=0.01)


@given(st.sampled_from(list(SHIPPED)), st.integers(10, 40), st.integers(6, 20), st.booleans())
def test_a_rescaled_schedule_still_rises_to_its_peak_and_decays(kind, steps, epochs, in_epochs):
    cfg = load_config(SHIPPED[kind])
    length = dict(epochs=epochs) if in_epochs else dict(iters=epochs * steps)
    cfg = without_empty_schedulers(stretch(cfg, steps, **length), steps)
    rates = learning_rates(cfg, steps)
    assert len(rates) == epochs * steps
    assert max(rates[: len(rates) // 5]) == pytest.approx(1, rel=0.02)
    assert max(rates) <= 1.001 and rates[-1] <= 0.101


def test_text_in_a_saved_config_stays_text(tmp_path):
    cfg = load_config(SHIPPED['detector'])
    cfg.names = ("it's", 'a "b"', '{{fileDirname}}', '{{ _base_.model }}', '{{$HOME:x}}', 'back\\slash', 'é\n猫')
    save_config(cfg, tmp_path / 'saved.py')
    assert load_config(tmp_path / 'saved.py').names == cfg.names


def test_configs_are_listed_and_found_by_name(capsys):
    assert mmgvt('configs') == 0
    assert f'{SHIPPED["cascade"]}.py' in capsys.readouterr().out
    assert mmgvt('train', 'no-such-config') == 2
    assert 'mmgvt configs' in capsys.readouterr().err


@pytest.mark.parametrize(
    ('model', 'options'), re.findall(r'\| `([\w-]+)` \| `(model\..*)` \|', (ROOT / 'docs/models.md').read_text())
)
def test_each_documented_ablation_runs(model, options):
    cfg = load_config(f'gvt-{model}_8xb128-300e_in1k', dict(map(setting, options.split())))
    with torch.no_grad():
        assert build_model(cfg)(torch.randn(1, 3, 32, 32)).shape == (1, 1000)
