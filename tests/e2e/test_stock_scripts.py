"""The table of docs/toolboxes.md: the toolboxes' own scripts and inference APIs, on the README's config."""

import os
import pickle
import re
import runpy
import signal
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL, assert_close, taking
from mmengine.config import Config
from mmengine.hooks import RuntimeInfoHook
from PIL import Image
from toolbox import SHIPPED, WIDTHS, forget_managers, scalars, script, shrink, small_config, weights

from mmgvt import GVTBackbone, Predictor
from mmgvt.errors import CheckpointError, InputError
from mmgvt.weights import read_checkpoint

pytestmark = pytest.mark.integration
KINDS = dict(mmdet='detector', mmseg='segmentor', mmpretrain='classifier')
STOCK_CONFIGS = dict(
    mmdet='mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py',
    mmseg='upernet/upernet_r50_4xb4-80k_ade20k-512x512.py',
    mmpretrain='resnet/resnet50_8xb32_in1k.py',
)
FAST_HEADS = 'folded convolution'
IMAGES = Path('data/ade/ADEChallengeData2016/images/validation')


def mim_folder(toolbox):
    return Path(find_spec(toolbox).origin).parent / '.mim'


@pytest.fixture
def stock(tmp_path, monkeypatch, shapes, data):
    """Returns a function that runs a toolbox's script in this process. The stock configs' data is in place."""
    (tmp_path / 'data/ade').mkdir(parents=True)
    (tmp_path / 'data/coco').symlink_to(shapes[0])
    (tmp_path / 'data/ade/ADEChallengeData2016').symlink_to(shapes[1])
    (tmp_path / 'data/imagenet').symlink_to(data['classifier'][1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('LOCAL_RANK', '0')  # or the scripts would set it for good

    def run(toolbox, name, *arguments):
        forget_managers()
        monkeypatch.setattr(sys, 'argv', [name, *map(str, arguments)])
        runpy.run_path(str(mim_folder(toolbox) / 'tools' / name), run_name='__main__')

    return run


def shorten(cfg, toolbox):
    """Fits a config to the generated data and to two steps, and saves it as mine.py."""
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=2, val_interval=2)
    cfg.default_hooks.checkpoint.update(by_epoch=False, interval=2)
    cfg.log_processor, cfg.param_scheduler = dict(by_epoch=False), [dict(type='ConstantLR', factor=0.01)]  # for SGD
    for loader in cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader:
        loader.persistent_workers = False
        if toolbox == 'mmdet':
            loader.dataset.metainfo = dict(classes=('disc', 'box', 'triangle'))
        elif toolbox == 'mmpretrain':
            folder = f'data/imagenet/{"train" if loader is cfg.train_dataloader else "val"}'
            loader.dataset = dict(type='CustomDataset', data_root=folder, pipeline=loader.dataset.pipeline)
    if toolbox == 'mmdet':
        cfg.model.roi_head.bbox_head.num_classes = cfg.model.roi_head.mask_head.num_classes = 3
    elif toolbox == 'mmpretrain':
        cfg.merge_from_dict({'model.head.num_classes': 2, 'data_preprocessor.num_classes': 2})
        cfg.val_evaluator.topk = cfg.test_evaluator.topk = (1,)
    cfg.dump('mine.py')


def write_readme_config(toolbox, donor, *, runner_type):
    """Writes mine.py: the README's snippet on a toolbox's ResNet config, with a small backbone and a small donor."""
    blocks = re.findall(r'```python\n(.*?)```', (ROOT / 'README.md').read_text(), re.S)
    snippet = next(block for block in blocks if 'custom_imports' in block and 'Inherit' in block)
    base = mim_folder(toolbox) / 'configs' / STOCK_CONFIGS[toolbox]
    Path('snippet.py').write_text(f'_base_ = {str(base)!r}\n{re.sub("(?m)^_base_.*", "", snippet)}')
    cfg = Config.fromfile('snippet.py')
    cfg.model.backbone.arch, cfg.model.backbone.init_cfg.donor = SMALL, donor
    if not runner_type:
        cfg.pop('runner_type')
    if toolbox == 'mmdet':
        cfg.model.neck.in_channels = WIDTHS
    elif toolbox == 'mmseg':
        cfg.model.update(neck=None, pretrained=None)
        cfg.model.decode_head.in_channels, cfg.model.auxiliary_head.in_channels = WIDTHS, WIDTHS[2]
    else:
        cfg.model.neck = dict(type='GlobalAveragePooling')
        cfg.model.backbone.out_indices, cfg.model.head.in_channels = (3,), WIDTHS[3]
    shrink(cfg)
    shorten(cfg, toolbox)


def with_varied_labels(config, checkpoint):
    """Returns a copy of a segmentor's checkpoint that predicts several classes. After a few steps it predicts one."""
    predictor, saved, logits = Predictor(config, checkpoint), read_checkpoint(checkpoint), []
    predictor.model.decode_head.conv_seg.register_forward_hook(lambda _, inputs, output: logits.append(output))
    predictor(min(IMAGES.iterdir()))
    saved['state_dict']['decode_head.conv_seg.bias'] -= logits[0].mean((0, 2, 3))
    torch.save(dict(state_dict=saved['state_dict'], meta=saved['meta']), 'varied.pth')
    return 'varied.pth'


def assert_same_labels(found, wanted):
    assert np.bincount(wanted.class_ids.ravel()).max() < 0.9 * wanted.class_ids.size
    assert (np.asarray(found) == wanted.class_ids).mean() > 0.99


def assert_same_boxes(found, wanted):
    assert len(wanted) > 0
    assert_close(torch.as_tensor(found['bboxes']), torch.tensor(wanted.boxes), 1e-3)
    assert_close(torch.as_tensor(found['scores']), torch.tensor(wanted.scores))


def assert_same_class_scores(found, wanted):
    assert_close(torch.as_tensor(found)[wanted.class_ids], torch.tensor(wanted.scores))


def assert_stock_test_agrees_with_predictor(stock, toolbox, config, checkpoint, fast_heads=None):
    """Runs the toolbox's test.py. `fast_heads` says whether it must speed up the heads, or must not."""
    checkpoint = with_varied_labels(config, checkpoint) if toolbox == 'mmseg' else checkpoint
    out = Path('label_maps' if toolbox == 'mmseg' else 'out.pkl')
    with taking(*[FAST_HEADS] * (fast_heads is True), never=[FAST_HEADS] * (fast_heads is False)):
        stock(toolbox, 'test.py', config, checkpoint, '--out', out, '--work-dir', 'tested')
    predictor = Predictor(config, checkpoint, score_thr=0)
    if toolbox == 'mmseg':
        is_ade20k = Config.fromfile(config).test_dataloader.dataset.type == 'ADE20KDataset'  # saved labels start at 1
        image = min(IMAGES.iterdir())
        assert_same_labels(np.asarray(Image.open(out / f'{image.stem}.png')) - is_ade20k, predictor(image))
        return
    samples = pickle.loads(out.read_bytes())
    assert len(samples) >= 3
    for sample in samples:
        if toolbox == 'mmdet':
            assert_same_boxes(sample['pred_instances'], predictor(sample['img_path']))
        else:
            assert_same_class_scores(sample['pred_score'], predictor(sample['img_path']))


def donor_of(checkpoint):
    return weights(checkpoint)._metadata['backbone']['mmgvt']['donor']


@pytest.mark.slow
@pytest.mark.parametrize('toolbox', KINDS)
def test_with_runner_type_the_readmes_config_gets_a_whole_run(stock, monkeypatch, donor, toolbox):
    write_readme_config(toolbox, donor, runner_type=True)
    train = toolbox, 'train.py', 'mine.py', '--work-dir', 'run'
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match='143'):
        patch.setattr(RuntimeInfoHook, 'after_train_iter', lambda *_, **__: signal.raise_signal(signal.SIGTERM))
        stock(*train)
    assert read_checkpoint('run/stopped.pth')['meta']['iter'] == 1
    with pytest.raises(InputError, match='--resume'):
        stock(*train)
    stock(*train, '--resume')
    assert 'donor.pth' in donor_of('run/iter_2.pth')
    assert Path('run/best.pth').exists() and Path('run/report.html').exists()
    fast_heads = dict(mmdet=True, mmseg=False).get(toolbox)  # mmseg's test.py ignores runner_type
    assert_stock_test_agrees_with_predictor(stock, toolbox, 'mine.py', 'run/iter_2.pth', fast_heads)


@pytest.mark.parametrize('toolbox', KINDS)
def test_without_runner_type_it_refuses_to_inherit_but_trains_and_tests(stock, donor, toolbox):
    write_readme_config(toolbox, donor, runner_type=False)
    with pytest.raises(InputError, match='GVTRunner'):
        stock(toolbox, 'train.py', 'mine.py', '--work-dir', 'refused')
    stock(toolbox, 'train.py', 'mine.py', '--work-dir', 'run', '--cfg-options', 'model.backbone.init_cfg=None')
    assert weights('run/iter_2.pth')['backbone.stages.0.blocks.0.gate.weight'].any()
    assert not Path('run/best.pth').exists() and not Path('run/report.html').exists()
    assert_stock_test_agrees_with_predictor(stock, toolbox, 'mine.py', 'run/iter_2.pth', fast_heads=False)


class MakesAFolder:
    """Unpickling this object runs code, which leaves the folder `unpickled`."""

    def __reduce__(self):
        return os.mkdir, ('unpickled',)


@pytest.mark.parametrize('toolbox', KINDS)
def test_scripts_that_obey_runner_type_run_no_code_from_a_checkpoint(stock, donor, toolbox):
    write_readme_config(toolbox, donor, runner_type=True)
    torch.save(dict(state_dict={}, meta=MakesAFolder()), 'code.pth')
    commands = [('train.py', 'mine.py', '--cfg-options', 'load_from=code.pth'), ('test.py', 'mine.py', 'code.pth')]
    for command in commands[:1] if toolbox == 'mmseg' else commands:
        with pytest.raises(CheckpointError, match='mkdir'):
            stock(toolbox, *command)
    assert not Path('unpickled').exists()


@pytest.mark.parametrize('toolbox', KINDS)
def test_stock_scripts_test_a_run_of_mmgvt_train(stock, trained, toolbox):
    assert_stock_test_agrees_with_predictor(stock, toolbox, *trained(KINDS[toolbox]))


@pytest.mark.parametrize('toolbox', KINDS)
def test_inference_apis_agree_with_predictor(stock, trained, toolbox):
    """The config says to inherit, as the shipped ones do, and the APIs must pass over that."""
    cfg, checkpoint = Config.fromfile(trained(KINDS[toolbox])[0]), str(trained(KINDS[toolbox])[1])
    cfg.model.backbone.init_cfg = dict(type='Inherit')
    cfg.dump('mine.py')
    checkpoint = with_varied_labels('mine.py', checkpoint) if toolbox == 'mmseg' else checkpoint
    forget_managers()
    image, apis = str(min(IMAGES.iterdir())), import_module(f'{toolbox}.apis')
    wanted = Predictor('mine.py', checkpoint, score_thr=0)(image)
    if toolbox == 'mmdet':
        model = apis.init_detector('mine.py', checkpoint, device='cpu')
        assert_same_boxes(apis.inference_detector(model, image).pred_instances, wanted)
        assert_same_boxes(apis.DetInferencer('mine.py', checkpoint, 'cpu')(image)['predictions'][0], wanted)
    elif toolbox == 'mmseg':
        model = apis.init_model('mine.py', checkpoint, 'cpu')
        assert_same_labels(apis.inference_model(model, image).pred_sem_seg.data[0], wanted)
        assert_same_labels(apis.MMSegInferencer('mine.py', checkpoint, device='cpu')(image)['predictions'], wanted)
    else:
        inferencer = apis.ImageClassificationInferencer(apis.get_model('mine.py', checkpoint))
        assert_same_class_scores(inferencer(image)[0]['pred_scores'], wanted)


@pytest.mark.slow
def test_a_shipped_config_inherits_in_a_process_that_has_not_imported_mmgvt(stock, tmp_path, donor):
    """`custom_imports`, `runner_type` and `init_cfg` are the shipped config's. Only the sizes and the donor are not."""
    cfg = Config.fromfile(small_config('segmentor', tmp_path))
    cfg.model.backbone.update(arch=dict(SMALL, _delete_=True), init_cfg=dict(donor=donor))
    cfg.train_cfg = dict(max_iters=2, val_interval=2)
    keys = 'model', 'train_cfg', 'train_dataloader', 'val_dataloader', 'test_dataloader'
    base = f"_base_ = __import__('mmgvt') and 'mmgvt::upernet/{SHIPPED['segmentor']}.py'\n"
    Path('mine.py').write_text(base + ''.join(f'{key} = {cfg.to_dict()[key]}\n' for key in keys))
    script(sys.executable, mim_folder('mmseg') / 'tools/train.py', 'mine.py', '--work-dir', 'run')
    assert 'donor.pth' in donor_of('run/best.pth') and list(scalars(tmp_path / 'run', 'mIoU')) == [2]


def test_one_import_serves_every_toolbox():
    for toolbox in KINDS:
        registry = import_module(f'{toolbox}.registry').MODELS
        assert isinstance(registry.build(dict(type='GVTBackbone', arch=SMALL)), GVTBackbone)


def test_what_an_inherited_config_leaves_behind_is_explained():
    with pytest.raises(ValueError, match='model.pretrained=None'):
        GVTBackbone(pretrained='open-mmlab://resnet50_v1c')
    with pytest.raises(TypeError, match='depth.*_delete_=True'):
        GVTBackbone(depth=50)
