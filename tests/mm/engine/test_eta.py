"""The estimate of a job's time, on a pretended clock, and what Ctrl-C says at each phase."""

import itertools
from types import SimpleNamespace

import pytest
from helpers import SMALL
from toolbox import mmgvt, small_config, weights

from mmgvt.mm.config import fitting
from mmgvt.mm.engine.hooks import eta
from mmgvt.pretrain import hook, warm_start
from mmgvt.pretrain.inherit import fit

pytestmark = pytest.mark.integration


@pytest.fixture
def slow_clock(monkeypatch):
    """Whatever the hook times takes ten minutes."""
    monkeypatch.setattr(eta, 'time', SimpleNamespace(perf_counter=itertools.count(0, 600).__next__))


@pytest.fixture
def inheriting(data, donor, tmp_path, monkeypatch):
    """The command of a segmentor that inherits. Its head has batch norm, which a trial step must leave as it was."""
    monkeypatch.setattr(fit, 'TOKENS_PER_STAGE', (64, 16, 4, 1))
    monkeypatch.setattr(fit, '_MIN_CROPS', 4)
    backbone = dict(arch=dict(SMALL, depths=(1, 1, 1, 1)), init_cfg=dict(type='Inherit', donor=donor, steps=1))
    config = small_config('segmentor', tmp_path, model__backbone=backbone)
    return 'train', config, *data['segmentor'], '--iters', 1


def interrupted(*_, **__):
    raise KeyboardInterrupt


def test_the_first_step_gives_the_time_of_all_steps_and_validations(configure, slow_clock, capsys):
    assert mmgvt('train', configure(kind='classifier', epochs=2, train_cfg__val_interval=1)) == 0
    printed = capsys.readouterr().out
    line = (
        'ETA: about 1.8 h for the whole job (an estimate from the first steps): 7 steps, 70 min; 2 validations, 40 min'
    )
    assert line in printed and printed.count('ETA:') == 1 and '--iters 2, for a quarter' in printed


def test_inheriting_is_estimated_before_it_begins_and_the_run_is_unchanged(
    inheriting, slow_clock, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(hook, 'fit_seconds', lambda *_: 3600)
    assert mmgvt(*inheriting, '--work-dir', tmp_path / 'with') == 0
    before = capsys.readouterr().out.partition('The backbone inherits')[0]
    assert 'about 1.7 h for the whole job (a rough estimate): inheriting, 60 min; distilling' in before
    assert 'model.backbone.init_cfg.steps=0' in before
    assert mmgvt(*inheriting, '--work-dir', tmp_path / 'without', '--cfg-options', 'default_hooks.eta=None') == 0
    first, second = (weights(tmp_path / name / 'iter_1.pth') for name in ('with', 'without'))
    assert all(tensor.equal(second[key]) for key, tensor in first.items())


def test_ctrl_c_says_what_was_kept_before_the_first_step(inheriting, tmp_path, monkeypatch, capsys):
    for owner, name, message in [
        (fitting.DataFolder, 'fit', 'Nothing had been saved'),
        (warm_start, 'warm_start_rate', 'The inheriting so far is kept'),
        (hook, 'load_state', 'The inherited weights are kept'),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, interrupted)
            assert mmgvt(*inheriting, '--work-dir', tmp_path / 'run') == 130
        assert message in capsys.readouterr().err


def test_a_second_ctrl_c_names_the_last_checkpoint(configure, interrupt, capsys):
    interrupt(configure(kind='classifier', custom_hooks=[dict(type='At', step=-1)]), 4)
    assert 'The run is kept up to iteration 2, in' in capsys.readouterr().err
