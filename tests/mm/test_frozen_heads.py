"""Each frozen method of a neck or head gives what the toolbox's own gives."""

import copy
import pickle

import pytest
import torch
from helpers import SMALL, assert_close, shaken, taking
from hypothesis import given
from hypothesis import strategies as st
from mmcv.cnn import ConvModule
from mmdet.models import FPN, FCNMaskHead, RPNHead, SingleRoIExtractor
from mmengine.config import ConfigDict
from mmseg.models import UPerHead
from mmseg.structures import SegDataSample
from toolbox import forget_managers

from mmgvt import accelerate
from mmgvt.analysis import whole_models
from mmgvt.mm.heads import boxes, frozen, logits, masks
from mmgvt.mm.heads.layers import BY_TAPS, PRODUCT
from mmgvt.mm.heads.modules import ROI_ALIGN, WINOGRAD
from mmgvt.mm.model import build_model
from mmgvt.mm.tasks.chunked_argmax import chunked_argmax

pytestmark = pytest.mark.integration
LAYOUTS = torch.channels_last, torch.contiguous_format


def random_boxes(count, size):
    corners = (torch.rand(count, 2) * 1.2 - 0.2) * size
    return torch.cat([corners, corners + size * torch.rand(count, 2) ** 3 + 0.01], 1)


def segmentor(**head):
    forget_managers()
    cfg = whole_models.config_of('upernet', 'gvt', (64, 64))
    cfg.model.backbone = dict(type='GVTBackbone', arch=SMALL)
    cfg.model.auxiliary_head = None
    cfg.model.decode_head.update(in_channels=[SMALL['embed_dims'] << stage for stage in range(4)], channels=24)
    cfg.model.decode_head.update(head)
    return shaken(build_model(cfg), 0.05).eval()


def segment(model, images, **meta):
    meta = dict(dict(img_shape=images.shape[2:], ori_shape=images.shape[2:]), **meta)
    with torch.no_grad():
        samples = model.predict(images, [SegDataSample(metainfo=meta) for _ in images])
    return [torch.stack([sample.get(name).data for sample in samples]) for name in ('seg_logits', 'pred_sem_seg')]


@pytest.mark.parametrize(
    ('head', 'meta'),
    [
        ({}, {}),
        (dict(align_corners=True), dict(ori_shape=(61, 150), img_padding_size=(0, 5, 0, 3))),
        (dict(act_cfg=dict(type='GELU')), dict(flip=True, flip_direction='horizontal')),
        (dict(norm_cfg=dict(type='GN', num_groups=4)), dict(ori_shape=(40, 33))),
        (dict(norm_cfg=None, pool_scales=(1, 2)), {}),
    ],
)
@pytest.mark.parametrize('size', [(45, 70), (200, 215)])  # the pyramid's 6x6 cells are enlarged only in the second
def test_upernet(head, meta, size):
    model, images = segmentor(**head), torch.randn(2, 3, *size)
    is_folded = 'GN' not in str(head)
    with taking(logits.RESIZED, logits.ARGMAX, *[BY_TAPS, WINOGRAD] * is_folded):
        found, labels = segment(accelerate(model), images, **meta)
    assert_close(found, segment(model, images, **meta)[0])
    assert torch.equal(labels, found.argmax(1, keepdim=True))


@pytest.mark.parametrize('patched', ['_forward_feature', 'psp_forward', 'cls_seg', 'predict_by_feat'])
def test_a_heads_patched_helper_still_runs(patched):
    model, images = segmentor(), torch.randn(1, 3, 64, 64)
    before, method = segment(model, images)[0], getattr(model.decode_head, patched)
    setattr(model.decode_head, patched, lambda *args: -method(*args))
    wanted = segment(model, images)[0]
    with frozen.freeze(model), chunked_argmax(model):
        assert_close(segment(model, images)[0], wanted)
    assert torch.equal(segment(model, images)[0], wanted) and not torch.allclose(before, wanted)
    assert not {'forward', 'postprocess_result'} & {name for module in model.modules() for name in vars(module)}


def negate(module):
    module.register_forward_hook(lambda _, x, out: [-each for each in out] if isinstance(out, list) else -out)


def wrap(module, name):
    method = getattr(module, name)
    setattr(module, name, lambda *args: -method(*args))


EDITS = {
    'hook on a skipped module': lambda head: negate(head.fpn_bottleneck),
    'hook on the pyramid': lambda head: negate(head.psp_modules),
    'hook on a folded norm': lambda head: negate(head.bottleneck.bn),
    'wrapped forward': lambda head: wrap(head.fpn_convs[0], 'forward'),
    'wrapped helper': lambda head: wrap(head.fpn_bottleneck.conv, '_conv_forward'),
    'other module': lambda head: setattr(head.bottleneck, 'activate', torch.nn.Tanh()),
    'other order': lambda head: setattr(head.bottleneck, 'order', ('conv', 'act', 'norm')),
    'corners of the head alone': lambda head: setattr(head, 'align_corners', True),
}


@pytest.mark.parametrize('is_late', [False, True])
@pytest.mark.parametrize('edit', EDITS.values(), ids=EDITS)
def test_an_edit_is_followed_before_and_after_freezing(edit, is_late):
    model, images = segmentor(), torch.randn(1, 3, 200, 200)
    fast = accelerate(model)
    before = segment(fast, images)[0]
    edit(model.decode_head)
    if is_late:
        edit(fast.decode_head)
    else:
        fast = accelerate(model)
    with taking(WINOGRAD):
        found = segment(fast, images)[0]
    assert_close(found, segment(model, images)[0])
    assert not torch.allclose(found, before, atol=1e-4)


def test_a_class_that_is_patched_for_a_while_is_followed_and_the_speed_returns(monkeypatch):
    model, images, own = segmentor(), torch.randn(1, 3, 64, 64), ConvModule.forward
    fast = accelerate(model)
    before = segment(fast, images)[0]
    with monkeypatch.context() as patch:
        patch.setattr(ConvModule, 'forward', lambda *args: own(*args).clamp(max=0.01))
        assert_close(segment(fast, images)[0], segment(model, images)[0])
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None), taking(never=[BY_TAPS]):
        assert_close(segment(fast, images)[0], before)
    with taking(BY_TAPS):
        assert torch.equal(segment(fast, images)[0], before)


@pytest.mark.parametrize('part', ['fpn', 'rpn', 'upernet'])
@torch.no_grad()
def test_a_layer_that_returns_its_input_never_has_it_overwritten(part):
    model = segmentor()
    if part == 'rpn':
        anchors = dict(type='mmdet.AnchorGenerator', scales=[8], ratios=[1], strides=[4])
        losses = dict(loss_cls=dict(type='mmdet.CrossEntropyLoss'), loss_bbox=dict(type='mmdet.L1Loss'))
        coder = dict(type='mmdet.DeltaXYWHBBoxCoder')
        head = model.neck = RPNHead(24, feat_channels=24, anchor_generator=anchors, bbox_coder=coder, **losses)
        head.rpn_conv = torch.nn.Identity()
    else:
        loss = dict(type='mmseg.CrossEntropyLoss')
        upernet = UPerHead(in_channels=[24] * 4, in_index=[0, 1, 2, 3], channels=24, num_classes=3, loss_decode=loss)
        head = model.neck = FPN([24] * 4, 24, 4) if part == 'fpn' else upernet
        head.lateral_convs[0] = torch.nn.Identity()
    maps = [torch.randn(1, 32 >> level, 32 >> level, 24).permute(0, 3, 1, 2) for level in range(4)]
    before = copy.deepcopy(maps)
    with frozen.freeze(model), taking(PRODUCT):
        head(maps)
    assert all(map(torch.equal, maps, before))


def test_a_samples_logits_do_not_keep_its_batch_in_memory():
    samples = [SegDataSample(metainfo=dict(img_shape=(64, 64), ori_shape=(64, 64))) for _ in range(3)]
    with torch.no_grad():
        found = accelerate(segmentor()).predict(torch.randn(3, 3, 64, 64), samples)[0].seg_logits.data
    assert found.untyped_storage().nbytes() == 4 * found.numel()


@pytest.mark.parametrize('clone', [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_frozen_segmentor_has_its_own_weights(clone):
    model, images = segmentor(), torch.randn(1, 3, 64, 64)
    fast = accelerate(model)
    twin = clone(fast)
    shaken(fast)
    assert_close(segment(twin, images)[0], segment(model, images)[0])


@pytest.mark.parametrize('layout', LAYOUTS)
@given(side=st.integers(1, 7), levels=st.integers(1, 4), count=st.integers(1, 30), channels=st.integers(1, 40))
@torch.no_grad()
def test_the_roi_extractor(layout, side, levels, count, channels):
    strides = [4, 8, 16, 32][:levels]
    layer = dict(type='RoIAlign', output_size=side, sampling_ratio=0)
    extractor = SingleRoIExtractor(layer, channels, strides, finest_scale=10)
    maps = [torch.randn(2, channels, 128 // stride, 160 // stride) for stride in strides]
    rois = torch.cat([torch.arange(count)[:, None] % 2, random_boxes(count, 160)], 1)
    with taking(ROI_ALIGN):
        found = boxes.frozen_methods(extractor, layout)['forward'](maps, rois)
    assert_close(found, extractor(maps, rois))
    assert found.is_contiguous(memory_format=layout)


@pytest.mark.parametrize(('size', 'outputs'), [((24, 40), 6), ((8, 8), 4), ((25, 40), 5)])
@torch.no_grad()
def test_the_fpn(size, outputs):
    neck = shaken(FPN([3] * 4, 5, outputs))
    maps = [torch.randn(2, 3, -(-size[0] >> level), size[1] >> level) for level in range(4)]
    with taking(never=[boxes.IN_PLACE]) if size[0] % 2 else taking(boxes.IN_PLACE):
        assert_close(boxes.frozen_methods(neck, torch.channels_last)['forward'](maps), neck(maps))


@pytest.mark.parametrize('options', [dict(add_extra_convs='on_input'), dict(upsample_cfg=dict(mode='bilinear'))])
@torch.no_grad()
def test_an_unusual_fpn(options):
    model, maps = segmentor(), [torch.randn(1, 3, 16 >> level, 16 >> level) for level in range(4)]
    model.neck = shaken(FPN([3] * 4, 5, 5, **options))
    assert_close(accelerate(model).neck(maps), model.neck(maps))


@given(count=st.integers(1, 40), is_agnostic=st.booleans(), threshold=st.sampled_from([0, 0.3, 0.5]))
@torch.no_grad()
def test_the_mask_head(each_build, count, is_agnostic, threshold):
    loss = dict(type='mmdet.CrossEntropyLoss', use_mask=True)
    head = shaken(FCNMaskHead(1, in_channels=8, num_classes=3, class_agnostic=is_agnostic, loss_mask=loss))
    fast, x = masks.frozen_methods(head, torch.channels_last), torch.randn(count, 8, 14, 9)
    with taking(masks.LOGITS):
        assert_close(fast['forward'](x), predicted := head(x))
    meta, settings = dict(scale_factor=(1.5, 0.8), ori_shape=(70, 90)), ConfigDict(mask_thr_binary=threshold)
    places, labels = random_boxes(count, 100).repeat(2, 1, 1), torch.randint(3, (count,))
    with taking(masks.PASTED):
        found = fast['_predict_by_feat_single'](predicted, places[0], labels, meta, settings, True)
    is_seen = ((places[1, :, 2:] > 0) & (places[1, :, :2] < torch.tensor([135, 56]))).all(1)  # mmdet fails on others
    if is_seen.any():
        seen = places[1, is_seen]
        wanted = head._predict_by_feat_single(predicted[is_seen], seen, labels[is_seen], meta, settings, True)
        assert (found[is_seen] != wanted).sum() <= 1 and torch.equal(places[0, is_seen], seen)


@pytest.mark.parametrize(('width', 'threshold', 'rescale'), [(0, 0.5, True), (9, -1, True), (9, 0.5, False)])
@torch.no_grad()
def test_mmdet_pastes_the_unusual_masks(width, threshold, rescale):
    head = FCNMaskHead(0, num_classes=1, loss_mask=dict(type='mmdet.CrossEntropyLoss', use_mask=True))
    meta, settings = dict(scale_factor=(2, 2), ori_shape=(20, 20)), ConfigDict(mask_thr_binary=threshold)
    predicted, labels = torch.randn(1, 1, 4, 4), torch.tensor([0])
    methods = masks.frozen_methods(head, torch.channels_last)['_predict_by_feat_single'], head._predict_by_feat_single
    with taking(never=[masks.PASTED]):
        results = [
            paste(predicted, torch.tensor([[3.0, 3, 3 + width, 12]]), labels, meta, settings, rescale)
            for paste in methods
        ]
    assert torch.equal(*results)
