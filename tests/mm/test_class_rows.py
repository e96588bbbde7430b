"""Loading a trained model into one of other classes, judged by what the two models then compute."""

import pytest
import torch
from helpers import assert_close, shaken
from toolbox import small_config

from mmgvt.errors import InputError
from mmgvt.mm.class_rows import load_matching_classes
from mmgvt.mm.config import load_config
from mmgvt.mm.config_nodes import dicts_in
from mmgvt.mm.model import build_model

pytestmark = pytest.mark.integration
OLD, NEW = ['cat', 'dog', 'Traffic light', 'bus'], ['traffic light', 'yak', 'cat']
KEPT, ORIGINS = [0, 2], [2, 0]


def model_of(kind, classes, folder, **settings):
    cfg = load_config(small_config(kind.replace('retina', 'detector'), folder, **settings))
    if kind == 'retina':
        head = dict(type='RetinaHead', num_classes=1, in_channels=16, feat_channels=16, stacked_convs=1)
        cfg.model = dict(type='RetinaNet', backbone=cfg.model.backbone, neck=cfg.model.neck, bbox_head=head)
    for node in dicts_in(cfg):
        node.update({'num_classes': len(classes)} if 'num_classes' in node else {})
    return shaken(build_model(cfg)).eval()


@torch.no_grad()
def outputs(kind, model, count):
    """Returns tensors whose second axis is the classes', and tensors that belong to no class."""
    torch.manual_seed(1)
    maps = model.extract_feat(torch.randn(2, 3, 64, 64))
    if kind == 'classifier':
        return [model.head(maps)], []
    if kind == 'segmentor':
        return [model.decode_head(maps), model.auxiliary_head(maps)], []
    if kind == 'retina':
        scores, boxes = model.bbox_head(maps)
        return [scores[0].unflatten(1, (-1, count)).transpose(1, 2)], boxes
    by_class, shared = [], [model.rpn_head(maps)[0][0]]
    stages = [model.roi_head.bbox_head], [model.roi_head.mask_head]
    for box_head, mask_head in zip(*(each[0] if kind == 'cascade' else each for each in stages)):
        scores, boxes = box_head(torch.randn(2, 16, 7, 7))
        by_class += [scores[:, :-1], boxes.view(2, count, 4), mask_head(torch.randn(2, 16, 14, 14))]
        shared.append(scores[:, -1])
    return by_class, shared


@pytest.mark.parametrize('kind', ['detector', 'cascade', 'retina', 'segmentor', 'classifier'])
def test_namesakes_compute_what_they_did_and_other_classes_start_fresh(kind, tmp_path):
    trained, model = model_of(kind, OLD, tmp_path), model_of(kind, NEW, tmp_path)
    line = load_matching_classes(model, trained.state_dict(), OLD, NEW)
    assert "2 of 3 classes keep their trained rows: 'traffic light', 'cat'. 1 start fresh: 'yak'." in line
    (before, shared_before), (after, shared_after) = outputs(kind, trained, 4), outputs(kind, model, 3)
    for old, new in zip(before, after):
        assert_close(new[:, KEPT], old[:, ORIGINS])
        assert not any(torch.allclose(new[:, 1], old[:, label]) for label in range(4))
    for old, new in zip(shared_before, shared_after):
        assert_close(new, old)


def test_heads_load_without_a_backbone_and_an_unused_mask_head_is_left_out(tmp_path):
    state = model_of('detector', OLD, tmp_path).state_dict()
    heads = {key: tensor for key, tensor in state.items() if not key.startswith('backbone.')}
    model = model_of('detector', NEW, tmp_path, model__roi_head__mask_head=None)
    stem = model.backbone.stem.conv1.weight.clone()
    assert 'roi_head.mask_head is left out' in load_matching_classes(model, heads, OLD, NEW)
    assert model.backbone.stem.conv1.weight.equal(stem)
    assert model.rpn_head.rpn_cls.weight.equal(state['rpn_head.rpn_cls.weight'])


@pytest.mark.parametrize(
    'settings, named',
    [
        (dict(model__roi_head__mask_head=None), 'Missing: roi_head.mask_head'),
        (dict(model__roi_head__mask_head__num_convs=5), 'Unexpected: roi_head.mask_head.convs.4'),
        (dict(model__rpn_head__feat_channels=8), 'Wrong shape: rpn_head.rpn_conv'),
        (dict(model__roi_head__bbox_head__reg_class_agnostic=True), 'roi_head.bbox_head.fc_reg.weight has the shape'),
    ],
)
def test_any_other_misfit_is_refused_by_name_and_changes_nothing(tmp_path, settings, named):
    state, model = model_of('detector', OLD, tmp_path, **settings).state_dict(), model_of('detector', NEW, tmp_path)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(InputError, match=named):
        load_matching_classes(model, state, OLD, NEW)
    assert all(tensor.equal(before[key]) for key, tensor in model.state_dict().items())
