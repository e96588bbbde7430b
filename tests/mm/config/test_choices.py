"""What --data chooses for a shipped config, and what it leaves to the user."""

import functools
import json

import pytest
from helpers import SMALL
from mmengine.optim import build_optim_wrapper
from PIL import Image
from toolbox import SHIPPED, WIDTHS, mmgvt, small_config

from mmgvt import api
from mmgvt.mm.config import choices, load_config, settings_in
from mmgvt.mm.config.resolve import RunRequest, resolve
from mmgvt.mm.config.size import size_of
from mmgvt.mm.model import build_model

pytestmark = pytest.mark.integration


@pytest.fixture(scope='module')
def detector():
    return load_config(SHIPPED['detector'])


def photos(folder, object_side):
    for split in 'train', 'val':
        (folder / split).mkdir(parents=True)
        Image.effect_noise((40, 30), 90).resize((640, 480)).convert('RGB').save(folder / split / 'a.jpg')
        objects = [dict(id=1, image_id=1, category_id=1, bbox=[9, 9, object_side, object_side])]
        images, categories = [dict(id=1, file_name='a.jpg', width=640, height=480)], [dict(id=1, name='thing')]
        (folder / split / 'x.json').write_text(
            json.dumps(dict(images=images, annotations=objects, categories=categories))
        )
    return folder


def resolved(cfg, data, options=None, **flags):
    return resolve(RunRequest(cfg, options, data=data, is_paper_recipe=True, **flags)).config


@pytest.mark.parametrize(
    'device, object_side, size, iters', [('cpu', 150, 224, 600), ('cpu', 30, 512, 600), ('cuda', 150, 800, 2000)]
)
def test_the_choices_suit_the_objects_and_the_device(detector, tmp_path, monkeypatch, device, object_side, size, iters):
    monkeypatch.setattr(choices, 'get_device', lambda: device)
    cfg = resolved(detector, photos(tmp_path, object_side))
    assert (size_of(cfg), cfg.train_cfg.max_iters, cfg.train_cfg.val_interval) == (size, iters, iters // 10)
    assert cfg.model.train_cfg.rcnn.sampler.num == (64 if device == 'cpu' else 512)


def test_the_optimiser_gets_the_rates_that_were_announced(detector, shapes, capsys):
    cfg = resolved(
        detector, shapes[0], {'model.backbone.arch': dict(SMALL, _delete_=True), 'model.neck.in_channels': WIDTHS}
    )
    assert 'learning rates of 0.00012 for the backbone and 0.0008 for the heads' in capsys.readouterr().err
    model = build_model(cfg)
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    rates = {id(parameter): group['lr'] for group in groups for parameter in group['params']}
    for name, parameter in model.named_parameters():
        assert rates[id(parameter)] == pytest.approx(1.2e-4 if name.startswith('backbone.') else 8e-4)
    assert not cfg.auto_scale_lr.enable
    assert resolved(detector, shapes[0], pretrained='none').chosen.lr == dict(backbone=8e-4, heads=8e-4)


def test_flags_and_options_win(detector, shapes):
    options = {'optim_wrapper.optimizer.lr': 0.5, 'model.train_cfg.rcnn.sampler.num': 300, 'train_cfg.val_interval': 1}
    cfg = resolved(detector, shapes[0], options, size=96, epochs=30)
    assert not cfg.chosen and (size_of(cfg), cfg.train_cfg.max_epochs, cfg.train_cfg.val_interval) == (96, 30, 1)
    assert cfg.optim_wrapper.paramwise_cfg == detector.optim_wrapper.paramwise_cfg
    assert cfg.model.test_cfg.rpn == detector.model.test_cfg.rpn


def test_only_a_paper_recipe_on_other_data_is_changed(data, tmp_path, monkeypatch, capsys):
    def printed(config, kind, *flags):
        assert mmgvt('train', config, *data[kind], *flags, '--print-config') == 0
        return settings_in(capsys.readouterr().out)

    assert printed(SHIPPED['classifier'], 'classifier').train_dataloader.batch_size == 8
    assert 'chosen' not in printed(small_config('classifier', tmp_path), 'classifier')
    assert 'chosen' not in printed('upernet_gvt-nat-pico_shapes', 'segmentor')
    monkeypatch.setattr(choices, '_IMAGES_OF_A_BENCHMARK', 8)
    cfg = load_config(SHIPPED['classifier'])
    assert 'chosen' in resolved(cfg, data['classifier'][1])
    cfg.model.head.num_classes = 2
    assert resolved(cfg, data['classifier'][1]).train_cfg.max_epochs == 310


def test_a_resumed_run_keeps_its_choices_on_another_device(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(choices, '_CPU', choices._Budget(1, 4, 4, 2))
    options = {'train_dataloader.num_workers': 0, 'val_dataloader.num_workers': 0}
    options.update({'model.backbone.arch': dict(SMALL, _delete_=True), 'model.head.in_channels': WIDTHS[3]})
    train = functools.partial(api.train, SHIPPED['classifier'], cfg_options=options, data=data['classifier'][1])
    train(work_dir=tmp_path).checkpoint.unlink()
    before = load_config(tmp_path)
    monkeypatch.setattr(choices, 'get_device', lambda: 'cuda')
    assert train(work_dir=tmp_path, resume=True).checkpoint.name == 'iter_4.pth'
    assert load_config(tmp_path).to_dict() == before.to_dict() and 'keeps what it chose' in capsys.readouterr().err
