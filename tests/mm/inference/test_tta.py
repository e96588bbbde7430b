import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_close
from mmengine import load
from mmengine.structures import InstanceData
from PIL import Image, ImageOps
from toolbox import metrics, mmgvt

from mmgvt.mm.config import load_config, save_config
from mmgvt.mm.inference.tta import MaskTTAModel

pytestmark = pytest.mark.integration


def detections(tmp_path, model, *flags, flips=None, root=None):
    cfg = load_config(model[0])
    if flips:
        sizes, both, pack = cfg.tta_pipeline[1]['transforms']
        cfg.tta_pipeline[1]['transforms'] = [sizes[1:2], [both[flip] for flip in flips], pack]
    cfg.test_dataloader.dataset.data_root = str(root or cfg.test_dataloader.dataset.data_root)
    save_config(cfg, tmp_path / 'tta.py')
    assert (
        mmgvt('test', tmp_path / 'tta.py', model[1], '--work-dir', tmp_path, '--out', tmp_path / 'o.pkl', *flags) == 0
    )
    from pycocotools.mask import decode

    found = [sample['pred_instances'] for sample in load(tmp_path / 'o.pkl')]
    assert all(len(image['scores']) for image in found)
    return [{**image, 'masks': decode(image['masks'])} for image in found]


@pytest.mark.parametrize('kind', ['detector', 'cascade'])
def test_one_identity_view_equals_the_plain_test(tmp_path, trained, kind):
    views = detections(tmp_path, trained(kind), '--tta', flips=[0])
    for viewed, plain in zip(views, detections(tmp_path, trained(kind))):
        assert all(np.array_equal(viewed[key], plain[key]) for key in ('bboxes', 'scores', 'labels', 'masks'))


@pytest.mark.parametrize('kind', ['detector', 'cascade'])
def test_a_flipped_view_is_put_back(tmp_path, trained, shapes, kind):
    """It must equal the plain test on mirrored files, mirrored by hand."""
    mirrored = shutil.copytree(shapes[0], tmp_path / 'mirrored')
    for path in (mirrored / 'val2017').iterdir():
        ImageOps.mirror(Image.open(path)).save(path, 'PNG')
    views = detections(tmp_path, trained(kind), '--tta', flips=[1])
    for viewed, plain in zip(views, detections(tmp_path, trained(kind), root=mirrored)):
        left, top, right, bottom = plain['bboxes'].T
        assert_close(viewed['bboxes'], torch.stack([64 - right, top, 64 - left, bottom], 1), 1e-2)
        assert (viewed['masks'] != plain['masks'][:, ::-1]).sum() < 0.02 * plain['masks'].sum()


@pytest.mark.parametrize('kind', ['detector', 'cascade', 'segmentor', 'classifier'])
def test_every_scale_and_flip(tmp_path, trained, kind):
    assert mmgvt('test', *trained(kind), '--tta', '--work-dir', tmp_path) == 0
    assert dict(segmentor='mIoU', classifier='accuracy/top1').get(kind, 'coco/segm_mAP') in metrics(tmp_path)


def view(*objects):
    masks = torch.zeros(len(objects), 20, 20, dtype=torch.bool)
    for mask, ((left, top, right, bottom), _, _) in zip(masks, objects):
        mask[top:bottom, left:right] = True
    boxes, scores, labels = map(torch.tensor, zip(*objects))
    return InstanceData(bboxes=boxes.float(), scores=scores, labels=labels, masks=masks)


def test_views_vote_by_score():
    first = view(((0, 0, 10, 10), 0.9, 0), ((12, 12, 18, 18), 0.8, 0))
    second = view(((2, 0, 12, 10), 0.3, 0), ((0, 0, 10, 10), 0.4, 1))
    module = torch.nn.Identity()
    module.test_step = None
    merged = MaskTTAModel(module).merge([first, second])
    assert merged.labels.tolist() == [0, 0, 1]
    assert_close(merged.scores, torch.tensor([0.6, 0.4, 0.2]))
    assert_close(merged.bboxes[0], torch.tensor([0.5, 0, 10.5, 10]))
    assert torch.equal(merged.masks, torch.stack([*first.masks, second.masks[1]]))


def test_autocast_does_not_round_the_merged_boxes():
    boxes = torch.tensor([[1001.25, 703.5, 1203.25, 901.5]])
    views = [InstanceData(bboxes=boxes + shift, scores=torch.ones(1), labels=torch.tensor([0])) for shift in (0, 1)]
    with torch.autocast('cpu', torch.bfloat16):
        merged = MaskTTAModel.merge(SimpleNamespace(iou_threshold=0.5, max_per_img=9), views)
    assert torch.equal(merged.bboxes, boxes + 0.5)
