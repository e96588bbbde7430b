"""However a run ends, it leaves its weights, and only the same run continues from them."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time

import probes
import pytest
import torch
from helpers import ROOT
from toolbox import free_port, mmgvt, scalars, small_config

from mmgvt.weights import read_checkpoint

pytestmark = pytest.mark.integration


def reads(folder, name):
    return (folder / f'{name}.reads').read_text().splitlines()


@pytest.mark.parametrize(('epochs', 'step', 'number'), [(None, 3, 'SIGTERM'), (2, 6, 'SIGINT'), (2, 4, 'SIGTERM')])
def test_a_signal_saves_its_step(tmp_path, configure, monkeypatch, epochs, step, number):
    monkeypatch.setattr(probes.At, 'action', lambda _: os.kill(os.getpid(), getattr(signal, number)))
    settings = dict(kind='classifier', epochs=epochs, default_hooks__checkpoint__interval=8)
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as stop:
        sys.exit(mmgvt('train', configure(custom_hooks=[dict(type='At', step=step)], **settings)))
    assert stop.value.code == 128 + getattr(signal, number)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert read_checkpoint(tmp_path / 'run/stopped.pth')['meta']['iter'] == step
    assert f'Stopped after {step} of 8' in (tmp_path / 'run/report.html').read_text()
    assert mmgvt('train', configure(**settings), '--resume') == 0
    assert mmgvt('train', configure('whole', **settings)) == 0
    assert scalars(tmp_path / 'run', 'lr') == scalars(tmp_path / 'whole', 'lr')
    assert reads(tmp_path, 'run') == reads(tmp_path, 'whole')
    assert not (tmp_path / 'run/stopped.pth').exists()
    assert [row[0] for row in json.loads((tmp_path / 'run/history.json').read_text())['steps']] == list(range(1, 9))


@pytest.mark.one_stack
@pytest.mark.slow
def test_sigterm_to_every_process_of_two_ranks(tmp_path, configure):
    config = configure(kind='classifier', workers=1, train_cfg=dict(max_iters=100_000, val_interval=3))
    environment = dict(os.environ, PYTHON=sys.executable, PORT=free_port())
    command = [ROOT / 'tools/dist_train.sh', config, '2']
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        text = next(line for line in run.stdout if 'Iter(train)' in line)
        time.sleep(random.Random(0).random())
        for process in descendants(run.pid):
            os.kill(process, signal.SIGTERM)
        text += run.stdout.read()
    last = max(map(int, re.findall(r'Iter\(train\) \[ *(\d+)', text)))
    assert read_checkpoint(tmp_path / 'run/stopped.pth')['meta']['iter'] == last, text


def descendants(pid):
    with open(f'/proc/{pid}/task/{pid}/children') as children:
        return [pid, *(each for child in children.read().split() for each in descendants(int(child)))]


@pytest.fixture
def half_done(tmp_path, configure, interrupt):
    config = configure(
        kind='classifier', custom_hooks=[dict(type='At', step=-1)], default_hooks__checkpoint__max_keep_ckpts=2
    )
    interrupt(config, 5)
    return config


def test_another_batch_rate_or_class_order_is_refused(tmp_path, half_done, capsys):
    for option, reason in [
        ('train_dataloader.batch_size=4', 'trained with a total batch of 2'),
        ('optim_wrapper.optimizer.lr=0.5', 'This run has a total batch of 2, and a learning rate of up to'),
        ('train_dataloader.dataset.metainfo.classes=(light,dark)', "Class 0 is 'dark' in"),
    ]:
        assert mmgvt('train', half_done, '--resume', '--cfg-options', option) == 2
        assert reason in capsys.readouterr().err
    reordered = '--cfg-options', 'test_dataloader.dataset.metainfo.classes=(light,dark)'
    assert mmgvt('test', tmp_path / 'run', *reordered) == 2
    assert "Class 0 is 'dark' in" in capsys.readouterr().err


def test_zeroed_bytes_are_found(tmp_path, half_done, capsys):
    path = tmp_path / 'run/iter_4.pth'
    with path.open('r+b') as file:
        file.seek(path.stat().st_size // 4)
        file.write(bytes(64))
    assert mmgvt('test', half_done, path) == 2
    assert 'damaged' in capsys.readouterr().err
    assert mmgvt('train', half_done, '--resume') == 0
    assert 'Resumed at epoch 0, iteration 2' in capsys.readouterr().out


def test_a_one_cycle_run_resumes(tmp_path, configure, interrupt):
    cycle = [dict(type='OneCycleLR', eta_max=1e-3, total_steps=8, by_epoch=False)]
    settings = dict(kind='classifier', param_scheduler=cycle, custom_hooks=[dict(type='At', step=-1)])
    interrupt(configure(**settings), 5)
    assert mmgvt('train', configure(**settings), '--resume') == 0
    assert scalars(tmp_path / 'run', 'lr')[8] == pytest.approx(1e-3 / 25 / 1e4, rel=1e-3)


def test_a_one_cycle_checkpoint_of_an_earlier_release_is_read(tmp_path):
    from mmengine.optim import OneCycleLR

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    state = OneCycleLR(optimizer, eta_max=1e-3, total_steps=8, by_epoch=False).state_dict()
    torch.save(dict(state_dict=dict(weight=torch.ones(2)), param_schedulers=[state]), tmp_path / 'old.pth')
    assert read_checkpoint(tmp_path / 'old.pth')['param_schedulers'][0]['total_steps'] == 8


def test_the_best_checkpoint_outlasts_worse_ones_and_a_resume(tmp_path, configure, interrupt, capsys):
    scripted = dict(type='ScriptedScores', by_iteration={2: 10.0, 4: 70.0, 6: 30.0, 8: 20.0})
    settings = dict(kind='classifier', train_cfg__val_interval=2, custom_hooks=[dict(type='At', step=-1), scripted])
    interrupt(configure(**settings), 6)
    assert mmgvt('train', configure(**settings), '--resume') == 0
    assert sorted(path.name for path in (tmp_path / 'run').glob('*.pth')) == ['best.pth', 'iter_8.pth']
    assert read_checkpoint(tmp_path / 'run/best.pth')['meta']['iter'] == 4
    assert 'Best     top-1 70.0, at iteration 4' in capsys.readouterr().out


def test_what_would_fail_in_validation_fails_before_the_first_step(tmp_path, data, capsys):
    config = small_config('segmentor', tmp_path, model__test_cfg=dict(mode='slide'))  # with no stride
    assert mmgvt('train', config, *data['segmentor'], '--iters', 2, '--work-dir', tmp_path / 'run') == 2
    assert 'Validation would fail' in capsys.readouterr().err
    assert not list(tmp_path.glob('run/*.pth'))
