"""report.html, its figures and its drawings."""

import json
import shutil
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import BaseDataElement, PixelData
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from toolbox import mmgvt, small_config

from mmgvt.data.io import rle
from mmgvt.data.validate.geometry import decode_mask
from mmgvt.mm.tasks.segmentation import Segmentation
from mmgvt.utils import files
from mmgvt.viz.drawing import Mark, decode_cropped, draw_objects
from mmgvt.viz.report.accumulators import DetectionMatches
from mmgvt.viz.report.gallery import Example, Gallery
from mmgvt.viz.report.history import History, Validation
from mmgvt.viz.report.page import render


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.sources = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ('src', 'href')]

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.mark.integration
@pytest.mark.parametrize(('kind', 'title'), [('detector', 'Mask AP'), ('segmentor', 'IoU'), ('classifier', 'Recall')])
def test_each_task_gets_a_whole_offline_page(trained, kind, title):
    run = trained(kind)[0].parent
    page = Page(run / 'report.html')
    assert 'incomplete' not in min(run.glob('*/*.log')).read_text()
    assert {'Training loss', 'Validation', title, 'The best validation images'} <= set(page.texts)
    assert len(page.sources) >= 6 and all(source.startswith('data:image/jpeg') for source in page.sources)
    history = json.loads((run / 'history.json').read_text())
    if kind == 'segmentor':
        reported = np.mean([row[2] for row in history['details']['rows']])
        assert reported == pytest.approx(history['validations'][-1][1]['mIoU'], abs=0.01)


@pytest.mark.integration
def test_names_stay_text_and_a_users_report_is_kept(tmp_path, data):
    name, root = '<script>{{ 1 }}&é"', shutil.copytree(data['classifier'][1], tmp_path / 'data')
    for split in 'train', 'val':
        (root / split / 'dark').rename(root / split / name)
    (run := tmp_path / '<b>run').mkdir()
    (run / 'report.html').write_text('mine')
    assert mmgvt('train', small_config('classifier', tmp_path), '--data', root, '--iters', 1, '--work-dir', run) == 0
    assert (run / 'report.html').read_text() == 'mine'
    page = Page(next(run.glob('report?*.html')))
    assert {name, '<b>run'} <= set(page.texts) and 'script' not in page.tags


@given(seed=st.integers(0, 10_000))
def test_ap50_is_pycocotools(seed):
    random, ranks, objects, detections = np.random.default_rng(seed), [DetectionMatches(), DetectionMatches()], [], []
    for image in range(4):
        labelled = np.column_stack([random.uniform(8, 20, (4, 4)), [0, 1, 0, 1], [0, 0, 0, image % 2]])
        found = labelled[random.integers(0, 4, 6)] + random.normal(0, (2, 2, 2, 2, 0, 0), (6, 6))
        found[:, 5] = random.random(6)
        ranks[image % 2].add(found, labelled)
        for rows, entries, last in (labelled, objects, 'iscrowd'), (found, detections, 'score'):
            entries += [dict(image_id=image, bbox=list(x[:4]), category_id=int(x[4]), **{last: x[5]}) for x in rows]
    truth = COCO()
    annotations = [dict(entry, id=number, area=1) for number, entry in enumerate(objects, 1)]
    images, categories = ([dict(id=number) for number in range(count)] for count in (4, 2))
    truth.dataset = dict(info={}, images=images, annotations=annotations, categories=categories)
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(detections), 'bbox')
    evaluation.evaluate(), evaluation.accumulate()
    ranks[0].merge(ranks[1])
    reported = [row[2] for row in ranks[0].details('ab', {})['rows']]
    assert reported == pytest.approx(100 * evaluation.eval['precision'][0, :, :, 0, -1].mean(0))


@given(qualities=st.lists(st.floats(0, 1), min_size=8, max_size=40))
def test_the_gallery_keeps_both_ends(qualities):
    gallery = Gallery()
    for quality in qualities:
        if gallery.admits(quality):
            gallery.add([Example(quality, '', None, None)])
    assert [example.quality for example in gallery.examples] == sorted(qualities)[:4] + sorted(qualities)[-4:]


@pytest.mark.parametrize('classes', [3, 255, 256, 300])
def test_pixels_are_counted_unless_ignored_or_of_no_class(classes):
    rng, task = np.random.default_rng(0), Segmentation()
    true = rng.choice([0, 2, classes - 1, classes, 255, 65535], (1, 20, 30))
    found = rng.choice([0, 1, classes - 1], true.shape)
    maps = dict(gt_sem_seg=PixelData(data=torch.tensor(true)), pred_sem_seg=PixelData(data=torch.tensor(found)))
    task.update(matrix := task.new_accumulator(None), BaseDataElement(**maps), {}, dict(classes=range(classes)))
    assert matrix.counts == Counter(pair for pair in zip(true.flat, found.flat) if 255 != pair[0] < classes)


def test_objects_of_one_class_differ_in_colour_and_have_an_outline():
    marks = [Mark((x - 5, 25, x + 35, 65), 'a', [[x, 30, x + 30, 30, x + 30, 60, x, 60]]) for x in (10, 60)]
    pixels = np.asarray(draw_objects(Image.new('RGB', (110, 80)), marks)).astype(int)
    assert np.abs(pixels[45, 25] - pixels[45, 75]).sum() > 100
    assert pixels[45, 9:12].sum(1).max() > 2 * pixels[45, 25].sum() > 0 == pixels[45, 7].sum()


@given(seed=st.integers(0, 10_000))
def test_a_cropped_mask_is_the_whole_one(seed):
    random = np.random.default_rng(seed)
    (left, top), (width, height) = random.integers(0, 6, 2), random.integers(1, 6, 2)
    runs = rle.encode(random.random((height, width)) < 0.6, left, top, (10, 10))
    for mask in runs, [[2, 3, 7, 3, 7, 8, 2, 8], [left, top, left + 6, top, left + 6, top + 6, left, top + 6]]:
        (patch, x, y), whole = decode_cropped(mask, (10, 10)), np.zeros((10, 10), bool)
        whole[y : y + patch.shape[0], x : x + patch.shape[1]] = patch
        assert (whole == decode_mask(mask, (10, 10))).all()


def test_a_large_masks_outline_is_as_wide_as_the_boxs_line():
    mask = rle.encode(np.ones((1000, 1000), bool), 100, 100, (1300, 1300))
    red = np.asarray(draw_objects(Image.new('RGB', (1300, 1300)), [Mark((50, 50, 1250, 1250), '', mask)]))[..., 0]
    for across in red[600], red[:, 600]:
        assert np.flatnonzero(across == 255).tolist() == [x + n for x in (50, 100, 1096, 1247) for n in range(4)]
        assert set(across[104:1096]) == {114}


def test_a_change_of_the_validation_set_is_kept_and_shown(tmp_path):
    path, validations = tmp_path / 'history.json', [Validation(1000, {'mIoU': 90.0}), Validation(3000, {'mIoU': 57.0})]
    History(validations=validations, data_changes=[1000, 2000]).write(path)
    assert 'changed at iteration 1,000 and at 2,000, so' in render('run', '', {}, [], History.read(path, 3000))
    assert History.read(path, 1500).data_changes == [1000, 1500]
    files.write_text(path, json.dumps(dict(steps=[], validations=validations, details={})))
    assert 'comparable' not in render('run', '', {}, [], History.read(path, 3000))
