"""Many objects in an image, small objects in a large one, and many classes over a large one."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exports import Scene, Thing, coco, decode_mask, save
from hypothesis import given
from hypothesis import strategies as st
from mmengine.registry import METRICS
from mmengine.structures import BaseDataElement, InstanceData
from toolbox import metrics, mmgvt, small_config

from mmgvt.data.io import rle
from mmgvt.mm.config import load_config
from mmgvt.mm.datasets import LoadColourWindow
from mmgvt.mm.tasks.chunked_argmax import resized_argmax
from mmgvt.mm.tiles.detector import _tiled_class
from mmgvt.mm.tiles.plan import window_starts
from mmgvt.mm.tiles.transforms import RandomTile

pytestmark = pytest.mark.integration


def write(root, size, things):
    scenes = []
    for number, split in enumerate(['train', 'train', 'val']):
        pixels = np.random.default_rng(number).integers(0, 60, (*size[::-1], 3), np.uint8)
        scenes.append(Scene(split, str(number), pixels, things))
    coco(root, scenes, ['speck'])
    return root


def test_a_crowded_image_raises_the_caps_and_a_perfect_detector_scores_one(tmp_path, capsys):
    things = [Thing('speck', (2 + 10 * x, 2 + 10 * y, 8, 8)) for x in range(12) for y in range(12)]
    flags = (
        '--data',
        write(tmp_path / 'data', (124, 124), things),
        '--no-tiles',
        '--iters',
        1,
        '--work-dir',
        tmp_path / 'run',
    )
    assert mmgvt('train', small_config('detector', tmp_path), *flags) == 0
    assert 'up to 144 objects' in capsys.readouterr().err
    cfg = load_config(tmp_path / 'run/detector.py')
    assert cfg.model.test_cfg.rcnn.max_per_img >= 144 and cfg.model.test_cfg.rpn.max_per_img >= 288
    metric = METRICS.build(dict(cfg.test_evaluator, metric='bbox'))
    metric.dataset_meta = dict(classes=['speck'])
    boxes = torch.tensor([[x, y, x + w, y + h] for _, (x, y, w, h) in things]).float()
    found = dict(bboxes=boxes, scores=torch.rand(144), labels=torch.zeros(144).long())
    (image,) = json.loads((tmp_path / 'run/data/val.json').read_text())['images']
    metric.process({}, [dict(pred_instances=found, img_id=image['id'], ori_shape=(124, 124))])
    assert metric.evaluate(1)['coco/bbox_mAP'] == 1


def test_small_objects_are_trained_tested_and_predicted_in_tiles(tmp_path, capsys):
    things = [Thing('speck', (30 + 90 * place, 40 + 50 * place, 12, 12)) for place in range(4)]
    data, work = write(tmp_path / 'data', (400, 300), things), tmp_path / 'run'
    assert mmgvt('train', small_config('detector', tmp_path), '--data', data, '--epochs', 1, '--work-dir', work) == 0
    assert 'from 12 to 4.0 pixels' in capsys.readouterr().err
    model = work / 'detector.py', work / 'epoch_1.pth'
    assert load_config(model[0]).model.tiles.window == 100
    assert mmgvt('test', *model, '--show-dir', tmp_path / 'shown') == 0 and 'coco/segm_mAP' in metrics(work)
    assert mmgvt('test', *model, '--tta') == 2
    assert mmgvt('train', model[0], '--data', data, '--resume') == 0  # on the same schedule
    assert mmgvt('predict', *model, data / 'val2017', '--out', tmp_path / 'out', '--score-thr', 0) == 0
    objects = json.loads((tmp_path / 'out/2.png.json').read_text())['objects']
    assert max(each['box_xyxy'][2] for each in objects) > 200 and objects[0]['mask']['size'] == [300, 400]


class SeesSquares(torch.nn.Module):
    """A perfect detector of whatever is bright, with mmdet's interface."""

    def predict(self, images, samples, rescale):
        from scipy import ndimage

        for image, sample in zip(images, samples):
            height, width = sample.img_shape
            bright = F.interpolate(image[None, :1, :height, :width], sample.ori_shape, mode='bilinear')[0, 0] > 0.5
            numbered, count = ndimage.label(bright)
            boxes = [[x.start, y.start, x.stop, y.stop] for y, x in ndimage.find_objects(numbered)]
            found = InstanceData(bboxes=torch.tensor(boxes).float().view(-1, 4), scores=torch.ones(count))
            found.labels, found.masks = (
                torch.zeros(count).long(),
                torch.from_numpy(numbered == np.arange(1, count + 1)[:, None, None]),
            )
            sample.pred_instances = found
        return samples


@given(st.integers(0, 999), st.integers(30, 200), st.integers(30, 200), st.sampled_from([48, 96]))
def test_tiles_find_each_object_once_and_whole(seed, width, height, size):
    random, image = np.random.default_rng(seed), torch.zeros(1, 3, height, width)
    cells = [(x, y) for x in range(0, width - 15, 15) for y in range(0, height - 15, 15) if random.random() < 0.3]
    boxes = sorted([x + (shift := int(random.integers(4))), y, x + shift + 9, y + 10] for x, y in cells)
    for left, top, right, bottom in boxes:
        image[..., top:bottom, left:right] = 1
    model = _tiled_class(SeesSquares)()
    model.tiles = dict(window=48, overlap=16, size=size, max_per_img=999)
    sample = BaseDataElement(metainfo=dict(img_shape=(height, width), ori_shape=(height, width)))
    found = model.predict(image, [sample])[0].pred_instances
    assert sorted(found.bboxes.tolist()) == boxes
    painted = sum(rle.decode(dict(x, counts=x['counts'].decode())).astype(int) for x in found.masks)
    assert (painted == image[0, 0].numpy()).all()


@given(st.integers(1, 5000), st.integers(16, 900), st.floats(0, 0.5))
def test_windows_cover_an_axis_with_their_overlap(length, window, share):
    places = window_starts(length, window, int(share * window))
    assert places[0] == 0 and places[-1] == max(0, length - window)
    assert all(0 < step <= window - int(share * window) for step in np.diff(places))


@given(st.integers(0, 999), st.booleans())
def test_a_training_tile_keeps_its_labels_on_its_pixels(tmp_path, seed, as_polygon):
    np.random.seed(seed)
    thing = Thing('speck', (50, 30, 20, 24))
    pixels = thing.pixels((120, 90))
    mask = [thing.outline] if as_polygon else rle.encode(pixels, 0, 0, (120, 90))
    instance = dict(bbox=[50, 30, 70, 54], ignore_flag=0, mask=mask)
    path = save(tmp_path / 'a.png', pixels.astype(np.uint8))
    tile = LoadColourWindow()(RandomTile(40)(dict(img_path=path, width=120, height=90, instances=[instance])))
    tile['img'] = tile['img'][..., :1]
    for each in tile['instances']:
        assert np.array_equal(decode_mask(each['mask'], (40, 40)), tile['img'][..., 0])
        left, top, right, bottom = map(int, each['bbox'])
        assert tile['img'][top:bottom, left:right].sum() == tile['img'].sum()
    assert tile['instances'] or tile['img'].sum() < 0.3 * 20 * 24


@given(st.tuples(*[st.integers(1, 40)] * 4), st.booleans())
def test_labels_by_bands_are_those_of_the_resized_logits(monkeypatch, sides, align_corners):
    monkeypatch.setattr('mmgvt.mm.tasks.chunked_argmax._VALUES_AT_ONCE', 500)
    logits = torch.randn(7, *sides[:2])
    resized = F.interpolate(logits[None], sides[2:], mode='bilinear', align_corners=align_corners)[0]
    chosen = resized.gather(0, resized_argmax(logits, sides[2:], align_corners))[0]
    assert (chosen >= resized.amax(0) - 1e-4).all()


def test_scoring_by_bands_gives_mmsegs_scores(trained, tmp_path, monkeypatch):
    assert mmgvt('test', *trained('segmentor'), '--work-dir', tmp_path / 'whole') == 0
    calls = []
    monkeypatch.setattr('mmgvt.mm.tasks.chunked_argmax.MAX_LOGITS', 0)
    monkeypatch.setattr(
        'mmgvt.mm.tasks.chunked_argmax.resized_argmax', lambda *x: calls.append(x) or resized_argmax(*x)
    )
    assert mmgvt('test', *trained('segmentor'), '--work-dir', tmp_path / 'banded') == 0
    assert len(calls) == 3 and metrics(tmp_path / 'banded') == pytest.approx(metrics(tmp_path / 'whole'), abs=0.02)
