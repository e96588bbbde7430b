"""The toolboxes' necks and heads give their own results when they are sped up from outside."""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import mmcv._ext
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL, assert_close, shaken, taking
from hypothesis import given, settings
from hypothesis import strategies as st
from mmcv.cnn import ConvModule
from mmcv.ops import RoIAlign
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS
from toolbox import forget_managers, mmgvt, small_config
from torch import nn

from mmgvt import GVT, Predictor, accelerate
from mmgvt.analysis import whole_models
from mmgvt.fusion.describe import edits
from mmgvt.mm.config import load_config
from mmgvt.mm.heads import boxes, frozen, layers, masks, modules, training
from mmgvt.mm.heads.layers import FOLDED
from mmgvt.mm.heads.modules import ROI_ALIGN, WINOGRAD
from mmgvt.mm.model import build_model
from mmgvt.ops.cpu import heads, library

pytestmark = pytest.mark.integration
sizes = st.integers(1, 19)
PHOTO = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)


@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 120) | st.just(530), sizes, sizes),
    outputs=st.integers(1, 80),
    last=st.booleans(),
)
def test_winograd_equals_torch(each_build, shape, outputs, last):
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
    weight, bias = torch.randn(outputs, shape[1], 3, 3), torch.randn(outputs)
    tensors = [each.requires_grad_() for each in (x, weight, bias)]
    wanted = F.conv2d(*(each.double() for each in tensors), padding=1)
    found, grad = heads.convolve_3x3(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2), torch.randn(wanted.shape)
    assert_close(*([out, *torch.autograd.grad(out, tensors, grad.to(out))] for out in (found, wanted)), 1e-4)
    with torch.no_grad():
        rectified = heads.winograd(x.permute(0, 2, 3, 1), heads.winograd_filters(weight), bias, outputs, True)
    assert torch.equal(rectified.permute(0, 3, 1, 2), found.relu())


def test_a_weights_gradient_is_summed_over_many_tiles():
    x, weight = torch.randn(2, 70, 75, 3), torch.randn(5, 3, 3, 3, requires_grad=True)
    outputs = heads.convolve_3x3(x, weight, None), F.conv2d(x.permute(0, 3, 1, 2), weight, padding=1)
    assert_close(*(torch.autograd.grad(out.square().sum(), weight) for out in outputs), 1e-4)


@given(
    shape=st.tuples(st.just(2), st.integers(1, 140), sizes, sizes), side=st.integers(1, 7), samples=st.integers(0, 3)
)
def test_roi_align_equals_mmcvs(shape, side, samples):
    x, corners = torch.randn(shape, requires_grad=True), 60 * torch.rand(9, 2) - 15
    rois = torch.cat([torch.arange(9)[:, None] % 2, corners, corners + 40 * torch.rand(9, 2).round(decimals=1)], 1)
    layer = RoIAlign(side, 0.5, samples)
    with taking(ROI_ALIGN):
        outputs = modules.roi_align_methods(layer, torch.contiguous_format)['forward'](x, rois), layer(x, rois)
    grad = torch.randn_like(outputs[1])
    assert_close(*([out, *torch.autograd.grad(out, x, grad)] for out in outputs))


@pytest.fixture
def model(trained, monkeypatch):
    """A function from a kind of model to a trained one with shaken weights. Winograd's method takes small maps too."""
    monkeypatch.setattr(layers, '_MIN_PIXELS', 1)
    monkeypatch.setattr(training, '_MIN_PIXELS', 1)

    def load(kind):
        forget_managers()
        run = trained(kind)[0].parent
        found = shaken(build_model(load_config(run), run / 'best.pth'), 0.02)
        found.cfg = load_config(run)
        return found

    return load


@pytest.fixture
def predictor(trained, model):
    def load(kind, **options):
        found = model(kind), Predictor(trained(kind)[0].parent, score_thr=0, **options)
        found[1].model.load_state_dict(found[0].state_dict())
        return found[1]

    return load


def predict(model):
    """Predicts through the toolbox's own inference API."""
    if hasattr(model, 'roi_head'):
        from mmdet.apis import inference_detector

        found = inference_detector(model, PHOTO).pred_instances.numpy()
        return SimpleNamespace(boxes=found.bboxes, scores=found.scores, masks=found.masks)
    from mmseg.apis import inference_model

    return inference_model(model, PHOTO).seg_logits.data


def both_ways(model, *paths):
    fast = accelerate(model)
    with taking(never=[WINOGRAD, FOLDED, ROI_ALIGN]):
        plain = predict(model)
    shaken(model)  # which must not reach the frozen copy
    predict(fast)
    with taking(*paths):
        return predict(fast), plain


def assert_same_objects(fast, plain):
    np.testing.assert_allclose(fast.boxes, plain.boxes, atol=0.01)
    np.testing.assert_allclose(fast.scores, plain.scores, atol=1e-4)
    assert len(fast.boxes) and (fast.masks != plain.masks).mean() < 1e-3


@pytest.mark.parametrize('kind', ['detector', 'cascade'])
def test_a_detector_finds_the_same(model, kind):
    assert_same_objects(
        *both_ways(model(kind), WINOGRAD, FOLDED, layers.PRODUCT, ROI_ALIGN, boxes.IN_PLACE, masks.LOGITS, masks.PASTED)
    )


def test_threads_may_share_a_predictor(predictor):
    detector = predictor('detector')
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(detector, [PHOTO] * 9))
    assert all((result.boxes == results[0].boxes).all() for result in results)


def test_a_segmentor_finds_the_same(model):
    assert_close(*both_ways(model('segmentor'), WINOGRAD))


def test_a_frozen_model_prepares_its_filters_once_and_again_after_loading(model, monkeypatch):
    plain = model('segmentor')
    fast, wanted = accelerate(plain), predict(plain)
    predict(fast)
    with monkeypatch.context() as patch:
        patch.delattr(layers, '_PACKINGS')
        assert_close(predict(fast), wanted)
    fast.load_state_dict(shaken(plain, 0.02).state_dict())
    assert_close(predict(fast), predict(plain))
    assert not torch.allclose(predict(fast), wanted, atol=1e-3)
    assert_close(predict(mmcv.cnn.fuse_conv_bn(fast)), predict(plain))


@pytest.mark.parametrize('kind', ['detector', 'cascade', 'segmentor'])
def test_training_gives_the_plain_gradients(model, kind):
    model, gradients = model(kind).train(), []
    dataset = DATASETS.build(model.cfg.train_dataloader.dataset)
    batch = model.data_preprocessor(pseudo_collate([dataset[0], dataset[1]]), True)
    if kind != 'segmentor':  # rounding could reorder the proposals, and then others would be sampled
        proposals = model.rpn_head.predict(model.extract_feat(batch['inputs']), batch['data_samples'])
        model.rpn_head.predict_by_feat = lambda *_, **__: [each.detach() for each in proposals]
    paths = [WINOGRAD] + [ROI_ALIGN] * (kind != 'segmentor')
    for change, path_check in (training.speed_up_training, taking(*paths)), (nullcontext, taking(never=paths)):
        torch.manual_seed(0)
        with change(model), path_check:
            loss = model.parse_losses(model(**batch, mode='loss'))[0]
        gradients.append(torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))]))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


def test_a_run_trains_its_heads_by_the_kernels(tmp_path, data):
    config = small_config('detector', tmp_path, val_cfg=None, val_dataloader=None, val_evaluator=None)
    with taking(ROI_ALIGN, never=[FOLDED]):
        assert mmgvt('train', config, *data['detector'], '--iters', 1, '--work-dir', tmp_path / 'run') == 0


def test_a_hook_still_runs_and_mmcvs_own_operator_gets_contiguous_maps(model):
    detector = model('detector')
    pools = detector.roi_head.bbox_roi_extractor.roi_layers
    seen = []
    if not mmcv._ext.__file__.endswith('.py'):  # only a compiled mmcv has max pooling, and needs contiguous maps
        for index, layer in enumerate(pools):
            pools[index] = RoIAlign(layer.output_size, layer.spatial_scale, pool_mode='max')
    detector.neck.fpn_convs[0].conv.register_forward_hook(lambda _, x, out: seen.append(x[0].is_contiguous()) or -out)
    assert_same_objects(*both_ways(detector, WINOGRAD))
    assert seen == [True] * 3


def negated(method):
    return functools.wraps(method)(lambda *args, **kwargs: -method(*args, **kwargs))


@pytest.mark.parametrize('is_seen_before', [False, True])
@pytest.mark.parametrize(
    ('target', 'method'),
    [
        *((kind, 'forward') for kind in (ConvModule, nn.Conv2d, nn.BatchNorm2d, nn.ReLU, RoIAlign)),
        (nn.Conv2d, '_conv_forward'),
        (nn.Conv2d, '__call__'),
        ('conv', '_conv_forward'),
        ('activate', 'forward'),
    ],
)
@torch.no_grad()
def test_a_patched_method_still_runs(monkeypatch, target, method, is_seen_before):
    model = nn.Module()
    model.backbone, model.pool = GVT(dict(SMALL, depths=(1, 1, 1, 1)), out_indices=0), RoIAlign(2)
    model.neck = shaken(ConvModule(4, 4, 3, padding=1, norm_cfg=dict(type='BN')))
    model.head = mmcv.cnn.Conv2d(4, 4, 1)  # whose `forward` calls torch's
    x, rois = torch.randn(1, 4, 8, 8), torch.tensor([[0.0, 1, 1, 6, 6]])

    def run():
        return model.pool(model.head(model.neck(x)), rois)

    model.eval()
    unpatched = run()
    monkeypatch.setattr(edits, '_METHODS', {})
    if is_seen_before:
        with taking(FOLDED, ROI_ALIGN), frozen.freeze(model):
            assert_close(run(), unpatched)
    target = getattr(model.neck, target) if isinstance(target, str) else target
    monkeypatch.setattr(target, method, negated(getattr(target, method)))
    expected = run()
    with frozen.freeze(model):
        assert_close(run(), expected)
    assert not torch.allclose(expected, unpatched)


@pytest.mark.parametrize('level', [library.SLOW_BFLOAT16, library.FAST_BFLOAT16])
def test_with_bfloat16_a_detector_scores_nearly_the_same(predictor, monkeypatch, level):
    if library.current().instruction_set == 'avx512' and not library.bfloat16_level():
        pytest.skip('this processor lacks the instruction')
    monkeypatch.setattr(library.current(), 'bfloat16_level', level)
    monkeypatch.setattr('mmgvt.mm.inference.amp.cpu_amp_unsupported_reason', lambda *_: None)
    scores = []
    for amp in False, True:
        torch.manual_seed(0)
        with taking(FOLDED, ROI_ALIGN):
            scores.append(predictor('detector', amp=amp)(PHOTO).scores)
    assert 0 < np.abs(scores[0] - scores[1]).max() < 0.02


def test_the_benchmarks_detector_finds_objects_to_mask(monkeypatch):
    forget_managers()
    monkeypatch.setitem(whole_models.BACKBONES, 'gvt', dict(type='GVTBackbone', arch=dict(SMALL, embed_dims=128)))
    with taking(WINOGRAD, 'cpu fused blocks'):
        (sample,) = whole_models.make_step('mask-rcnn', 'gvt', torch.randn(1, 3, 128, 128), torch.float32)()
    assert sample.pred_instances.masks.shape[1:] == (128, 128) and len(sample.pred_instances) > 20
