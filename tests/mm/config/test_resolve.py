"""What a config and the flags resolve to, and that the user's own settings come through."""

import json
import math
import os
import shutil
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from mmengine.config import Config
from PIL import Image
from toolbox import SHIPPED, mmgvt, scalars, small_config

from mmgvt.errors import InputError
from mmgvt.mm.config import config_text, load_config, settings_in
from mmgvt.mm.config.defaults import HOOKS, with_defaults
from mmgvt.mm.config.resolve import RunRequest, resolve
from mmgvt.mm.config.size import size_of

pytestmark = pytest.mark.integration

small = st.integers(1, 9)
COMMON = {
    'train_cfg.val_interval': small,
    'train_cfg.val_begin': small,
    'default_hooks.checkpoint.interval': small,
    'default_hooks.checkpoint.max_keep_ckpts': small,
    'default_hooks.logger.interval': st.integers(1, 500),
    'default_hooks.nan_guard.patience': small,
    'default_hooks.report': st.none(),
    'log_processor.by_epoch': st.booleans(),
    'substitutions.fused_optimizer': st.booleans(),
    'param_scheduler.0.start_factor': st.floats(0.01, 0.9),
    'param_scheduler.0.end': st.integers(2, 5),
    'optim_wrapper.optimizer.lr': st.floats(1e-5, 1e-2),
    'optim_wrapper.accumulative_counts': small,
    'auto_scale_lr.base_batch_size': small,
    'model.backbone.drop_path_rate': st.floats(0, 0.5),
    'train_dataloader.num_workers': small,
    'train_dataloader.dataset.indices': st.integers(4, 6),
    'train_dataloader.dataset.filter_cfg.min_size': small,
    'val_dataloader.dataset.indices': st.integers(1, 2),
    'val_evaluator.prefix': st.just('mine'),
    'val_cfg.fp16': st.just(False),
    'randomness.seed': small,
}
OPTIONS = dict(
    detector={
        'model.test_cfg.rcnn.max_per_img': small,
        'model.roi_head.bbox_head.num_classes': small,
        'val_evaluator.classwise': st.booleans(),
        'val_evaluator.metric': st.just(['bbox']),
        'val_evaluator.type': st.just('CocoMetric'),
        'train_dataloader.dataset.filter_cfg.filter_empty_gt': st.booleans(),
    },
    segmentor={
        'val_evaluator.iou_metrics': st.just(['mDice']),
        'train_cfg.type': st.just('IterBasedTrainLoop'),
        'default_hooks.checkpoint.type': st.just('CheckpointHook'),
        'train_dataloader.dataset.pipeline.3.crop_size': st.just((32, 48)),
    },
    classifier={'val_evaluator.topk': st.just((1, 2)), 'model.head.num_classes': small},
)
FLAGS = dict(
    batch_size=st.integers(1, 2),
    auto_scale_lr=st.booleans(),
    amp=st.just(False),
    pretrained=st.sampled_from(['none', 'inherit', 'weights.pth']),
    resume=st.booleans(),
)


def at(cfg, key):
    return reduce(lambda node, name: node[int(name) if name.isdecimal() else name], key.split('.'), cfg)


@pytest.fixture(scope='module')
def shipped():
    return {kind: load_config(name) for kind, name in SHIPPED.items()}


def request_for(cfg, data, kind, work_dir, options=None, **flags):
    reading = dict(ignore_label=0) if kind == 'segmentor' else {}
    return RunRequest(cfg, options, work_dir=work_dir, data=data[kind][1], data_reading=reading, **flags)


@settings(max_examples=30, phases=[Phase.generate])
@given(st.sampled_from(list(OPTIONS)), st.data())
def test_every_override_is_in_the_result_and_resolving_again_changes_nothing(
    shipped, data, tmp_path_factory, kind, draw
):
    options = draw.draw(st.fixed_dictionaries({}, optional={**COMMON, **OPTIONS[kind]}))
    flags = draw.draw(st.fixed_dictionaries({}, optional=FLAGS))
    flags.update(draw.draw(st.sampled_from([{}, dict(iters=200), dict(epochs=30)])))
    work, before = tmp_path_factory.mktemp('resolve') / 'run', shipped[kind].to_dict()
    cfg, annotations = resolve(request_for(shipped[kind], data, kind, work, options, **flags))
    assert {key: at(cfg, key) for key in options} == options
    assert cfg.train_dataloader.batch_size == flags.get('batch_size', before['train_dataloader']['batch_size'])
    assert 'iters' not in flags or cfg.train_cfg.max_iters == 200
    assert shipped[kind].to_dict() == before and not work.exists() and len(annotations) == 2

    work.mkdir()
    (work / 'saved.py').write_text(config_text(cfg))
    assert resolve(RunRequest(load_config(work / 'saved.py'))).config.to_dict() == cfg.to_dict()


@pytest.mark.parametrize('kind', SHIPPED)
def test_a_saved_run_resolves_to_itself_and_prints_without_writing(tmp_path, trained, data, capsys, kind):
    config = trained(kind)[0]
    before = sorted(config.parent.rglob('*'))
    for flags in (), data[kind]:
        capsys.readouterr()
        assert mmgvt('train', config, *flags, '--print-config') == 0
        assert settings_in(capsys.readouterr().out).to_dict() == Config.fromfile(config).to_dict()
    assert mmgvt('train', SHIPPED[kind], *data[kind], '--work-dir', tmp_path / 'new', '--print-config') == 0
    assert {hook.type for hook in settings_in(capsys.readouterr().out).default_hooks.values()} > set(HOOKS.values())
    assert sorted(config.parent.rglob('*')) == before and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ('flags', 'options', 'flag'),
    [
        (dict(iters=10), {'train_cfg.max_iters': 20}, '--iters'),
        (dict(iters=10), {'train_cfg': dict(max_epochs=2)}, '--iters'),
        (dict(batch_size=2), {'train_dataloader.batch_size': 4}, '--batch-size'),
        (dict(auto_scale_lr=True), {'auto_scale_lr.enable': False}, '--auto-scale-lr'),
        (dict(amp=False), {'val_cfg.fp16': True}, '--no-amp'),
        (dict(amp=True), {'amp': False}, '--amp'),
        (dict(pretrained='none'), {'model.backbone.init_cfg.steps': 5}, '--pretrained'),
        (dict(data='folder'), {'train_dataloader.dataset.data_root': 'other'}, '--data'),
    ],
)
def test_a_flag_against_an_option_is_refused(shipped, flags, options, flag):
    with pytest.raises(InputError, match=f'{flag} contradicts'):
        resolve(RunRequest(shipped['segmentor'], options, **flags))


def test_data_keeps_wrappers_and_filters_and_counts_them_in_an_epoch(shipped, data, tmp_path):
    cfg = load_config(shipped['detector'])
    plain = resolve(request_for(cfg, data, 'detector', tmp_path, iters=100)).config.train_dataloader.dataset
    assert 'filter_cfg' not in plain  # it was COCO's
    inner = dict(cfg.train_dataloader.dataset, filter_cfg=dict(min_size=8))
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=1000)
    cfg.param_scheduler = None
    balanced = dict(type='ClassBalancedDataset', oversample_thr=1e-3, dataset=inner)
    for wrapper, steps in (dict(type='RepeatDataset', times=3, dataset=inner), 12), (balanced, 4):
        wrapping = {'train_dataloader.dataset': dict(wrapper, _delete_=True)}
        for options, base in ({}, wrapping), (wrapping, {}):
            found = resolve(request_for(load_config(cfg, base), data, 'detector', tmp_path, options, epochs=1)).config
            dataset = found.train_dataloader.dataset
            assert (dataset.type, dataset.dataset.filter_cfg) == (wrapper['type'], dict(min_size=8))
            assert dataset.dataset.data_root == str(data['detector'][1]) and found.train_cfg.max_iters == steps


def test_a_filter_in_the_users_own_file_is_kept(tmp_path, data):
    (tmp_path / 'mine.py').write_text(
        f"_base_ = 'mmgvt::{SHIPPED['detector']}'\n"
        'train_dataloader = dict(dataset=dict(filter_cfg=dict(filter_empty_gt=True, min_size=32)))\n'
    )
    cfg = resolve(request_for(load_config(tmp_path / 'mine.py'), data, 'detector', tmp_path / 'run')).config
    assert cfg.train_dataloader.dataset.filter_cfg.filter_empty_gt


@pytest.mark.parametrize(
    ('metric', 'scope', 'is_replaced'),
    [
        (dict(type='CocoMetric'), 'mmdet', True),
        (dict(type='mmdet.CocoMetric'), 'mmyolo', True),
        (dict(type='CocoMetric', _scope_='mmdet'), 'mmyolo', True),
        (dict(type='mmpose.CocoMetric'), 'mmdet', False),
        (dict(type='CocoMetric', _scope_='mmpose'), 'mmdet', False),
        (dict(type='CocoMetric'), 'mmpose', False),
    ],
)
def test_only_mmdets_metric_is_replaced(metric, scope, is_replaced):
    cfg = with_defaults(Config(dict(default_scope=scope, val_evaluator=[metric])))
    assert (cfg.val_evaluator[0].type == 'GVTCocoMetric') == is_replaced


@pytest.mark.parametrize('setting', [dict(default_hooks=dict(reprot=None)), dict(substitutions=dict(metric=False))])
def test_a_misspelt_switch_is_refused(setting):
    with pytest.raises(InputError, match='no (hook|substitution)'):
        with_defaults(Config(setting))


def test_a_run_with_everything_turned_off_is_mmengines_own(tmp_path, trained):
    switches = [f'default_hooks.{name}=None' for name in HOOKS]
    switches += ['default_hooks.checkpoint.type=CheckpointHook', 'train_cfg.type=IterBasedTrainLoop']
    assert mmgvt('train', trained('classifier')[0], '--work-dir', tmp_path, '--cfg-options', *switches) == 0
    assert {path.name for path in tmp_path.glob('[a-z]*')} == {
        'data',  # copies of the other run's annotation files
        'iter_2.pth',
        'iter_3.pth',
        'iter_4.pth',
        'last_checkpoint',
    }
    order = next(tmp_path.glob('*/*.log')).read_text().partition('Hooks will be executed')[2]
    assert ' CheckpointHook' in order and not any(kind in order for kind in HOOKS.values())


def saved_and_refitted(cfg, folder, data, edits=None):
    (folder / 'saved.py').write_text(config_text(cfg))
    return resolve(RunRequest(load_config(folder / 'saved.py', edits), work_dir=folder / 'new', data=data)).config


@pytest.fixture
def small_boxes(tmp_path):
    """Large images with many tiny objects and no masks, to which a detector is adapted in every way."""
    for split in 'train', 'val':
        (folder := tmp_path / 'boxes' / split).mkdir(parents=True)
        Image.effect_noise((40, 30), 90).resize((4000, 3000)).convert('RGB').save(folder / f'{split}.jpg')
        objects = [dict(id=n, image_id=1, category_id=1, bbox=[20 * n, 9 * n, 12, 12]) for n in range(150)]
        images, categories = [dict(id=1, file_name=f'{split}.jpg', width=4000, height=3000)], [dict(id=1, name='dot')]
        (folder / 'labels.json').write_text(json.dumps(dict(images=images, annotations=objects, categories=categories)))
    return tmp_path / 'boxes'


@pytest.mark.parametrize('kind', ['detector', 'cascade'])
def test_other_data_takes_back_tiles_limits_and_the_missing_mask_head(shipped, shapes, small_boxes, tmp_path, kind):
    options = {'model.tiles.overlap': 16, 'model.roi_head.mask_head.num_classes': 1}
    first = resolve(RunRequest(shipped[kind], options, work_dir=tmp_path / 'first', data=small_boxes)).config
    assert first.model.tiles.overlap == 16 and first.model.roi_head.mask_head is None and first.val_evaluator.max_dets
    second = saved_and_refitted(first, tmp_path, shapes[0])
    direct = resolve(RunRequest(shipped[kind], work_dir=tmp_path / 'new', data=shapes[0])).config
    for key in 'model', 'train_dataloader', 'val_dataloader', 'val_evaluator', 'tta_pipeline', 'test_pipeline':
        assert second[key] == direct[key]
    with pytest.raises(InputError, match='edited since'):
        saved_and_refitted(first, tmp_path, shapes[0], {'train_dataloader.dataset.times': 99})


def test_tiles_follow_the_size_and_a_resized_run_can_take_other_data(shipped, shapes, small_boxes, tmp_path):
    first = resolve(RunRequest(shipped['detector'], work_dir=tmp_path / 'first', data=small_boxes, size=320)).config
    assert first.model.tiles.size == first.model.tiles.window == 320
    resized = resolve(RunRequest(first, work_dir=tmp_path / 'second', size=160)).config
    assert (resized.model.tiles.size, resized.model.tiles.window) == (160, 320)
    assert size_of(saved_and_refitted(resized, tmp_path, shapes[0])) == 160


def test_edits_of_a_saved_config_survive_other_data(shipped, data, tmp_path):
    first = resolve(request_for(shipped['classifier'], data, 'classifier', tmp_path / 'first')).config
    pipeline = first.train_dataloader.dataset.pipeline
    pipeline.insert(1, dict(type='RandomGrayscale'))
    first.val_evaluator = [first.val_evaluator, dict(type='SingleLabelMetric')]
    second = saved_and_refitted(first, tmp_path, data['classifier'][1])
    assert second.train_dataloader.dataset.pipeline == pipeline and second.val_evaluator == first.val_evaluator


def test_resuming_on_moved_data_changes_only_its_paths(tmp_path, shapes):
    config, moved = small_config('detector', tmp_path), shutil.copytree(shapes[0], tmp_path / 'moved')
    options = '--cfg-options', 'val_evaluator.metric=bbox', 'param_scheduler.0.end=3'
    assert mmgvt('train', config, '--data', shapes[0], '--epochs', 1, '--work-dir', tmp_path / 'run', *options) == 0
    before = (tmp_path / 'run/detector.py').read_text()
    assert mmgvt('train', tmp_path / 'run', '--resume', '--data', moved) == 0
    after = (tmp_path / 'run/detector.py').read_text()
    assert settings_in(after).to_dict() == settings_in(before.replace(str(shapes[0]), str(moved))).to_dict()


def test_a_config_without_validation_takes_data(shipped, data, tmp_path):
    parts = [f'{split}_{part}' for split in ('val', 'test') for part in ('dataloader', 'evaluator', 'cfg')]
    cfg = resolve(request_for(shipped['detector'], data, 'detector', tmp_path, dict.fromkeys(parts))).config
    assert cfg.val_dataloader is None and cfg.model.roi_head.bbox_head.num_classes == 3


def test_a_saved_substitution_can_be_turned_off_and_a_saved_hook_on(trained):
    options = {f'substitutions.{name}': False for name in ('train_loop', 'checkpoint_hook', 'coco_metric')}
    saved = load_config(trained('detector')[0], {'default_hooks.nan_guard.type': 'DisabledHook'})
    cfg = resolve(RunRequest(saved, {**options, 'default_hooks.nan_guard.patience': 5})).config
    found = [node.type for node in (cfg.train_cfg, cfg.default_hooks.checkpoint, cfg.val_evaluator)]
    assert found == ['IterBasedTrainLoop', 'CheckpointHook', 'CocoMetric']
    assert cfg.default_hooks.nan_guard == dict(type='NaNGuardHook', patience=5)


def test_an_option_that_repeats_the_length_still_stretches(shipped, data, tmp_path):
    requests = [
        request_for(shipped['segmentor'], data, 'segmentor', tmp_path, options, iters=20)
        for options in (None, {'train_cfg.max_iters': 20})
    ]
    assert resolve(requests[0]).config.to_dict() == resolve(requests[1]).config.to_dict()


def test_a_run_is_fitted_afresh_to_other_data_without_its_first_weights(tmp_path, shapes):
    grey = shutil.copytree(shapes[1], tmp_path / 'grey')
    for path in grey.rglob('*.jpg'):
        Image.open(path).convert('L').save(path)
    config, start = small_config('segmentor', tmp_path), tmp_path / 'start.safetensors'
    flags = '--ignore-label', 0, '--iters', 1, '--work-dir'
    assert mmgvt('train', config, '--data', grey, *flags, tmp_path / 'seed') == 0
    assert mmgvt('publish', tmp_path / 'seed', start) == 0
    assert mmgvt('train', config, '--data', grey, '--pretrained', start, *flags, tmp_path / 'first') == 0
    start.unlink()
    assert mmgvt('train', tmp_path / 'first', '--data', shapes[1], *flags, tmp_path / 'second') == 0
    assert mmgvt('train', config, '--data', shapes[1], *flags, tmp_path / 'direct') == 0
    first, second, direct = (load_config(tmp_path / name) for name in ('first', 'second', 'direct'))
    assert first.model.backbone.in_channels == 1 and 'in_channels' not in second.model.backbone
    assert second.model.data_preprocessor == direct.model.data_preprocessor
    assert second.train_dataloader.dataset.pipeline == direct.train_dataloader.dataset.pipeline
    assert scalars(tmp_path / 'second', 'lr') == scalars(tmp_path / 'direct', 'lr')


def test_odd_values_are_saved_so_that_they_load(tmp_path):
    odd = dict(
        nan=math.nan,
        limits=(-math.inf, math.inf),
        path=Path('a/b'),
        weights=np.float32([1, 2]),
        dtype=torch.bfloat16,
        steps=range(2),
        name=os.fsdecode(b'caf\xe9 {{x}} "\'\\'),
    )
    (tmp_path / 'saved.py').write_text(text := config_text(Config(dict(odd=odd))))
    for found in Config.fromfile(tmp_path / 'saved.py').odd, settings_in(text).odd:
        assert math.isnan(found.pop('nan'))
        assert found == dict(
            limits=odd['limits'], path='a/b', weights=[1, 2], dtype='bfloat16', steps=[0, 1], name=odd['name']
        )
    with pytest.raises(InputError, match='model.act is a function'):
        config_text(Config(dict(model=dict(act=lambda x: x))))
