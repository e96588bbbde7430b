"""`mmgvt convert`, from small Swin models through the real toolboxes."""

import json
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT
from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope
from PIL import Image
from toolbox import SHIPPED, metrics, mmgvt, scalars, script, small_config, tool, weights

from mmgvt import Predictor, api
from mmgvt.errors import InputError
from mmgvt.mm.config import load_config
from mmgvt.mm.model import build_model
from mmgvt.pretrain.convert.config import conversion_config
from mmgvt.pretrain.student import Student
from mmgvt.weights import read_checkpoint
from mmgvt.weights.manifest import read_meta

pytestmark = pytest.mark.integration
SWIN = dict(embed_dims=32, depths=(1, 1, 1, 1), num_heads=(1, 1, 2, 2), mlp_ratio=2, stem='patch')
ARCH = dict(embed_dims=24, depths=(1, 1, 1, 1), num_heads=(1, 1, 1, 1), mlp_ratio=2)
STUDENT = '--set', f'arch={ARCH}'
BIG = [dict(type='LoadImageFromFile'), dict(type='Resize', scale=512), dict(type='PackInputs')]


@pytest.fixture(scope='module')
def teacher(tmp_path_factory, data):
    """A function from a kind of model to the work folder of a short run of it, on a small Swin."""
    runs = {}

    def teacher(kind):
        if kind not in runs:
            folder = tmp_path_factory.mktemp(f'swin_{kind}')
            backbone = dict(arch=SWIN, block='swin', groups=1, rescale=False, window_size=3)
            config = small_config(kind, folder, model__backbone=backbone)
            assert mmgvt('train', config, *data[kind], '--iters', 2, '--work-dir', folder / 'run') == 0
            runs[kind] = folder / 'run'
        return runs[kind]

    return teacher


@pytest.fixture(autouse=True)
def few_crops(monkeypatch):
    """The fit's own tests are in test_inherit.py."""
    monkeypatch.setattr('mmgvt.pretrain.inherit.fit.TOKENS_PER_STAGE', (512,) * 4)
    monkeypatch.setattr('mmgvt.pretrain.convert.fit._MAX_BATCHES', 4)


@pytest.mark.slow
@pytest.mark.one_stack
@pytest.mark.parametrize('kind', SHIPPED)
def test_a_converted_run_is_an_ordinary_one(tmp_path, teacher, data, capsys, kind):
    run = tmp_path / 'run'
    command = 'convert', teacher(kind), *STUDENT, '--data', data[kind][1], '--iters', 4, '--work-dir', run
    command += '--head-width', 8, '--cfg-options', 'test_dataloader.persistent_workers=True'  # with no workers
    assert mmgvt(*command) == 0
    name = load_config(run).val_dataloader.dataset.metainfo.classes[-1]
    assert re.search(f'Teacher +Student\n(?s:.*)Time per image(?s:.*) of {name} ', capsys.readouterr().out)
    assert f' of {name}</th>' in (run / 'report.html').read_text()
    assert min(scalars(run, 'loss_teacher_outputs').values()) > 0
    assert list(weights(run / 'iter_4.pth')) == list(build_model(load_config(run)).state_dict())  # no extra layer
    channels = read_checkpoint(run / 'iter_4.pth')['meta']['teacher_channels']
    (run / 'iter_4.pth').unlink()
    assert mmgvt(*command, '--resume') == 0
    assert 'iteration 3' in capsys.readouterr().out
    assert read_checkpoint(run / 'iter_4.pth')['meta']['teacher_channels'] == channels
    assert bool(channels) == (kind != 'classifier')
    assert mmgvt('test', run, '--work-dir', tmp_path / 'ours') == 0
    if kind == 'segmentor':
        stock = Path(find_spec('mmseg').origin).parent / '.mim/tools/test.py'
        script(sys.executable, stock, *run.glob('*.py'), run / 'best.pth', '--work-dir', tmp_path / 'stock')
        scores = json.loads(max(tmp_path.glob('stock/*/*.json')).read_text())
        assert scores['mIoU'] == pytest.approx(metrics(tmp_path / 'ours')['mIoU'], abs=0.02)


@pytest.mark.slow
@pytest.mark.one_stack
@pytest.mark.parametrize('kind', ['detector', 'segmentor', 'classifier'])
def test_unlabelled_images_get_the_teachers_labels(tmp_path, teacher, data, capsys, kind):
    photos_of(teacher(kind), tmp_path)
    gone = load_config(teacher(kind), {'val_dataloader.dataset.data_root': str(tmp_path / 'gone')})
    config = gone if kind == 'segmentor' else teacher(kind)  # whose validation set is used while it is there
    flags = dict(settings=dict(arch=ARCH), iters=1, data=tmp_path / 'photos', work_dir=tmp_path / 'run')
    checkpoint = read_checkpoint(teacher(kind) / 'best.pth')
    checkpoint['meta']['dataset_meta']['score_thr'] = 0.01  # so that the untrained detector finds something
    torch.save(checkpoint, tmp_path / 'teacher.pth')
    api.convert(config, tmp_path / 'teacher.pth', **flags)
    cfg, predictor = load_config(tmp_path / 'run'), Predictor(config, tmp_path / 'teacher.pth')
    for row in rows(cfg, 'train_dataloader'):
        found = predictor(row['img_path'])
        if kind == 'detector':
            boxes = np.reshape([each['bbox'] for each in row['instances']], (-1, 4))
            assert all(np.abs(found.boxes - box).sum(1).min() < 0.01 for box in boxes)
            assert len(boxes) >= (found.boxes[:, 2:] - found.boxes[:, :2] >= 1).all(1).sum()
        elif kind == 'segmentor':
            assert np.array_equal(Image.open(row['seg_map_path']), found.class_ids)
        else:
            assert row['gt_label'] == found.class_ids[0]
    if kind == 'segmentor':
        assert re.search(r"teacher's own labels:\n.*\n +mIoU +100.0 ", capsys.readouterr().out)
    else:
        assert image_paths(cfg, 'val_dataloader') == image_paths(teacher(kind), 'val_dataloader')


def photos_of(run, folder):
    (folder / 'photos').mkdir()
    for index, path in enumerate(image_paths(run, 'train_dataloader')):
        shutil.copy(path, folder / f'photos/{index}{path.suffix}')
    return folder / 'photos'


def rows(cfg, loader):
    init_default_scope(cfg.default_scope)
    return DATASETS.build(cfg[loader].dataset).load_data_list()


def image_paths(run, loader):
    return [Path(row['img_path']) for row in rows(load_config(run), loader)]


def test_data_is_matched_to_the_teachers_classes_by_name(tmp_path, teacher, data, capsys):
    folder = shutil.copytree(data['classifier'][1], tmp_path / 'data')
    for split in 'train', 'val':
        (folder / split / 'light').rename(folder / split / 'Light')  # which sorts first
    flags = *STUDENT, '--data', folder, '--work-dir', tmp_path / 'run', '--print-config'
    assert mmgvt('convert', teacher('classifier'), *flags) == 0
    assert "('dark','light',)" in re.sub(r'\s', '', capsys.readouterr().out).replace("')", "',)")
    for split in 'train', 'val':
        (folder / split / 'dark').rename(folder / split / 'dim')
    assert mmgvt('convert', teacher('classifier'), *flags) == 2
    assert "classes that the model lacks: ['dim']" in capsys.readouterr().err


@pytest.mark.parametrize(
    ('wide', 'lite'),
    [
        ('mask-rcnn_swin-t_fpn_1x_coco', 'mask-rcnn_gvt-nat-nano_fpn-lite_1x_coco'),
        ('upernet_swin-t_8xb2-160k_ade20k-512x512', 'upernet-lite_gvt-nat-nano_8xb2-160k_ade20k-512x512'),
    ],
)
def test_nano_gets_the_heads_of_its_shipped_config(wide, lite):
    converted = conversion_config(load_config(wide), 'weights.pth', Student.from_name('nano', None), 10)
    shapes = [
        {key: x.shape for key, x in build_model(cfg).state_dict().items()} for cfg in (converted, load_config(lite))
    ]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize('kind', ['detector', 'segmentor'])
def test_a_toolboxs_own_swin_converts(tmp_path, data, kind):
    swin = dict(_delete_=True, type='SwinTransformer', embed_dims=32, depths=(1, 1, 1, 1), num_heads=(1, 1, 2, 2))
    config = small_config(kind, tmp_path, model__backbone=swin)
    assert mmgvt('train', config, *data[kind], '--iters', 1, '--work-dir', tmp_path / 'swin') == 0
    model = tmp_path / f'swin/{kind}.py', tmp_path / 'swin/iter_1.pth'
    assert mmgvt('convert', *model, *STUDENT, '--iters', 1, '--work-dir', tmp_path / 'run') == 0
    assert load_config(tmp_path / 'run').model.backbone.type == 'GVTBackbone'
    assert scalars(tmp_path / 'run', 'loss_teacher_features')[1] > 0


def test_no_step_gives_the_fit_which_then_needs_no_teacher(tmp_path, teacher, data):
    source = shutil.copytree(teacher('classifier'), tmp_path / 'teacher/run')
    assert mmgvt('convert', source, *STUDENT, '--iters', 0, '--work-dir', tmp_path / 'run') == 0
    assert read_meta(tmp_path / 'run/best.pth')['iter'] == 0
    shutil.rmtree(source)
    assert mmgvt('test', tmp_path / 'run') == 0
    logs = ''.join(path.read_text() for path in (tmp_path / 'run').glob('*/*.log'))
    assert 'Iter(test)' in logs and not re.search(r'\((val|test)\).* eta:', logs)  # no line for each batch
    assert mmgvt('convert', tmp_path / 'run', '--work-dir', tmp_path / 'again') == 2  # it is a GVT already
    flags = *data['classifier'], '--work-dir', tmp_path / 'tuned'
    assert mmgvt('train', tmp_path / 'run', *flags) == 2  # which would take no step
    assert mmgvt('train', tmp_path / 'run', *flags, '--iters', 8) == 0
    rates = scalars(tmp_path / 'tuned', 'lr')
    assert rates[7] < rates[1] / 2 and list(scalars(tmp_path / 'tuned', 'accuracy/top1')) == [2, 4, 6, 8]
    assert scalars(tmp_path / 'tuned', 'loss') and not scalars(tmp_path / 'tuned', 'loss_teacher_outputs')


def test_a_published_conversion_keeps_its_recipe(tmp_path, teacher, data):
    api.convert(teacher('classifier'), settings=dict(arch=ARCH), iters=1, work_dir=tmp_path / 'run')
    published = api.publish(tmp_path / 'run')
    assert mmgvt('train', published, *data['classifier'], '--iters', 1, '--work-dir', tmp_path / 'tuned') == 0
    assert load_config(tmp_path / 'tuned').optim_wrapper.optimizer.type == 'Muon'


def test_the_eta_counts_the_teacher_and_advises_only_flags_of_convert(tmp_path, teacher, capsys):
    options = {'default_hooks.eta': dict(type='EtaHook', after=0, long=0), 'test_dataloader.dataset.pipeline': BIG}
    api.convert(teacher('classifier'), settings=dict(arch=ARCH), iters=4, work_dir=tmp_path, cfg_options=options)
    printed = capsys.readouterr().out
    assert re.search('ETA: .*converting, .*running the teacher, .*4 steps', printed)
    assert '--iters 1, for' in printed and '--size' not in printed


@pytest.mark.slow
@pytest.mark.one_stack
def test_two_ranks_convert_with_unlabelled_images(tmp_path, teacher):
    flags = *STUDENT, '--iters', 2, '--data', photos_of(teacher('classifier'), tmp_path), '--work-dir', tmp_path / 'run'
    assert 'Student' in tool('dist_convert.sh', teacher('classifier'), 2, *flags)


def test_printing_the_config_saves_no_labels_and_repeated_flags_add_up(tmp_path, teacher, capsys):
    flags = '--data', photos_of(teacher('segmentor'), tmp_path), '--work-dir', tmp_path / 'run', '--print-config'
    flags += '--set', 'groups=2', '--cfg-options', 'first=1', '--cfg-options', 'second=2'
    capsys.readouterr()
    assert mmgvt('convert', teacher('segmentor'), *STUDENT, *flags) == 0
    cfg = Config.fromstring(capsys.readouterr().out, '.py')
    assert (cfg.model.backbone.arch.embed_dims, cfg.model.backbone.groups, cfg.first, cfg.second) == (24, 2, 1, 2)
    assert not (tmp_path / 'run').exists()


@pytest.mark.slow
@pytest.mark.one_stack
def test_narrowed_models_convert_on_a_pretended_gpu(tmp_path, teacher):
    pytest.importorskip('triton')
    commands = [
        ('convert', teacher(kind), *STUDENT, '--head-width', 8, '--iters', 2, '--amp', '--work-dir', tmp_path / kind)
        for kind in ('detector', 'segmentor')
    ]
    rehearsal = sys.executable, ROOT / 'benchmarks/gpu_rehearse.py', '--self-test', 'failed'
    printed = script(*rehearsal, *commands[0], '+', *commands[1], TORCH_HOME=str(tmp_path), OMP_NUM_THREADS='1')
    assert printed.count('The teacher and the best student') == 2 and 'use --amp' not in printed


@pytest.mark.parametrize(
    ('changes', 'message'),
    [({'model.backbone.type': 'ResNet'}, 'Swin or NAT backbone'), ({'model.decode_head.type': 'PSPHead'}, 'UPerHead')],
)
def test_a_model_that_cannot_be_converted_is_refused_at_once(tmp_path, changes, message):
    cfg = Config(load_config(SHIPPED['segmentor'], changes).to_dict())
    with pytest.raises(InputError, match=message):
        api.convert(cfg, 'weights.pth', work_dir=tmp_path / 'run')
    assert not (tmp_path / 'run').exists()
