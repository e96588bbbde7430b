"""The toolboxes' necks and heads give their own results when they are sped up from outside."""

import functools
from concurrent.futures import ThreadPoolExecutor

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
from toolbox import forget_managers
from torch import nn

from mmgvt import GVT, Predictor
from mmgvt.analysis import whole_models
from mmgvt.fusion.describe import edits
from mmgvt.mm.inference import fast_heads
from mmgvt.ops.cpu import heads, library

pytestmark = pytest.mark.integration
sizes = st.integers(1, 19)
PHOTO = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)


@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 120), sizes, sizes),
    outputs=st.integers(1, 80),
    last=st.booleans(),
)
def test_winograd_equals_torch(each_build, shape, outputs, last):
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
    weight, scale, bias = torch.randn(outputs, shape[1], 3, 3), torch.randn(outputs), torch.randn(outputs)
    plain = F.conv2d(x.double(), weight.double(), padding=1)
    assert_close(heads.convolve_3x3(x, weight, None, None, False), plain, 5e-5)
    wanted = plain * scale[:, None, None] + bias[:, None, None]
    assert (heads.convolve_3x3(x, weight, scale, bias, True) - wanted.relu()).abs().max() < 5e-5 * wanted.abs().max()


@given(shape=st.tuples(st.just(2), sizes, sizes, sizes), side=st.integers(1, 7), samples=st.integers(0, 3))
def test_roi_align_equals_mmcvs(shape, side, samples):
    x, corners = torch.randn(shape), 60 * torch.rand(9, 2) - 15
    rois = torch.cat([torch.arange(9)[:, None] % 2, corners, corners + 40 * torch.rand(9, 2).round(decimals=1)], 1)
    layer = RoIAlign(side, 0.5, samples)
    with torch.no_grad(), taking(fast_heads.ROI_ALIGN):
        assert_close(fast_heads._roi_align_forward(layer, torch.contiguous_format, x, rois), layer(x, rois))


@pytest.fixture
def predictor(trained, monkeypatch):
    def load(kind, **options):
        forget_managers()
        monkeypatch.setattr(fast_heads, '_MIN_PIXELS', 1)
        found = Predictor(trained(kind)[0].parent, score_thr=0, **options)
        shaken(found.model, 0.02)
        return found

    return load


def both_ways(predictor, *paths):
    with taking(*paths):
        fast = predictor(PHOTO)
    assert not any('forward' in vars(module) for module in predictor.model.modules())
    predictor.model.backbone.set_backend('torch')
    with taking(never=[fast_heads.WINOGRAD, fast_heads.FOLDED, fast_heads.ROI_ALIGN]):
        return fast, predictor(PHOTO)


def assert_same_objects(fast, plain):
    np.testing.assert_allclose(fast.boxes, plain.boxes, atol=0.01)
    np.testing.assert_allclose(fast.scores, plain.scores, atol=1e-4)
    assert len(fast) and (fast.masks != plain.masks).mean() < 1e-3


@pytest.mark.parametrize('kind', ['detector', 'cascade'])
def test_a_detector_finds_the_same(predictor, kind):
    assert_same_objects(*both_ways(predictor(kind), fast_heads.WINOGRAD, fast_heads.FOLDED, fast_heads.ROI_ALIGN))


def test_threads_may_share_a_predictor(predictor):
    detector = predictor('detector')
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(detector, [PHOTO] * 9))
    assert all((result.boxes == results[0].boxes).all() for result in results)


def test_a_segmentor_finds_the_same(predictor):
    segmentor, logits = predictor('segmentor'), []
    encode_decode = segmentor.model.encode_decode
    segmentor.model.encode_decode = lambda *given: logits.append(encode_decode(*given)) or logits[-1]
    both_ways(segmentor, fast_heads.WINOGRAD)
    assert_close(*logits)


def test_a_hook_still_runs_and_mmcvs_own_operator_gets_contiguous_maps(predictor):
    detector = predictor('detector')
    layers = detector.model.roi_head.bbox_roi_extractor.roi_layers
    seen = []
    if not mmcv._ext.__file__.endswith('.py'):  # only a compiled mmcv has max pooling, and needs contiguous maps
        for index, layer in enumerate(layers):
            layers[index] = RoIAlign(layer.output_size, layer.spatial_scale, pool_mode='max')
    detector.model.neck.fpn_convs[0].conv.register_forward_hook(
        lambda _, x, out: seen.append(x[0].is_contiguous()) or -out
    )
    assert_same_objects(*both_ways(detector, fast_heads.WINOGRAD))
    assert seen == [True, True]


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
        with taking(fast_heads.FOLDED, fast_heads.ROI_ALIGN), fast_heads.fast_heads(model):
            assert_close(run(), unpatched)
    target = getattr(model.neck, target) if isinstance(target, str) else target
    monkeypatch.setattr(target, method, negated(getattr(target, method)))
    expected = run()
    with fast_heads.fast_heads(model):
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
        with taking(fast_heads.FOLDED, fast_heads.ROI_ALIGN):
            scores.append(predictor('detector', amp=amp)(PHOTO).scores)
    assert 0 < np.abs(scores[0] - scores[1]).max() < 0.02


def test_the_benchmarks_detector_finds_objects_to_mask(monkeypatch):
    forget_managers()
    monkeypatch.setitem(whole_models.BACKBONES, 'gvt', dict(type='GVTBackbone', arch=dict(SMALL, embed_dims=128)))
    with taking(fast_heads.WINOGRAD, 'cpu fused blocks'):
        (sample,) = whole_models.make_step('mask-rcnn', 'gvt', torch.randn(1, 3, 128, 128), torch.float32)()
    assert sample.pred_instances.masks.shape[1:] == (128, 128) and len(sample.pred_instances) > 20
