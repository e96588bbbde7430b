"""Runs survive kills, full disks and divergence, and never damage one another."""

import resource
import shutil
import signal
import subprocess
import sys

import probes
import pytest
import torch
from toolbox import mmgvt, scalars, weights

from mmgvt.weights import read_checkpoint

pytestmark = pytest.mark.integration


NEVER = [dict(type='At', step=-1)]


def saved(folder):
    return sorted(path.name for path in folder.glob('iter_*.pth'))


@pytest.mark.one_stack
@pytest.mark.slow
def test_a_kill_during_a_save_resumes_from_the_one_before(tmp_path, configure):
    doomed = configure(custom_hooks=[dict(type='KillDuringSave', step=6)])
    killed = subprocess.run([sys.executable, '-m', 'mmgvt', 'train', doomed], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert saved(tmp_path / 'run') == ['iter_4.pth']
    (tmp_path / 'run.reads').unlink()
    assert mmgvt('train', configure(), '--resume') == 0
    assert mmgvt('train', configure('whole')) == 0
    assert sorted(path.name for path in (tmp_path / 'run').glob('*.pth*')) == ['best.pth', 'iter_8.pth']
    assert scalars(tmp_path / 'run', 'lr') == scalars(tmp_path / 'whole', 'lr')
    resumed, whole = ((tmp_path / f'{name}.reads').read_text().splitlines() for name in ('run', 'whole'))
    assert resumed == whole[2 * 4 :]


def test_epoch_based_runs_resume_too(tmp_path, configure, interrupt):
    settings = dict(epochs=2, default_hooks__checkpoint=dict(by_epoch=True, interval=1), custom_hooks=NEVER)
    interrupt(configure(kind='detector', **settings), 6)
    (tmp_path / 'run.reads').unlink()
    assert mmgvt('train', tmp_path / 'run.py', '--resume') == 0
    assert mmgvt('train', configure('whole', 'detector', **settings)) == 0
    assert scalars(tmp_path / 'run', 'lr') == scalars(tmp_path / 'whole', 'lr')
    assert len((tmp_path / 'run.reads').read_text().splitlines()) == 8


@pytest.mark.slow
def test_resuming_late_reads_none_of_the_skipped_data(tmp_path, configure, interrupt):
    config = configure(workers=2, custom_hooks=NEVER, train_cfg__max_iters=100_002)
    interrupt(config, 3)
    checkpoint = read_checkpoint(tmp_path / 'run/iter_2.pth')
    checkpoint['meta']['iter'] = 100_000
    torch.save(checkpoint, tmp_path / 'run/iter_100000.pth')
    (tmp_path / 'run.reads').unlink()
    assert mmgvt('train', config, '--resume') == 0
    assert (tmp_path / 'run/iter_100002.pth').exists()
    assert len((tmp_path / 'run.reads').read_text().splitlines()) < 30  # two batches, and what the workers read ahead


def test_a_damaged_last_checkpoint_is_passed_over(tmp_path, configure, interrupt):
    interrupt(configure(custom_hooks=NEVER), 3)
    (tmp_path / 'run/iter_4.pth').write_bytes((tmp_path / 'run/iter_2.pth').read_bytes()[:5000])
    assert mmgvt('train', configure(), '--resume') == 0
    assert list(scalars(tmp_path / 'run', 'lr')) == list(range(1, 9))


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, configure, monkeypatch, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(probes.At, 'action', lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1])))
    try:
        assert mmgvt('train', configure(custom_hooks=[dict(type='At', step=3)])) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 'Cannot save iter_4.pth' in capsys.readouterr().err
    assert [path.name for path in (tmp_path / 'run').glob('*.pth*')] == ['iter_2.pth']
    assert mmgvt('train', configure(), '--resume') == 0


@pytest.mark.parametrize(('interval', 'reason'), [(2, 'is no longer finite'), (1000, 'NaN or infinite for 20')])
def test_a_lasting_nan_stops_the_run(tmp_path, configure, monkeypatch, capsys, interval, reason):
    def poison(runner):
        runner.model.backbone.stem.conv1.bias.data.fill_(float('nan'))
        next(hook for hook in runner.hooks if hasattr(hook, 'last_ckpt')).interval = interval

    monkeypatch.setattr(probes.At, 'action', poison)
    settings = dict(custom_hooks=[dict(type='At', step=3)], train_cfg=dict(max_iters=100, val_interval=100))
    assert mmgvt('train', configure(**settings)) == 2
    error = capsys.readouterr().err
    assert reason in error and f'last good checkpoint is {tmp_path}/run/iter_2.pth' in error
    assert saved(tmp_path / 'run') == ['iter_2.pth']


def test_a_new_run_leaves_an_earlier_one_alone(tmp_path, trained, data, capsys):
    config, checkpoint = trained('segmentor')
    work = shutil.copytree(checkpoint.parent, tmp_path / 'run')
    before = {path: path.read_bytes() for path in work.rglob('*') if path.is_file()}
    for flags in (), data['segmentor'], ('--resume', checkpoint):
        assert mmgvt('train', config, '--work-dir', work, *flags) == 2
        assert 'holds checkpoints of an earlier run' in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in work.rglob('*') if path.is_file()}


def test_resuming_elsewhere_removes_nothing_of_the_source(tmp_path, configure, interrupt):
    interrupt(configure(custom_hooks=NEVER), 3)
    assert mmgvt('train', configure('other'), '--resume', tmp_path / 'run/iter_2.pth') == 0
    assert (saved(tmp_path / 'run'), saved(tmp_path / 'other')) == (['iter_2.pth'], ['iter_8.pth'])


def test_resuming_on_another_schedule_is_refused(configure, interrupt, capsys):
    config = configure(custom_hooks=NEVER)
    interrupt(config, 3)
    assert mmgvt('train', config, '--resume', '--iters', 16) == 2
    assert 'another schedule' in capsys.readouterr().err


def test_ema_weights_resume(tmp_path, configure, interrupt):
    hooks = [*NEVER, dict(type='EMAHook', momentum=0.5)]
    interrupt(configure(custom_hooks=hooks), 5)
    assert mmgvt('train', configure(custom_hooks=hooks), '--resume') == 0
    assert read_checkpoint(tmp_path / 'run/iter_8.pth')['ema_state_dict']['steps'] == 8


def test_checkpoints_pass_torchs_own_safe_load(trained):
    if torch.__version__ < '2.6':
        pytest.skip('older versions of weights_only refuse more')
    for kind in 'detector', 'segmentor':
        checkpoint = torch.load(trained(kind)[1], weights_only=True)
        assert checkpoint['state_dict']._metadata['backbone']['mmgvt']['format'] == 1
        assert list(checkpoint['state_dict']) == list(weights(trained(kind)[1]))
