"""A run's results are never replaced by another run's, or by an output of another kind."""

import hashlib
import os
import shutil

import pytest
import torch
from toolbox import mmgvt

from mmgvt.errors import InputError
from mmgvt.utils import files
from mmgvt.weights import read_checkpoint
from mmgvt.weights.manifest import Manifest, read_meta
from mmgvt.weights.work_dir import checkpoint_in, config_in


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob('*') if path.is_file()}


def save_steps(folder, steps, **meta):
    """Writes a checkpoint for each name. The later its step, the older its modification time."""
    for name, step in steps.items():
        torch.save(dict(state_dict=torch.nn.Linear(1, 1).state_dict(), meta=dict(iter=step, **meta)), folder / name)
        os.utime(folder / name, (1e9 - step, 1e9 - step))


def forget_kind(path):
    """Leaves the record that a release without kinds wrote."""
    (path.parent / f'.mmgvt-written/{path.name}.sha256').write_text(
        hashlib.sha256(path.read_bytes()).hexdigest() + '\n'
    )


@pytest.mark.parametrize(
    'steps',
    [
        {'iter_12.pth': 12, 'iter_8.pth': 8, 'stopped.pth': 2},
        {'iter_12.pth': 12, 'stopped.pth': 9, 'iter_8.pth': 8},
        {'stopped.pth': 13, 'iter_12.pth': 12},
        {'epoch_2.pth': 200, 'stopped.pth': 150, 'iter_100.pth': 100},
        {'best_mIoU_iter_100.pth': 100, 'best_mIoU_iter_20.pth': 20},
    ],
)
def test_the_recorded_step_decides_which_checkpoint_is_latest(tmp_path, steps):
    save_steps(tmp_path, steps)
    assert checkpoint_in(tmp_path).name == next(iter(steps))
    assert [path.name for path in Manifest.read(tmp_path).resumable] == [name for name in steps if 'best' not in name]


def test_a_stale_stop_loses_to_a_checkpoint_with_a_custom_name(tmp_path):
    save_steps(tmp_path, {'stopped.pth': 2, 'model_8.pth': 8})
    (tmp_path / 'last_checkpoint').write_text('/moved/away/model_8.pth')
    assert checkpoint_in(tmp_path).name == 'model_8.pth'


def test_a_damaged_checkpoint_keeps_the_place_of_its_name(tmp_path):
    save_steps(tmp_path, {'stopped.pth': 1, 'iter_2.pth': 2, 'iter_6.pth': 6})
    for name in 'iter_4.pth', 'iter_8.pth':
        (tmp_path / name).write_bytes((tmp_path / 'iter_2.pth').read_bytes()[:300])
    assert [path.stem for path in Manifest.read(tmp_path).resumable] == [
        'iter_8',
        'iter_6',
        'iter_4',
        'iter_2',
        'stopped',
    ]


def test_reading_the_step_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'made'),)

    torch.save(dict(meta=dict(iter=3), other=MakesAFolder()), tmp_path / 'iter_3.pth')
    assert read_meta(tmp_path / 'iter_3.pth') == dict(iter=3)
    assert not (tmp_path / 'made').exists()


@pytest.mark.parametrize('trained_with', ['a', 'b'])
def test_of_two_saved_configs_the_checkpoints_own_is_taken(tmp_path, trained_with):
    for name in 'ab':
        files.write_text(tmp_path / f'{name}.py', f"launcher = 'none'\nmodel = '{name}'\nwork_dir = 'run'\n")
    os.utime(tmp_path / f'{trained_with}.py', (1e9, 1e9))
    with pytest.raises(InputError, match='several configs'):
        config_in(tmp_path)
    save_steps(tmp_path, {'iter_2.pth': 2}, cfg=f"launcher = 'pytorch'\nmodel = '{trained_with}'\nwork_dir = 'run'\n")
    assert config_in(tmp_path).stem == trained_with


def test_an_output_replaces_only_its_own_kind(tmp_path):
    path = tmp_path / 'out.json'
    files.write_text(path, 'first', 'scores')
    files.write_text(path, 'second', 'scores')
    with pytest.raises(InputError, match='holds scores, and would be replaced with timings'):
        files.write_text(path, 'third', 'timings')
    assert path.read_text() == 'second' and files.rewritable_path(path).name == 'out-2.json'
    forget_kind(path)
    files.write_text(path, 'fourth', 'scores')
    assert path.read_text() == 'fourth'


@pytest.fixture
def run(tmp_path, trained):
    """A copy of a classifier's finished run of four steps."""
    return shutil.copytree(trained('classifier')[0].parent, tmp_path / 'run')


@pytest.mark.integration
def test_a_stale_stop_does_not_repeat_a_finished_run(tmp_path, configure, interrupt):
    settings = dict(kind='classifier', custom_hooks=[dict(type='At', step=-1)])
    interrupt(configure(**settings), 3)
    stale = (tmp_path / 'run/iter_2.pth').read_bytes()
    assert mmgvt('train', configure(**settings), '--resume') == 0
    (tmp_path / 'run/stopped.pth').write_bytes(stale)
    before = {path: path.read_bytes() for path in (*tmp_path.glob('run/*.pth'), tmp_path / 'run.reads')}
    assert mmgvt('train', configure(**settings), '--resume', tmp_path / 'run/stopped.pth') == 2
    assert mmgvt('train', configure(**settings), '--resume') == 0
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.integration
@pytest.mark.parametrize(
    ('left', 'flags'),
    [
        ('best.pth', ()),
        ('best_accuracy_top1_iter_4.pth', ()),
        ('iter_4.pth', ('--cfg-options', 'default_hooks.checkpoint.filename_tmpl=model_{}.pth')),
    ],
)
def test_resuming_never_starts_anew_over_weights(run, capsys, left, flags):
    weights = (run / 'best.pth').read_bytes()
    for path in [*run.glob('*.pth'), run / 'last_checkpoint']:
        path.unlink()
    (run / left).write_bytes(weights)
    before = contents(run)
    assert mmgvt('train', run, '--resume', *flags) == 2
    assert f'such as {left}, but none that this run can resume' in capsys.readouterr().err
    assert contents(run) == before


@pytest.mark.integration
def test_a_folder_that_mixes_two_runs_is_not_resumed(run, capsys):
    other = read_checkpoint(run / 'best.pth')
    other['meta']['seed'] += 1
    torch.save(other, run / 'best.pth')
    before = contents(run)
    assert mmgvt('train', run, '--resume') == 2
    assert 'checkpoints of different runs' in capsys.readouterr().err
    assert contents(run) == before


@pytest.mark.integration
def test_a_new_run_keeps_the_report_of_one_whose_checkpoints_are_gone(run):
    for path in run.glob('*.pth'):
        path.unlink()
    before = [(run / name).read_bytes() for name in ('report.html', 'history.json')]
    assert mmgvt('train', run / 'classifier.py', '--work-dir', run, '--iters', 2) == 0
    assert [(run / name).read_bytes() for name in ('report-earlier.html', 'history-earlier.json')] == before
    assert 'Finished after 2 of 2' in (run / 'report.html').read_text()


@pytest.mark.integration
def test_other_commands_leave_a_runs_records_and_a_published_model(tmp_path, trained, shapes, donor, capsys):
    run = shutil.copytree(trained('detector')[0].parent, tmp_path / 'run')
    assert mmgvt('publish', run, run / 'model.safetensors') == 0
    before = contents(run)
    for command in (
        ('test', run, '--out', run / 'history.json'),
        ('test', run, '--out', run / 'data/val.json'),
        ('benchmark', '--models', 'gvt', '--cases', 'infer:1x32x32', '--json', run / 'history.json'),
        ('inherit', '--images', shapes[0], '--donor', donor, '--out', run / 'model.safetensors'),
    ):
        assert mmgvt(*command) == 2
        assert 'would be replaced with' in capsys.readouterr().err
    assert contents(run) == before


@pytest.mark.integration
def test_a_whole_model_and_its_backbone_never_replace_each_other(run, capsys):
    onnx = pytest.importorskip('onnx')
    whole, backbone, export = run / 'best.onnx', run / 'best.backbone.onnx', ('export', run, '--size', 32)
    assert mmgvt(*export) == 0
    for is_from_an_earlier_release in False, True:
        if is_from_an_earlier_release:
            forget_kind(whole)
        assert mmgvt(*export, '--backbone', '--out', whole) == 2
        assert mmgvt(*export, '--backbone') == 0
        assert mmgvt(*export, '--out', backbone) == 2
        assert capsys.readouterr().err.count('would be replaced with') == 2
    assert [onnx.load(path).graph.output[0].name for path in (whole, backbone)] == ['logits', 'features3']
