"""Many objects in an image, small objects in a large one, and many classes over a large one."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exports import Scene, Thing, coco, decode_mask, save
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.registry import METRICS
from mmengine.structures import BaseDataElement, InstanceData
from toolbox import metrics, mmgvt, small_config

from mmgvt.data.io import rle
from mmgvt.mm import coco_metric
from mmgvt.mm.config import load_config
from mmgvt.mm.datasets import LoadColourWindow
from mmgvt.mm.tasks.chunked_argmax import resized_argmax
from mmgvt.mm.tiles.cache import PixelCache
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


def test_a_crowded_image_raises_the_caps_and_a_perfect_detector_scores_one(tmp_path, capsys, monkeypatch):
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
    logged = []
    monkeypatch.setattr(coco_metric, 'print_log', lambda text, _: logged.append(text))
    assert metric.evaluate(1)['coco/bbox_mAP'] == 1
    assert {line[-5:] for line in logged[0].splitlines() if '(AP)' in line and 'all |' in line} == {'1.000'}


def test_small_objects_are_trained_tested_and_predicted_in_tiles(tmp_path, capsys):
    things = [Thing('speck', (30 + 90 * place, 40 + 50 * place, 12, 12)) for place in range(4)]
    data, work = write(tmp_path / 'data', (400, 300), things), tmp_path / 'run'
    assert mmgvt('train', small_config('detector', tmp_path), '--data', data, '--epochs', 1, '--work-dir', work) == 0
    assert 'from 12 to 4.0 pixels' in capsys.readouterr().err
    model = work / 'detector.py', work / 'epoch_1.pth'
    assert load_config(model[0]).model.tiles.window == 100 and load_config(model[0]).model.tiles.whole_image
    assert mmgvt('test', *model, '--show-dir', tmp_path / 'shown') == 0 and 'coco/segm_mAP' in metrics(work)
    assert mmgvt('test', *model, '--tta') == 2
    assert mmgvt('train', model[0], '--data', data, '--resume') == 0  # on the same schedule
    assert mmgvt('predict', *model, data / 'val2017', '--out', tmp_path / 'out', '--score-thr', 0) == 0
    objects = json.loads((tmp_path / 'out/2.png.json').read_text())['objects']
    assert max(each['box_xyxy'][2] for each in objects) > 200 and objects[0]['mask']['size'] == [300, 400]
    assert mmgvt('publish', model[1], tmp_path / 'model.safetensors') == 0
    assert load_config(tmp_path / 'model.safetensors').model == load_config(model[0]).model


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


def predict_bright(image, **tiles):
    """Returns the boxes that a perfect detector of tiles finds in (H, W) booleans, and the sum of their masks."""
    model, sample = _tiled_class(SeesSquares)(), dict(img_shape=image.shape, ori_shape=image.shape)
    model.tiles = dict(window=48, overlap=16, size=48, max_per_img=999, **tiles)
    found = model.predict(torch.tensor(image).float()[None, None], [BaseDataElement(metainfo=sample)])[0].pred_instances
    painted = sum(rle.decode(dict(x, counts=x['counts'].decode())).astype(int) for x in found.masks)
    return np.array(sorted(found.bboxes.tolist())), painted


@settings(max_examples=15)
@given(st.integers(14, 230), st.integers(14, 200), st.integers(0, 29), st.integers(0, 29), st.booleans())
def test_an_object_of_any_size_is_found_once(width, height, left, top, whole_image):
    image, boxes = np.zeros((240, 420), bool), [[left, top, left + width, top + height], [400, 100, 409, 110]]
    boxes.insert(1, [left + width + 25, top, left + width + 125, top + 60])  # a neighbour, which must stay apart
    for x0, y0, x1, y1 in boxes:
        image[y0:y1, x0:x1] = True
    found, painted = predict_bright(image, whole_image=whole_image)
    if whole_image:  # a pixel of the shrunk image spans 9
        assert found.shape == (3, 4) and np.abs(found - boxes).max() <= 9 and (painted != image).mean() < 0.04
    else:
        assert found.tolist() == boxes and (painted == image).all()


def test_the_whole_image_shows_what_no_tile_can(monkeypatch):
    """This detector knows only whole objects, as one of round things or of faces would."""
    predict, image = SeesSquares.predict, np.zeros((400, 500), bool)
    image[100:300, 150:400] = image[20:30, 20:30] = True

    def only_whole(self, images, samples, rescale):
        for each in predict(self, images, samples, rescale):
            boxes, corner = each.pred_instances.bboxes, torch.tensor(each.ori_shape[::-1])
            each.pred_instances = each.pred_instances[((boxes[:, :2] > 0) & (boxes[:, 2:] < corner)).all(1)]
        return samples

    monkeypatch.setattr(SeesSquares, 'predict', only_whole)
    assert len(predict_bright(image)[0]) == 1
    assert np.abs(predict_bright(image, whole_image=True)[0] - [[20, 20, 30, 30], [150, 100, 400, 300]]).max() <= 6


@pytest.mark.parametrize('as_polygon', [True, False])
def test_training_sees_a_large_object_whole_and_decodes_its_image_once(tmp_path, monkeypatch, as_polygon):
    np.random.seed(0)
    things = Thing('house', (80, 40, 200, 120)), Thing('car', (340, 200, 6, 6))
    instances = [
        dict(bbox=[x, y, x + w, y + h], ignore_flag=0, name=thing.name, mask=[thing.outline])
        for thing in things
        for x, y, w, h in [thing.box]
    ]
    if not as_polygon:
        instances[0]['mask'] = rle.encode(things[0].pixels((400, 240)), 0, 0, (400, 240))
    path = save(tmp_path / 'a.png', things[0].pixels((400, 240)).astype(np.uint8) * 255)
    load, step, reads = LoadColourWindow(), RandomTile(40, 10, 40, whole_image=True), []
    monkeypatch.setattr(load, 'read', lambda image, read=load.read: reads.append(image) or read(image))
    tiles = [load(step(dict(img_path=path, width=400, height=240, instances=instances))) for _ in range(60)]
    whole = [tile for tile in tiles if tile['img_shape'] == (24, 40)]
    assert len(reads) == 1 and 2 < len(whole) < 20
    for tile in whole:
        (house,) = tile['instances']
        assert house['bbox'] == pytest.approx([8, 4, 28, 16])
        assert (decode_mask(house['mask'], (40, 24)) != (tile['img'][..., 0] > 127)).mean() < 0.02
    folder = step.cache.folder
    assert any(folder.iterdir())
    del step
    assert not folder.exists()


def test_a_full_disk_only_slows_the_tiles(tmp_path, monkeypatch):
    cache, pixels = PixelCache(), np.arange(8 * 8 * 6, dtype=np.float32).reshape(8, 8, 6)
    monkeypatch.setattr('shutil.disk_usage', lambda _: SimpleNamespace(free=0))
    with pytest.warns(UserWarning, match='TMPDIR'):
        shrunk = cache.load(tmp_path, lambda _: pixels, [(8, 8), (4, 4)], 1)
    assert np.allclose(shrunk, pixels.reshape(4, 2, 4, 2, 6).mean((1, 3))) and not cache.folder.exists()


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
