"""`--pretrained inherit`, and distillation that starts by inheriting."""

import shutil
import zipfile

import pytest
import torch
from helpers import ROOT, SMALL, small
from mmengine.registry import MODELS, RUNNERS
from probes import At
from toolbox import SHIPPED, forget_managers, mmgvt, scalars, small_config, tool, weights

from mmgvt import load_weights
from mmgvt.errors import InputError
from mmgvt.mm.config import load_config, shipped_configs
from mmgvt.mm.datasets import ListedDataset
from mmgvt.pretrain import datasets, hook, warm_start
from mmgvt.pretrain.distiller import GVTDistiller
from mmgvt.pretrain.inherit import fit
from mmgvt.weights import read_checkpoint

pytestmark = pytest.mark.integration
NO_WORKERS = [f'{split}_dataloader.num_workers=0' for split in ('train', 'val', 'test')]


@pytest.fixture(autouse=True)
def few_tokens(monkeypatch):
    monkeypatch.setattr(fit, 'TOKENS_PER_STAGE', (4096, 1024, 1024, 512))


def inheriting_config(kind, folder, donor, steps=4, **settings):
    return small_config(
        kind, folder, model__backbone__init_cfg=dict(type='Inherit', donor=donor, steps=steps), **settings
    )


@pytest.mark.slow
def test_it_is_made_once_from_the_training_images_and_resumes(donor, data, tmp_path, monkeypatch, capsys):
    config = inheriting_config(
        'detector', tmp_path, donor, custom_hooks=[dict(type='At', step=1)], model__backbone__frozen_stages=1
    )
    command, work = ('train', config, *data['detector'], '--iters', 1, '--work-dir', tmp_path / 'run'), tmp_path / 'run'
    cropped, fits, started = [], [], {}
    crop_dataset, inherit, rate = datasets._CropDataset, GVTDistiller.inherit, warm_start.warm_start_rate
    monkeypatch.setattr(datasets, '_CropDataset', lambda data, *rest: cropped.append(data) or crop_dataset(data, *rest))
    monkeypatch.setattr(GVTDistiller, 'inherit', lambda *arguments: fits.append(inherit(*arguments)))
    monkeypatch.setattr(warm_start, 'SECONDS_BETWEEN_SAVES', 0)
    monkeypatch.setattr(warm_start, 'warm_start_rate', lambda lr, step, steps: rate(lr, step, steps) + 0 / (step - 2))
    with pytest.raises(ZeroDivisionError):
        mmgvt(*command)
    monkeypatch.setattr(warm_start, 'warm_start_rate', rate)
    At.action = lambda runner: started.update({k: v.clone() for k, v in runner.model.backbone.state_dict().items()})
    assert mmgvt(*command) == 0
    printed = capsys.readouterr().out
    assert 'from step 2 to 4' in printed and 'RANDOM' not in printed and len(fits) == 1
    assert {dataset.ann_file for dataset in cropped} == {str(work / 'data/train.json')}
    (made,) = (work / 'inherited').glob('*.pth')
    assert all(torch.equal(tensor, weights(made)[key]) for key, tensor in started.items())
    assert 'donor.pth' in weights(work / 'iter_1.pth')._metadata['backbone']['mmgvt']['donor']

    first = (work / 'iter_1.pth').rename(tmp_path / 'first.pth')
    (work / 'best.pth').unlink()
    moved = shutil.copytree(data['detector'][1], tmp_path / 'moved')
    command = *command, '--data', moved
    assert mmgvt(*command) == 0 and 'Distilling' not in capsys.readouterr().out
    assert all(map(torch.equal, weights(first).values(), weights(work / 'iter_1.pth').values()))
    shutil.rmtree(work / 'inherited')
    assert mmgvt(*command, '--resume') == mmgvt('test', work / 'detector.py', work / 'iter_1.pth') == 0
    assert len(fits) == 1 and not (work / 'inherited').exists()


def test_the_student_is_taught_on_what_the_model_will_see(donor, data, tmp_path, monkeypatch):
    """The toolboxes load BGR, and this model keeps it so."""
    caffe = dict(model__data_preprocessor=dict(mean=[10, 20, 30], std=[1, 2, 4], bgr_to_rgb=False))
    config, seen = inheriting_config('segmentor', tmp_path, donor, steps=0, **caffe), []
    blue = torch.tensor([200, 100, 50], dtype=torch.uint8).view(3, 1, 1).expand(3, 64, 64)
    get_item = ListedDataset.__getitem__
    monkeypatch.setattr(
        ListedDataset, '__getitem__', lambda data, i: get_item(data, i) if data.test_mode else dict(inputs=blue)
    )

    def stop(model, draw):
        pixels = draw(1)
        seen.extend([pixels[0, :, 0, 0].tolist(), model.normalize(pixels)[0, :, 0, 0].tolist()])
        raise InputError('enough')

    monkeypatch.setattr(GVTDistiller, 'inherit', stop)
    assert mmgvt('train', config, *data['segmentor'], '--iters', 1, '--work-dir', tmp_path / 'run') == 2
    assert seen == [[50, 100, 200], [190, 40, 5]]


def test_grey_images_inherit_too(donor, data, tmp_path):
    flags = '--channels', 1, '--pretrained', 'inherit', '--iters', 1, '--work-dir', tmp_path / 'run'
    assert (
        mmgvt('train', inheriting_config('classifier', tmp_path, donor, steps=None), *data['classifier'], *flags) == 0
    )
    (made,) = (tmp_path / 'run/inherited').glob('*.pth')
    assert weights(made)['stem.conv1.weight'].shape[1] == 1 and scalars(tmp_path / 'run', 'loss')[1] > 0


@pytest.mark.one_stack
@pytest.mark.slow
def test_two_ranks_start_from_the_same_weights(donor, data, tmp_path):
    probes = dict(custom_imports=dict(imports=['mmgvt', 'probes']), custom_hooks=[dict(type='SaveEachRank')])
    flags = *data['segmentor'], '--iters', 1, '--work-dir', tmp_path / 'run'
    config = inheriting_config('segmentor', tmp_path, donor, steps=2, default_hooks__eta__after=0, **probes)
    printed = tool('dist_train.sh', config, 2, *flags)
    first, second = (weights(tmp_path / f'run/rank_{rank}.pth') for rank in (0, 1))
    assert printed.count('ETA: about') == 2  # from a trial step, and from the first
    assert 'on 16 crops' in printed and all(torch.equal(first[key], second[key]) for key in first)


def test_offline_is_an_error_that_names_both_remedies(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_CACHE', str(tmp_path / 'empty'))
    shipped = load_config(SHIPPED['segmentor']).model.backbone.init_cfg
    config = small_config('segmentor', tmp_path, model__backbone__init_cfg=shipped)
    command = 'train', config, *data['segmentor'], '--iters', 1, '--work-dir', tmp_path / 'run'
    assert mmgvt(*command) == 2
    error = capsys.readouterr().err
    assert 'swin_tiny' in error and 'init_cfg.donor=FILE' in error and '--pretrained none' in error
    assert mmgvt(*command, '--pretrained', 'none') == 0
    assert 'RANDOM' in capsys.readouterr().out and not (tmp_path / 'run' / hook.FOLDER).exists()


def test_detectors_and_segmentors_inherit_unless_they_are_demos_or_have_published_weights():
    for path in shipped_configs():
        start = (load_config(path).model.backbone.get('init_cfg') or {}).get('type')
        if path.parent.name in ('demo', 'imagenet'):
            assert start is None, path.name
        else:
            assert start == ('Inherit' if '_gvt-' in path.name else 'Pretrained'), path.name


def test_weights_that_were_put_into_the_backbone_are_kept(donor, trained, tmp_path):
    torch.save(state := small().state_dict(), tmp_path / 'own.pth')
    settings = dict(work_dir=str(tmp_path / 'run'), custom_hooks=[dict(type='At', step=1)])
    cfg, started = load_config(trained('segmentor')[0], settings), []
    cfg.model.backbone.init_cfg = dict(type='Inherit', donor=donor)
    forget_managers()
    runner = RUNNERS.build(cfg)
    load_weights(runner.model.backbone, tmp_path / 'own.pth')
    At.action = lambda runner: started.extend(x.clone() for x in runner.model.backbone.state_dict().values())
    runner.train()
    assert len(started) == len(state) and all(map(torch.equal, started, state.values()))


def test_without_our_runner_it_does_not_stay_random_in_silence():
    with pytest.raises(InputError, match='GVTRunner'):
        MODELS.build(dict(type='GVTBackbone', arch=SMALL, init_cfg=dict(type='Inherit'))).init_weights()


def test_distillation_starts_ahead_from_a_donor_and_reports_top_1(donor, shapes, tmp_path, capsys):
    for split in 'train', 'val':
        shutil.copytree(shapes[0] / f'{split}2017', tmp_path / f'images/{split}/n01440764')
    given = '--teacher-weights', donor, '--images', tmp_path / 'images', '--student', small_config('detector', tmp_path)
    for work, more in ('inherited', ('--top1', tmp_path / 'images')), ('random', ('--pretrained', 'none')):
        flags = (
            '--size',
            64,
            '--iters',
            2,
            '--batch-size',
            2,
            '--work-dir',
            tmp_path / work,
            '--cfg-options',
            *NO_WORKERS,
        )
        assert mmgvt('distill', *given, *more, *flags) == 0
    inherited, random = (scalars(tmp_path / work, 'held_out/agreement')[2] for work in ('inherited', 'random'))
    assert inherited > random + 0.2 and 'held_out/top1' in (printed := capsys.readouterr().out)
    assert 'top-1 of 1000 classes on 3 images' in printed


def test_a_distillation_of_format_1_resumes_with_its_own_teacher_optimiser_and_split(tmp_path):
    with zipfile.ZipFile(ROOT / 'tests/fixtures/format_1_distillation.zip') as archive:
        archive.extractall(tmp_path)
    (config,) = tmp_path.glob('run/*.py')
    config.write_text(config.read_text().replace('/tmp/format_1', str(tmp_path)))
    before, held_out = read_checkpoint(tmp_path / 'run/iter_2.pth'), load_config(tmp_path / 'held_out.py').names
    given = '--teacher', 'test_resnet', '--teacher-weights', tmp_path / 'teacher.pth', '--images', tmp_path / 'images'
    flags = (
        '--student',
        tmp_path / 'student.py',
        '--size',
        32,
        '--iters',
        4,
        '--batch-size',
        2,
        '--work-dir',
        tmp_path / 'run',
    )
    assert mmgvt('distill', *given, *flags, '--resume', '--cfg-options', *NO_WORKERS) == 0
    after = read_checkpoint(tmp_path / 'run/iter_4.pth')['optimizer']
    assert after['state'][0]['step'] == before['optimizer']['state'][0]['step'] + 2
    dataset = datasets.UnlabelledImages(
        **{k: v for k, v in load_config(config).val_dataloader.dataset.items() if k not in ('type', 'pipeline')}
    )
    assert [row['img_path'].rpartition('/')[2] for row in dataset] == held_out
