"""One command starts or continues any run, runs in one process are independent, and each ends with a whole folder."""

import json
import os
import random
import shutil
import signal

import probes
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from PIL import Image
from toolbox import metrics, mmgvt, scalars, small_config, weights

from mmgvt import api
from mmgvt.errors import InputError
from mmgvt.weights.manifest import MANIFEST, Manifest, read_meta
from mmgvt.weights.work_dir import checkpoint_in

pytestmark = pytest.mark.integration
NEVER = [dict(type='At', step=-1)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob('*') if path.is_file() and path.name != '.mmgvt.lock'}


def same_weights(first, second):
    return all(map(torch.equal, weights(first).values(), weights(second).values()))


@pytest.fixture
def stop_at(monkeypatch):
    """Runs `mmgvt train` until SIGTERM, or a crash, comes in a step. Returns its exit status."""

    def stop_at(step, *command, crash=False):
        def stop(runner):
            if crash:
                raise KeyboardInterrupt
            os.kill(os.getpid(), signal.SIGTERM)

        monkeypatch.setattr(probes.At, 'action', stop)
        try:
            return mmgvt('train', *command, '--cfg-options', f'custom_hooks.0.step={step}')
        except SystemExit as exit:
            return exit.code

    return stop_at


def without_augmentation(configure, name, epochs, **settings):
    """A classifier's run of eight steps. It keeps drop path and mixup, which draw their numbers within the step."""
    saving = dict(by_epoch=True, interval=1) if epochs else dict(interval=2)
    path = configure(
        name, 'classifier', epochs=epochs, custom_hooks=NEVER, default_hooks__checkpoint=saving, **settings
    )
    cfg = Config.fromfile(path)
    cfg.train_dataloader.dataset.pipeline = cfg.val_dataloader.dataset.pipeline
    cfg.train_cfg.val_interval, cfg.default_hooks.checkpoint.max_keep_ckpts = 1 if epochs else 4, 2
    assert cfg.model.backbone.get('drop_path_rate', 1) and cfg.model.train_cfg.augments
    cfg.dump(path)
    return path


@pytest.mark.parametrize(
    'seed', [0, 1, *(pytest.param(seed, marks=[pytest.mark.slow, pytest.mark.one_stack]) for seed in range(2, 8))]
)
def test_stopping_copying_and_pruning_end_as_an_unbroken_run_or_in_a_refusal(tmp_path, configure, stop_at, seed):
    draw, epochs = random.Random(seed), 2 if seed % 2 else None
    config = without_augmentation(configure, 'run', epochs, optim_wrapper__accumulative_counts=draw.choice([1, 2]))
    last, work, copies = 'epoch_2.pth' if epochs else 'iter_8.pth', tmp_path / 'run', []
    assert mmgvt('train', config, '--work-dir', tmp_path / 'whole') == 0
    for turn, step in enumerate([*sorted(draw.sample(range(1, 9), 4)), -1]):
        before = contents(work) if work.exists() else {}
        source = work if list(work.glob('*.py')) and draw.random() < 0.5 else config
        status = stop_at(step, source, '--work-dir', work, '--resume', crash=draw.random() < 0.3)
        if status == 2:
            assert contents(work) == before and list(work.glob('*.pth'))
            return
        if status == 0:
            break
        copies.append(shutil.copytree(work, tmp_path / f'copy_{turn}'))
        action = draw.choice(['move', 'prune', 'merge', 'damage', 'plain copy'])
        files = sorted([*work.glob('*.pth'), work / MANIFEST, *work.glob('last_checkpoint')])
        if action == 'move':
            work = work.rename(tmp_path / f'moved_{turn}')
        elif action == 'prune':
            for path in draw.sample(files, draw.randint(1, len(files))):
                path.unlink()
        elif action == 'merge':  # an earlier copy over the later state, with new modification times
            shutil.copytree(draw.choice(copies), work, dirs_exist_ok=True, copy_function=shutil.copy)
        elif action == 'damage':
            (path := draw.choice(files)).write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        else:  # as `cp run/* new` makes it
            work = shutil.copytree(work, tmp_path / f'plain_{turn}', ignore=shutil.ignore_patterns('.*'))
    assert status == 0 and same_weights(work / last, tmp_path / 'whole' / last)
    assert set(json.loads((work / MANIFEST).read_text())['checkpoints']) == {path.name for path in work.glob('*.pth')}


@pytest.mark.parametrize('given_as', ['option', 'run'])
def test_resume_on_a_first_launch_keeps_the_starting_weights(tmp_path, trained, given_as):
    config, checkpoint = trained('classifier')
    start = (
        [config, '--cfg-options', f'load_from={checkpoint}']
        if given_as == 'option'
        else [config.parent, '--cfg-options']
    )
    command = 'train', '--work-dir', tmp_path, '--resume', 'auto', *start, 'optim_wrapper.optimizer.lr=0.0'
    assert mmgvt(*command) == 0
    assert torch.equal(*(weights(path)['head.fc.weight'] for path in (checkpoint, tmp_path / 'iter_4.pth')))
    assert len(scalars(tmp_path, 'lr')) == 4
    saved = (tmp_path / config.name).read_text()
    assert mmgvt(*command) == 0  # which has nothing left to do
    assert Config.fromfile(tmp_path / config.name).load_from and (tmp_path / config.name).read_text() == saved


def test_resuming_from_another_folder_can_be_repeated(tmp_path, configure, stop_at):
    config = configure(kind='classifier', custom_hooks=NEVER)
    assert stop_at(2, config) == 143
    command = config, '--work-dir', tmp_path / 'other', '--resume', tmp_path / 'run/stopped.pth'
    assert (stop_at(5, *command), stop_at(-1, *command)) == (143, 0)
    assert list(scalars(tmp_path / 'other', 'lr')) == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize('script_keeps_load_from', [False, True], ids=['mmdet', 'mmseg'])
def test_the_resume_flag_of_a_toolboxs_script_starts_and_continues(
    tmp_path, trained, configure, script_keeps_load_from
):
    start = trained('classifier')[1]
    path = configure(kind='classifier', load_from=str(start), optim_wrapper__optimizer__lr=0.0, param_scheduler=None)
    for _ in range(2):
        cfg = Config.fromfile(path)
        cfg.resume, cfg.load_from = True, cfg.load_from if script_keeps_load_from else None
        RUNNERS.build(cfg).train()
    assert torch.equal(*(weights(path)['head.fc.weight'] for path in (start, tmp_path / 'run/iter_8.pth')))
    assert len((tmp_path / 'run.reads').read_text().splitlines()) == 2 * 8


def test_a_pruned_copy_never_stands_for_its_original(tmp_path, trained):
    copy = shutil.copytree(trained('classifier')[0].parent, tmp_path / 'copy', ignore=shutil.ignore_patterns('*.pth'))
    options = '--cfg-options', 'default_hooks.best_checkpoint=None'
    assert mmgvt('train', copy / 'classifier.py', '--work-dir', copy, '--iters', 2, *options) == 0
    assert checkpoint_in(copy) == copy / 'iter_2.pth'


def test_other_data_fine_tunes_an_unfinished_run_even_with_resume(tmp_path, configure, stop_at, data):
    assert stop_at(7, configure(kind='classifier', custom_hooks=NEVER)) == 143
    assert stop_at(-1, tmp_path / 'run', *data['classifier'], '--work-dir', tmp_path / 'new', '--resume') == 0
    assert len(scalars(tmp_path / 'new', 'lr')) == 8


def test_two_runs_with_one_seed_are_told_apart(tmp_path, trained, capsys):
    config, checkpoint = trained('classifier')
    assert mmgvt('train', config, '--work-dir', tmp_path) == 0
    shutil.copy(checkpoint, tmp_path / 'iter_2.pth')
    assert mmgvt('train', tmp_path, '--resume') == 2
    assert 'different runs' in capsys.readouterr().err


@pytest.mark.parametrize('change', ['pixels', 'label', 'metric', 'place'])
def test_the_best_score_is_of_the_present_validation(tmp_path, data, stop_at, change):
    folder, work = shutil.copytree(data['classifier'][1], tmp_path / 'data'), tmp_path / 'run'
    scripted = dict(type='ScriptedScores', by_iteration={2: 90.0, 4: 10.0})
    settings = dict(custom_hooks=[*NEVER, scripted], custom_imports__imports=['mmgvt', 'probes'])
    config = small_config('classifier', tmp_path, train_cfg__val_interval=150, **settings)
    flags = '--iters', 4, '--work-dir', work, '--resume'
    assert stop_at(3, config, '--data', folder, *flags) == 143
    earlier = (work / 'best.pth').read_bytes()
    if change == 'pixels':
        Image.new('RGB', (48, 40), 'red').save(folder / 'val/dark/0.png')
    elif change == 'label':
        (folder / 'val/dark/0.png').rename(folder / 'val/light/9.png')
    elif change == 'metric':
        config.write_text(config.read_text() + "\nval_evaluator = dict(type='Accuracy', thrs=0.6)\n")
    else:
        folder = folder.rename(tmp_path / 'moved')
    assert stop_at(-1, config, '--data', folder, *flags) == 0
    best = 90 if change == 'place' else 10
    assert read_meta(work / 'best.pth')['best_score'] == best
    assert f'Best</dt><dd>top-1 {best}.0' in (work / 'report.html').read_text()
    assert earlier in [path.read_bytes() for path in work.glob('best*.pth')]


def test_calls_in_one_process_are_independent(tmp_path, trained, monkeypatch):
    monkeypatch.setattr('time.time', lambda: 2e9)  # so that both runs get one name
    config, was_deterministic = trained('segmentor')[0], torch.are_deterministic_algorithms_enabled()
    api.train(config, work_dir=tmp_path / 'first', cfg_options={'randomness.deterministic': True})
    assert torch.are_deterministic_algorithms_enabled() == was_deterministic
    before = contents(tmp_path / 'first')
    api.train(config, work_dir=tmp_path / 'second', iters=2)
    api.predict(tmp_path / 'second', Config.fromfile(config).val_dataloader.dataset.data_root, out=tmp_path / 'out')
    assert contents(tmp_path / 'first') == before and len(scalars(tmp_path / 'second', 'lr')) == 2
    shutil.rmtree(tmp_path / 'first')
    assert 'mIoU' in api.test(trained('segmentor')[0].parent, work_dir=tmp_path / 'third')


@pytest.mark.parametrize(('epochs', 'last'), [(None, 'iter_3.pth'), (2, 'epoch_1.pth')])
def test_early_stopping_saves_its_last_step(tmp_path, configure, epochs, last):
    stopping = dict(type='EarlyStoppingHook', monitor='accuracy/top1', stopping_threshold=-1.0)
    saving = dict(by_epoch=bool(epochs), interval=100)
    options = dict(
        custom_hooks=[stopping], default_hooks__checkpoint=saving, train_cfg__val_interval=1 if epochs else 3
    )
    assert mmgvt('train', configure(kind='classifier', epochs=epochs, **options)) == 0
    assert [path.name for path in Manifest.read(tmp_path / 'run').resumable] == [last]
    assert read_meta(tmp_path / 'run' / last)['iter'] == (4 if epochs else 3)


def test_save_best_auto_follows_the_main_score(tmp_path, configure):
    assert mmgvt('train', configure(kind='detector', default_hooks__checkpoint__save_best='auto')) == 0
    assert [path.name for path in tmp_path.glob('run/best*')] == ['best_coco_bbox_mAP_iter_8.pth']


def test_data_keeps_the_thresholds_of_the_configs_metric(tmp_path, data):
    config = small_config('detector', tmp_path, val_evaluator__iou_thrs=[0.5])
    assert mmgvt('train', config, *data['detector'], '--iters', 1, '--work-dir', tmp_path / 'run') == 0
    assert scalars(tmp_path / 'run', 'coco/bbox_mAP_75')[1] == -1  # COCO's value for what it did not measure


def test_a_misspelt_save_best_loses_no_step(tmp_path, configure, capsys):
    saving = dict(save_best='top_1', interval=100)
    config = configure(kind='classifier', default_hooks__checkpoint=saving, train_cfg__val_interval=3)
    assert mmgvt('train', config) == 2
    assert 'validation gives accuracy/top1' in capsys.readouterr().err
    assert mmgvt('train', config, '--resume', '--cfg-options', 'default_hooks.checkpoint.save_best=auto') == 0
    assert len((tmp_path / 'run.reads').read_text().splitlines()) == 2 * 8


def test_a_validation_batch_of_mixed_sizes_scores_as_single_images_do(tmp_path, trained, shapes):
    folder = shutil.copytree(shapes[1], tmp_path / 'data')
    for path in folder.rglob('validation_0002.*'):
        Image.open(path).crop((0, 0, 64, 40)).save(path)
    for batch in 1, 3:
        flags = '--data', folder, '--work-dir', tmp_path / str(batch)
        assert mmgvt('test', *trained('segmentor'), *flags, '--cfg-options', f'test_dataloader.batch_size={batch}') == 0
    assert metrics(tmp_path / '1') == metrics(tmp_path / '3')
    flags = '--data', folder, '--ignore-label', 0, '--work-dir', tmp_path / 'run'
    assert mmgvt('train', trained('segmentor')[0], *flags, '--cfg-options', 'val_dataloader.batch_size=3') == 0


def test_a_read_only_run_is_tested_elsewhere_and_never_trained(tmp_path, trained, data, monkeypatch):
    run, access = shutil.copytree(trained('classifier')[0].parent, tmp_path / 'run'), os.access
    monkeypatch.setattr(os, 'access', lambda path, *rest, **named: path != run and access(path, *rest, **named))
    monkeypatch.setattr('tempfile.tempdir', str(tmp_path))
    before = contents(run)
    assert api.test(run)['accuracy/top1'] == api.test(run, data=data['classifier'][1])['accuracy/top1']
    for call in lambda: api.train(run, resume=True), lambda: api.test(run, work_dir=run):
        with pytest.raises(InputError, match='Cannot write in'):
            call()
    assert contents(run) == before


def test_mmengines_plain_runner_takes_a_saved_config(tmp_path, trained):
    """mmseg's test script builds that runner whatever the config says."""
    assert (
        mmgvt('train', trained('segmentor')[0], '--work-dir', tmp_path, '--cfg-options', 'default_hooks.report=None')
        == 0
    )
    cfg = Config.fromfile(tmp_path / 'segmentor.py')
    cfg.work_dir = str(tmp_path / 'plain')
    handler = signal.getsignal(signal.SIGTERM)
    Runner.from_cfg(cfg).train()
    assert signal.getsignal(signal.SIGTERM) == handler
    cfg.work_dir, cfg.load_from = str(tmp_path / 'tested'), str(tmp_path / 'iter_4.pth')
    assert Runner.from_cfg(cfg).test()['aAcc'] == scalars(tmp_path, 'aAcc')[4]


def test_a_folder_of_a_later_release_is_refused(tmp_path):
    (tmp_path / MANIFEST).write_text(json.dumps(dict(format=99)))
    with pytest.raises(InputError, match='later release'):
        Manifest.read(tmp_path)
