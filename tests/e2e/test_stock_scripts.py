"""The toolboxes' own configs and scripts, with GVT put in as the docs say."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import SMALL
from mmengine.config import Config
from toolbox import WIDTHS, scalars, script, shrink, weights

from mmgvt.mm.backbone import GVTBackbone

pytestmark = pytest.mark.integration


def shipped_with(toolbox):
    return Path(find_spec(toolbox).origin).parent / '.mim'


@pytest.mark.parametrize(
    ('toolbox', 'stock', 'changes', 'score'),
    [
        ('mmdet', 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py', f'neck=dict(in_channels={WIDTHS})', 'coco/segm_mAP'),
        (
            'mmseg',
            'upernet/upernet_r50_4xb4-80k_ade20k-512x512.py',
            f'pretrained=None, decode_head=dict(in_channels={WIDTHS}), auxiliary_head=dict(in_channels={WIDTHS[2]})',
            'mIoU',
        ),
    ],
    ids=['mmdet', 'mmseg'],
)
def test_a_stock_config_trains_and_tests(tmp_path, shapes, toolbox, stock, changes, score):
    (tmp_path / 'mine.py').write_text(
        f"_base_ = '{shipped_with(toolbox) / 'configs' / stock}'\n"
        "custom_imports = dict(imports=['mmgvt'])\n"
        f"model = dict(backbone=dict(_delete_=True, type='GVTBackbone', arch={SMALL}), {changes})\n"
    )
    cfg = Config.fromfile(tmp_path / 'mine.py')
    shrink(cfg)  # only to be quick; benchmarks/real_data.py runs them as they are
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=2, val_interval=2)
    cfg.default_hooks.checkpoint.update(by_epoch=False, interval=2)
    cfg.log_processor.by_epoch, cfg.param_scheduler = False, None
    (tmp_path / 'data/ade').mkdir(parents=True)
    (tmp_path / 'data/coco').symlink_to(shapes[0])
    (tmp_path / 'data/ade/ADEChallengeData2016').symlink_to(shapes[1])
    if toolbox == 'mmdet':
        cfg.model.roi_head.bbox_head.num_classes = cfg.model.roi_head.mask_head.num_classes = 3
        for split in 'train', 'val', 'test':
            cfg[f'{split}_dataloader'].dataset.metainfo = dict(classes=('disc', 'box', 'triangle'))
    cfg.dump(tmp_path / 'mine.py')
    tools = shipped_with(toolbox) / 'tools'
    script(sys.executable, tools / 'train.py', 'mine.py', '--work-dir', 'run', cwd=tmp_path)
    assert weights(tmp_path / 'run/iter_2.pth')['backbone.stages.0.blocks.0.gate.weight'].any()
    printed = script(sys.executable, tools / 'test.py', 'mine.py', 'run/iter_2.pth', cwd=tmp_path)
    (validated,) = scalars(tmp_path / 'run', score).values()
    assert f'{score}: {validated:.4f}' in printed and 'GVT loaded' in printed


@pytest.mark.parametrize(
    ('kind', 'toolbox', 'score'),
    [
        ('detector', 'mmdet', 'coco/segm_mAP_50'),
        ('segmentor', 'mmseg', 'aAcc'),
        ('classifier', 'mmpretrain', 'accuracy/top1'),
    ],
)
def test_the_toolboxes_own_scripts_score_what_we_trained(tmp_path, trained, kind, toolbox, score):
    config, checkpoint = trained(kind)
    printed = script(
        sys.executable, shipped_with(toolbox) / 'tools/test.py', config, checkpoint, '--work-dir', tmp_path
    )
    assert f'{score}: {scalars(config.parent, score)[4]:.4f}' in printed


def test_one_import_serves_every_toolbox():
    from mmdet.registry import MODELS as DET
    from mmpretrain.registry import MODELS as CLS
    from mmseg.registry import MODELS as SEG

    for registry in DET, SEG, CLS:
        assert isinstance(registry.build(dict(type='GVTBackbone', arch=SMALL)), GVTBackbone)


def test_what_an_inherited_config_leaves_behind_is_explained():
    with pytest.raises(ValueError, match='model.pretrained=None'):
        GVTBackbone(pretrained='open-mmlab://resnet50_v1c')
    with pytest.raises(TypeError, match='depth.*_delete_=True'):
        GVTBackbone(depth=50)
