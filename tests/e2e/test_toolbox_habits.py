"""What people do with any backbone in OpenMMLab."""

from importlib import import_module

import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL, assert_close, shaken
from mmengine.config import Config
from mmengine.registry import MODELS, init_default_scope
from toolbox import WIDTHS, forget_managers, metrics, mmgvt, small_config

from mmgvt import Predictor
from mmgvt.weights import read_checkpoint

pytestmark = pytest.mark.integration


def test_mmsegs_inference_api_takes_a_shipped_config_as_it_is(shapes):
    from mmseg.apis import inference_model, init_model

    forget_managers()
    model = init_model(str(ROOT / 'configs/demo/upernet_gvt-nat-pico_shapes.py'), device='cpu')
    assert inference_model(model, str(min((shapes[1] / 'images/validation').iterdir()))).pred_sem_seg.shape == (64, 64)


def test_a_whole_mmdet_swin_checkpoint_gives_mmdets_predictions(tmp_path, trained, shapes):
    from mmdet.apis import inference_detector

    cfg = Config.fromfile(trained('detector')[0])
    swin = dict(embed_dims=32, depths=(2, 2, 2, 2), num_heads=(1, 2, 4, 8))
    cfg.test_dataloader.dataset.pipeline[1].update(scale=(224, 320), keep_ratio=False)
    cfg.model.backbone = dict(type='SwinTransformer', **swin)
    init_default_scope('mmdet')
    swin_model = MODELS.build(cfg.model)
    swin_model.init_weights()
    shaken(swin_model).eval()
    meta = read_checkpoint(trained('detector')[1])['meta']
    torch.save(
        dict(state_dict=swin_model.state_dict(), meta=dict(dataset_meta=meta['dataset_meta'])), tmp_path / 'swin.pth'
    )
    swin_model.cfg, image = cfg, str(min((shapes[0] / 'val2017').iterdir()))
    wanted = inference_detector(swin_model, image).pred_instances

    cfg.model.backbone = dict(type='GVTBackbone', arch=dict(swin, stem='patch'), block='swin', groups=1, rescale=False)
    cfg.dump(tmp_path / 'gvt.py')
    assert mmgvt('publish', tmp_path / 'swin.pth', tmp_path / 'swin.safetensors') == 0
    for name in 'swin.pth', 'swin.safetensors':
        predictor = Predictor(tmp_path / 'gvt.py', tmp_path / name, score_thr=0)
        np.testing.assert_allclose(predictor(image).boxes, wanted.bboxes, atol=0.01)
        for size in (224, 224), (64, 100), (263, 224):
            images = torch.randn(1, 3, *size)
            with torch.no_grad():
                assert_close(predictor.model.backbone(images), swin_model.backbone(images))
    assert mmgvt('test', tmp_path / 'gvt.py', tmp_path / 'swin.pth', '--work-dir', tmp_path) == 0


def test_shipped_configs_are_bases_and_are_listed(tmp_path):
    import mmpretrain

    (tmp_path / 'mine.py').write_text("_base_ = 'mmgvt::mask_rcnn/mask-rcnn_gvt-nat-t_fpn_1x_coco.py'\nmine = 1\n")
    shipped = Config.fromfile(ROOT / 'configs/mask_rcnn/mask-rcnn_gvt-nat-t_fpn_1x_coco.py')
    assert Config.fromfile(tmp_path / 'mine.py').model == shipped.model
    assert 'gvt-nat-t_8xb128-300e_in1k' in mmpretrain.list_models('*gvt*')
    small = dict(backbone=dict(arch='mini-matched'))
    assert mmpretrain.get_model('gvt-nat-t_8xb128-300e_in1k', **small)(torch.randn(1, 3, 32, 32)).shape == (1, 1000)


@pytest.mark.parametrize(
    ('kind', 'key', 'value', 'right'),
    [
        ('detector', 'neck.in_channels', [96, 192, 384, 768], WIDTHS),
        ('segmentor', 'auxiliary_head.in_channels', 384, 128),
    ],
)
def test_forgotten_channels_are_named(tmp_path, data, capsys, kind, key, value, right):
    config = small_config(kind, tmp_path, **{f'model.{key}': value})
    assert mmgvt('train', config, *data[kind], '--work-dir', tmp_path / 'run') == 2
    assert f'model.{key} must be {right}' in capsys.readouterr().err


def test_tta_with_an_ema_hook(tmp_path, trained):
    cfg = Config.fromfile(trained('classifier')[0])
    cfg.custom_hooks = [dict(type='EMAHook')]
    cfg.dump(tmp_path / 'ema.py')
    assert mmgvt('test', tmp_path / 'ema.py', trained('classifier')[1], '--tta', '--work-dir', tmp_path) == 0
    assert 'accuracy/top1' in metrics(tmp_path)


def nested_dicts(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, (list, tuple)) else ():
        yield from nested_dicts(item)


def reduce_size(cfg):
    """Returns the config with fewer layers, queries and pixels. `benchmarks/toolbox_models.py` has them whole."""
    limits = dict(num_layers=1, num_queries=40, num_points=4, feedforward_channels=32, stacked_convs=1, num_workers=0)
    limits.update(batch_size=2, max_per_img=8, max_per_image=8, num_dn_queries=8)
    for node in {id(node): node for node in nested_dicts(list(cfg.values()))}.values():
        node.update({key: min(node[key], limit) for key, limit in limits.items() if key in node})
        for key in {'scale', 'crop_size', 'size'} & set(node):
            node[key] = tuple(max(64, side // 16) for side in node[key])
        if node.get('type') == 'RandomChoiceResize':
            node.update(scales=[(64, 96)] if isinstance(node['scales'][0], tuple) else [64])
    return cfg


@pytest.mark.slow
@pytest.mark.parametrize(
    'name', ['retinanet', 'dino', 'mask2former', 'mask2former-semantic', 'segformer', 'deeplabv3plus']
)
def test_the_toolboxes_own_models_train_on_own_data(tmp_path, data, name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / 'benchmarks')
    cfg = reduce_size(import_module('toolbox_models').with_gvt(name, SMALL))
    cfg.dump(tmp_path / 'model.py')
    flags = data['detector' if cfg.default_scope == 'mmdet' else 'segmentor']
    assert mmgvt('train', tmp_path / 'model.py', *flags, '--iters', 1, '--work-dir', tmp_path / 'run') == 0
    assert read_checkpoint(tmp_path / 'run/iter_1.pth')['state_dict']['backbone.stages.3.blocks.0.gate.weight'].any()
    assert 'The best validation images' in (tmp_path / 'run/report.html').read_text()
