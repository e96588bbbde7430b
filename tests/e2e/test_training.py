"""`mmgvt train` and `mmgvt test`, through the real toolboxes."""

import math
import shutil

import numpy as np
import pytest
import torch
from helpers import BLOCKS, small
from PIL import Image
from toolbox import SHIPPED, class_folders, metrics, mmgvt, scalars, small_config, weights

from mmgvt.mm.config import load_config
from mmgvt.mm.config_nodes import dicts_in

pytestmark = pytest.mark.integration
TOOLBOXES = ('detector', 'segmentor', 'classifier')


def train(config, *flags, iters=2):
    return mmgvt('train', config, '--iters', iters, '--work-dir', config.parent / 'run', *flags)


@pytest.mark.parametrize('block', BLOCKS)
@pytest.mark.parametrize('kind', TOOLBOXES)
@pytest.mark.slow
@pytest.mark.one_stack
def test_each_block_takes_steps_in_each_toolbox(tmp_path, data, kind, block):
    config = small_config(kind, tmp_path, model__backbone__block=block)
    assert train(config, *data[kind]) == 0
    saved = weights(tmp_path / 'run/iter_2.pth')
    assert all(saved[f'backbone.stages.{stage}.blocks.0.gate.weight'].any() for stage in range(4))  # they start at 0
    assert list(map(math.isfinite, scalars(tmp_path / 'run', 'loss').values())) == [True] * 2


@pytest.mark.parametrize('kind', SHIPPED)
def test_testing_repeats_the_last_validation_and_saves_what_is_asked(tmp_path, trained, kind):
    config, checkpoint = trained(kind)
    out = tmp_path / ('labels' if kind == 'segmentor' else 'out.pkl')
    assert mmgvt('test', config, checkpoint, '--work-dir', tmp_path, '--out', out, '--show-dir', tmp_path / 'show') == 0
    key = dict(segmentor='aAcc', classifier='accuracy/top1').get(kind, 'coco/segm_mAP_50')
    assert metrics(tmp_path)[key] == scalars(config.parent, key)[4]
    assert out.exists() and len(list((tmp_path / 'show').rglob('*.jpg'))) == (4 if kind == 'classifier' else 3)


def test_the_data_sets_every_head_and_keeps_each_stages_settings(trained):
    cfg = load_config(trained('cascade')[0])
    assert [node['num_classes'] for node in dicts_in(cfg.model) if 'num_classes' in node] == [3] * 4
    assert [head.bbox_coder.target_stds[0] for head in cfg.model.roi_head.bbox_head] == [0.1, 0.05, 0.033]
    assert cfg.test_dataloader.dataset.metainfo.classes == ('disc', 'box', 'triangle')


def test_the_learning_rate_follows_the_real_batch(trained):
    assert max(scalars(trained('detector')[0].parent, 'lr').values()) == pytest.approx(1e-4 * 2 / 16)


def test_the_saved_config_repeats_the_run(tmp_path, trained):
    config, checkpoint = trained('segmentor')
    assert mmgvt('train', config, '--work-dir', tmp_path) == 0
    assert all(map(torch.equal, weights(checkpoint).values(), weights(tmp_path / 'iter_4.pth').values()))


def test_a_changed_batch_is_flagged_and_a_random_start_comes_first(tmp_path, trained):
    flags = '--cfg-options', 'auto_scale_lr.enable=False'
    assert mmgvt('train', trained('classifier')[0], '--work-dir', tmp_path, *flags) == 0
    log = next(tmp_path.glob('*/*.log')).read_text()
    assert 'RANDOM weights' in log.splitlines()[0]
    assert 'total batch of 1024, and this run has 2' in log


@pytest.mark.parametrize('kind', TOOLBOXES)
def test_pretrained_weights_are_there_at_step_0(tmp_path, data, kind):
    marked = {f'module.backbone.{key}': tensor for key, tensor in small(out_indices=3).state_dict().items()}
    torch.save(dict(state_dict=marked), tmp_path / 'classifier.pth')
    config = small_config(kind, tmp_path, optim_wrapper__optimizer__lr=0.0)
    assert train(config, *data[kind], '--pretrained', tmp_path / 'classifier.pth', iters=1) == 0
    saved = weights(tmp_path / 'run/iter_1.pth')
    assert all(torch.equal(saved[key[len('module.') :]], tensor) for key, tensor in marked.items())
    log = next(tmp_path.glob('run/*/*.log')).read_text()
    assert log.count(f'GVT loaded {len(marked)} tensors from {tmp_path}/classifier.pth') == 1
    assert 'RANDOM' not in log


@pytest.mark.parametrize('kind', TOOLBOXES)
def test_load_from_is_there_at_step_0(tmp_path, trained, kind):
    config, checkpoint = trained(kind)
    assert mmgvt('train', config, '--iters', 1, '--work-dir', tmp_path, *_frozen_from(checkpoint)) == 0
    before, after = weights(checkpoint), weights(tmp_path / 'iter_1.pth')
    assert all(torch.equal(after[key], before[key]) for key in before if key.startswith('backbone.'))


def _frozen_from(checkpoint):
    return '--cfg-options', f'load_from={checkpoint}', 'optim_wrapper.optimizer.lr=0.0', 'randomness.seed=1'


def test_weights_that_do_not_fit_stop_every_command(tmp_path, trained, data, capsys):
    config, checkpoint = trained('segmentor')
    state = weights(checkpoint)
    for missing, command in (
        ('backbone.stages.1.blocks.0.ffn.fc1.weight', ('train', config, '--pretrained', tmp_path / 'cut.pth')),
        ('backbone.stages.1.blocks.0.ffn.fc1.weight', ('train', config, *_frozen_from(tmp_path / 'cut.pth'))),
        ('decode_head.conv_seg.weight', ('test', config, tmp_path / 'cut.pth')),
    ):
        torch.save({key: tensor for key, tensor in state.items() if key != missing}, tmp_path / 'cut.pth')
        assert mmgvt(*command, '--work-dir', tmp_path) == 2
        assert missing.replace('backbone.', '') in capsys.readouterr().err


@pytest.mark.parametrize('kind', ['detector', 'cascade', 'segmentor'])
def test_mixed_precision(tmp_path, data, kind, monkeypatch):
    monkeypatch.setattr('mmgvt.mm.inference.amp.cpu_amp_unsupported_reason', lambda *_: None)
    assert train(small_config(kind, tmp_path), *data[kind], '--amp') == 0
    assert list(map(math.isfinite, scalars(tmp_path / 'run', 'loss').values())) == [True] * 2


def test_upernet_trains_on_one_image_at_a_time(tmp_path, data):
    assert train(small_config('segmentor', tmp_path), *data['segmentor'], '--batch-size', 1) == 0


def test_upernet_in_sliding_windows(tmp_path, trained):
    slide = 'model.test_cfg.mode=slide', 'model.test_cfg.crop_size=(48,48)', 'model.test_cfg.stride=(32,32)'
    assert mmgvt('test', *trained('segmentor'), '--work-dir', tmp_path, '--cfg-options', *slide) == 0
    assert 0 < metrics(tmp_path)['aAcc'] <= 100


@pytest.mark.parametrize(('kind', 'channels'), [('classifier', 1), ('segmentor', 4), ('detector', 5)])
def test_other_channel_counts_with_rgb_weights(tmp_path, shapes, kind, channels):
    folder = tmp_path / 'data'
    if kind == 'classifier':
        class_folders(folder, lambda path, pixels: Image.fromarray(pixels[..., 0]).save(f'{path}.png'))
    else:
        shutil.copytree(shapes[kind == 'segmentor'], folder)
        for path in list(folder.rglob('*.jpg')):
            np.save(path.with_suffix('.npy'), 200 * np.uint16(Image.open(path))[..., np.arange(channels) % 3])
            path.unlink()
        for path in folder.rglob('*.json'):
            path.write_text(path.read_text().replace('.jpg', '.npy'))
    torch.save(small().state_dict(), tmp_path / 'rgb.pth')
    assert train(small_config(kind, tmp_path), '--data', folder, '--pretrained', tmp_path / 'rgb.pth') == 0
    assert f'stem adapted from 3 to {channels} channels' in next(tmp_path.glob('run/*/*.log')).read_text()
    model = tmp_path / f'run/{kind}.py', tmp_path / 'run/iter_2.pth'
    image = next(folder.rglob('*.png' if kind == 'classifier' else '*.npy'))
    assert mmgvt('predict', *model, image, '--out', tmp_path / 'out') == 0
    assert mmgvt('test', *model, '--tta', '--work-dir', tmp_path / 'test') == 0


def test_a_hand_edited_config_is_checked_against_its_data(tmp_path, trained, capsys):
    loaders = [f'{split}_dataloader.dataset' for split in ('train', 'val')]
    for kind, options, message in (
        ('detector', [f'{loaders[0]}.metainfo=None'], 'The config has 80 classes'),
        ('detector', [f'{loaders[0]}.metainfo.classes=box,disc,triangle'], 'names and order must agree'),
        ('segmentor', ['model.auxiliary_head.num_classes=150'], 'heads have num_classes=[4, 150]'),
    ):
        assert mmgvt('train', trained(kind)[0], '--work-dir', tmp_path, '--cfg-options', *options) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(('high', 'message'), [(1, 'Only 1 class is left'), (255, 'Only 0 class'), (200, 'beyond')])
def test_binary_masks_under_the_ade20k_config_are_refused(tmp_path, shapes, capsys, high, message):
    shutil.copytree(shapes[1], tmp_path / 'ade')
    for path in (tmp_path / 'ade/annotations').rglob('*.png'):
        Image.fromarray((np.uint8(Image.open(path)) > 1) * np.uint8(high)).save(path)
    roots = {f'{split}_dataloader__dataset__data_root': str(tmp_path / 'ade') for split in ('train', 'val')}
    config = small_config('segmentor', tmp_path, **roots)
    assert train(config) == 2
    assert message in capsys.readouterr().err
