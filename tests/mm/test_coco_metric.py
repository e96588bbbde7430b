"""GVTCocoMetric against pycocotools, through mmdet's own CocoMetric, on random datasets."""

import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdet.evaluation import CocoMetric
from mmengine.registry import METRICS
from pycocotools import mask as rle
from pycocotools.cocoeval import COCOeval

from mmgvt.mm import coco_evaluation, coco_metric

pytestmark = pytest.mark.integration

HEIGHT, WIDTH = 112, 128  # room for small, medium and large objects
KINDS = ['bbox', 'segm', 'proposal']


def random_box(rng):
    """Lies on a coarse grid, so that IoUs tie and fall on thresholds, and areas on the limits of their ranges."""
    width, height = rng.choice([8, 16, 32, 32, 48, 96, 96, 104], 2)
    return [8 * rng.integers((WIDTH - width) // 8 + 1), 8 * rng.integers((HEIGHT - height) // 8 + 1), width, height]


def box_mask(x, y, width, height):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[max(0, int(y)) : max(0, int(y + height)), max(0, int(x)) : max(0, int(x + width))] = True
    return mask


def random_object(rng):
    x, y, width, height = box = [int(value) for value in random_box(rng)]
    mask, is_crowd = box_mask(*box), rng.random() < 0.15
    edges = np.flatnonzero(np.diff(mask.ravel('F'), prepend=False))
    shapes = [
        dict(size=[HEIGHT, WIDTH], counts=np.diff([0, *edges, mask.size]).tolist()),
        dict(size=[HEIGHT, WIDTH], counts=rle.encode(np.asfortranarray(mask, np.uint8))['counts'].decode()),
        [(np.array([x, y, x + width, y, x + width, y + height, x, y + height]) + rng.normal(0, 1, 8)).tolist()],
        [[x, y, x + width, y, x, y + height], [x + width, y, x + width, y + height, x + 2, y + height]],
    ]
    area = width * height * rng.choice([1, 0.7])
    return dict(bbox=box, area=area, iscrowd=int(is_crowd), segmentation=shapes[rng.integers(4)], ignore=x == 8)


def random_sample(rng, image_id, objects, category_ids, count):
    """Returns a model's output for an image: near copies of its objects, and strays. Many scores are equal."""
    boxes, labels = np.zeros((count, 4)), rng.integers(len(category_ids), size=count)
    for index in range(count):
        boxes[index] = random_box(rng)
        if objects and rng.random() < 0.7:
            source = objects[rng.integers(len(objects))]
            boxes[index] = source['bbox'] + rng.choice([0, 0, 0, 0, 0, 8, -8, 1.3], 4)
            if source['category_id'] in category_ids and rng.random() < 0.8:
                labels[index] = category_ids.index(source['category_id'])
    found = dict(
        bboxes=torch.tensor(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), dtype=torch.float32),
        labels=torch.tensor(labels),
        scores=torch.tensor(rng.integers(8, size=count) / 7, dtype=torch.float32),
        masks=torch.tensor(np.array([box_mask(*box) for box in boxes], bool).reshape(count, HEIGHT, WIDTH)),
    )
    if image_id % 2:
        found['mask_scores'] = torch.tensor(rng.random(count))
    return dict(img_id=image_id, ori_shape=(HEIGHT, WIDTH), pred_instances=found)


def random_case(seed, sorted_categories=True):
    """Ids have gaps. One class has no objects, one category is unknown to the model, and one image was not seen."""
    rng = np.random.default_rng(seed)
    image_ids, category_ids = rng.permutation(20)[:6].tolist(), rng.permutation(9)[:5].tolist()
    unknown, *category_ids = category_ids
    labelled = [unknown, *category_ids[1:]]
    category_ids = sorted(category_ids, reverse=not sorted_categories)
    annotations = [
        dict(
            random_object(rng),
            id=int(key) + 1,
            image_id=int(rng.choice(image_ids[1:])),
            category_id=int(rng.choice(labelled)),
        )
        for key in rng.permutation(99)[:30]
    ]
    samples = [
        random_sample(rng, key, [each for each in annotations if each['image_id'] == key], category_ids, count)
        for key, count in zip(image_ids, rng.permutation([0, 1, 10, 25, 25]))
    ]
    document = dict(
        info={},
        images=[dict(id=key, height=HEIGHT, width=WIDTH, license='any', date_captured=0) for key in image_ids],
        categories=[dict(id=key, name=f'class{key}', supercategory=None) for key in [*category_ids, unknown]],
        annotations=annotations,
    )
    return SimpleNamespace(document=document, samples=samples, classes=[f'class{key}' for key in category_ids])


def build(**settings):
    return METRICS.build(dict(type='GVTCocoMetric', **settings))


@pytest.fixture
def score(tmp_path, monkeypatch):
    """Returns a function that runs a metric. It gives the scores, pycocotools' summaries, and how often hotcoco ran."""
    summarize, fast_curves, summaries, fast_calls = COCOeval.summarize, coco_evaluation.fast_curves, [], []
    monkeypatch.setattr(COCOeval, 'summarize', lambda self: (summarize(self), summaries.append(self)))
    monkeypatch.setattr(coco_evaluation, 'fast_curves', lambda *args: fast_calls.append(1) or fast_curves(*args))

    def run(builder, case, **settings):
        summaries.clear(), fast_calls.clear()
        (tmp_path / 'labels.json').write_text(json.dumps(case.document))
        metric = builder(**{'ann_file': str(tmp_path / 'labels.json'), 'metric': KINDS, **settings})
        metric.dataset_meta = dict(classes=case.classes)
        metric.process({}, case.samples)
        scores = metric.evaluate(len(case.samples))
        return SimpleNamespace(scores=scores, summaries=summaries[:], fast_calls=len(fast_calls), metric=metric)

    return run


def assert_same(found, wanted):
    """Compares the scores, and every bit of the curves behind them."""
    np.testing.assert_equal(found.scores, dict(wanted.scores))
    assert len(found.summaries) == len(wanted.summaries)
    for evaluation, reference in zip(found.summaries, wanted.summaries):
        np.testing.assert_array_equal(evaluation.stats, reference.stats)
        for key in 'precision', 'recall':
            np.testing.assert_array_equal(evaluation.eval[key], reference.eval[key])


SETTINGS = [
    {},
    dict(proposal_nums=(1, 3, 7), metric_items=['mAP', 'mAP_50', 'AR@100', 'AR_m@1000']),
    dict(proposal_nums=(100, 2, 5, 300), iou_thrs=np.array([0.75, 0.1, 0.5, 1])),
    dict(iou_thrs=np.array([0.5])),
    dict(iou_thrs=np.array([0.0, 1 / 3])),
    dict(metric='bbox', classwise=True),
    dict(metric='segm', classwise=True),
]


@pytest.mark.parametrize('seed', range(2 * len(SETTINGS)))
def test_hotcoco_gives_the_bits_of_pycocotools(score, seed):
    settings = SETTINGS[seed % len(SETTINGS)]
    case = random_case(seed, sorted_categories='classwise' in settings or seed < len(SETTINGS))
    found = score(build, case, **settings)
    assert_same(found, score(CocoMetric, case, **settings))
    assert found.fast_calls == len(found.summaries) > 0 and found.summaries[0].eval['precision'].max() > 0


def test_a_second_validation_scores_the_same(score):
    found = score(build, case := random_case(0))
    found.metric.process({}, case.samples)
    assert found.metric.evaluate(len(case.samples)) == found.scores


def test_the_labels_may_come_from_the_dataset(score):
    case = random_case(1)
    for sample in case.samples:
        sample['instances'] = [
            dict(bbox=[x, y, x + w, y + h], bbox_label=x % 3, ignore_flag=each['iscrowd'], mask=each['segmentation'])
            for each in case.document['annotations']
            for x, y, w, h in [each['bbox']]
            if each['image_id'] == sample['img_id']
        ]
    found = score(build, case, ann_file=None)
    assert_same(found, score(CocoMetric, case, ann_file=None))
    assert found.fast_calls == 3


def test_proposal_fast_stays_with_mmdet(score):
    case, kinds = random_case(1), ['proposal_fast', 'bbox']
    case.samples = [max(case.samples[1:], key=lambda each: len(each['pred_instances']['labels']))]
    # mmdet's recall fails on images with unequal numbers of objects, from NumPy 1.24 on.
    case.document['images'] = [each for each in case.document['images'] if each['id'] == case.samples[0]['img_id']]
    found = score(build, case, metric=kinds)
    assert_same(found, score(CocoMetric, case, metric=kinds))
    assert found.fast_calls == 1 and found.scores['coco/AR@100'] > 0


@pytest.mark.parametrize('iou_thrs', [None, [0.5]])
def test_each_class_gets_its_own_box_and_mask_ap(score, iou_thrs):
    case = random_case(2, sorted_categories=False)
    found = score(build, case, classwise=True, iou_thrs=iou_thrs).scores
    references = score(CocoMetric, case, iou_thrs=iou_thrs and np.array(iou_thrs)).summaries
    for suffix, reference in zip(['', '_segm'], references):
        for index, key in enumerate(reference.params.catIds):
            wanted = round(reference.eval['precision'][:, :, index, 0, -1].mean(), 3)
            np.testing.assert_equal(found[f'coco/class{key}{suffix}_precision'], np.nan if wanted < 0 else wanted)


@pytest.mark.parametrize('max_dets', [3, 100, 140])
def test_every_ap_counts_max_dets(score, max_dets):
    case, rng = random_case(3), np.random.default_rng(0)
    image_id, category_id = case.samples[0]['img_id'], case.document['categories'][0]['id']
    objects = [dict(random_object(rng), id=100 + n, image_id=image_id, category_id=category_id) for n in range(20)]
    case.document['annotations'] += objects
    case.samples[0] = random_sample(rng, image_id, objects, [category_id], 150)
    found = score(build, case, metric=KINDS[:2], max_dets=max_dets)
    wanted = score(CocoMetric, case, metric=KINDS[:2], proposal_nums=(1, 100 if max_dets >= 100 else 2, max_dets))
    for kind, evaluation, reference in zip(KINDS, found.summaries, wanted.summaries):
        precision = reference.eval['precision'][..., 0, -1]
        np.testing.assert_array_equal(evaluation.eval['precision'][..., 0, -1], precision)
        assert (precision != reference.eval['precision'][..., 0, 1]).any() == (max_dets != 100)  # the cap matters
        wanted.scores[f'coco/{kind}_mAP'] = round(precision[precision > -1].mean(), 3)
    assert wanted.scores.items() <= found.scores.items() and found.fast_calls == 2


def test_finding_nothing_scores_zero_and_writes_the_files(score, tmp_path):
    case = random_case(4)
    case.samples = [random_sample(np.random.default_rng(0), each['img_id'], [], [1], 0) for each in case.samples]
    found = score(build, case, outfile_prefix=str(tmp_path / 'found'))
    assert set(found.scores.values()) == {0} and set(found.scores) == set(score(CocoMetric, random_case(4)).scores)
    assert (tmp_path / 'found.segm.json').read_text() == '[]'


@pytest.mark.parametrize('format_only', [False, True])
def test_it_writes_the_files_of_mmdet(score, tmp_path, format_only):
    case = random_case(5, sorted_categories=False)
    runs = [
        score(builder, case, outfile_prefix=str(tmp_path / name), format_only=format_only)
        for builder, name in [(build, 'found'), (CocoMetric, 'wanted')]
    ]
    assert_same(*runs)
    for kind in KINDS[:2]:
        assert (tmp_path / f'found.{kind}.json').read_text() == (tmp_path / f'wanted.{kind}.json').read_text()


def name_the_images(case):
    for entries, key in (
        (case.document['images'], 'id'),
        (case.document['annotations'], 'image_id'),
        (case.samples, 'img_id'),
    ):
        for entry in entries:
            entry[key] = f'image{entry[key]}'


def number_from_zero(case):
    for number, entry in enumerate(case.document['annotations']):
        entry['id'] = number


def diverge(case):
    for found in (sample['pred_instances'] for sample in case.samples):
        found['bboxes'][::3, 0] = found['scores'][1::5] = found.get('mask_scores', found['scores'])[1::5] = np.nan


def remove_the_labels(case):
    case.document['annotations'] = []


def crop_the_masks(case):
    for found in (sample['pred_instances'] for sample in case.samples[::2]):
        found['masks'] = found['masks'][:, 1:]


def repeat_an_image(case):
    case.samples += case.samples[1:3]


@pytest.mark.parametrize(
    ('change', 'fast_calls'),
    [
        (name_the_images, 0),
        (number_from_zero, 0),
        (diverge, 0),
        (remove_the_labels, 3),
        (crop_the_masks, 3),
        (repeat_an_image, 3),
    ],
)
def test_odd_data_scores_as_in_mmdet(score, change, fast_calls):
    change(case := random_case(6))
    found = score(build, case)
    assert_same(found, score(CocoMetric, case))
    assert found.fast_calls == fast_calls


def test_without_hotcoco_it_scores_the_same_and_says_why_it_is_slower(score, monkeypatch):
    logged = []
    monkeypatch.setattr(coco_evaluation, 'fast_evaluator', lambda: None)
    monkeypatch.setattr(coco_metric, 'print_log', lambda text, _: logged.append(text))
    found = score(build, case := random_case(7, sorted_categories=False))
    assert_same(found, score(CocoMetric, case))
    assert not found.fast_calls and 'hotcoco 1.3 or later is not installed' in logged[0]


def test_it_warns_of_the_annotation_that_pycocotools_cannot_match(score, monkeypatch):
    logged = []
    monkeypatch.setattr(coco_metric, 'print_log', lambda text, _, level=logging.INFO: logged.append((level, text)))
    number_from_zero(case := random_case(6))
    score(build, case, metric='bbox')
    assert ['annotation of id 0' in text for level, text in logged if level == logging.WARNING] == [True]


def test_mistakes_are_named(score):
    case = random_case(8)
    with pytest.raises(KeyError, match="'AP50', which is not one of mAP, "):
        build(metric_items=['AP50'])
    for sample in case.samples:
        del sample['pred_instances']['masks']
    with pytest.raises(KeyError, match='predicts no masks'):
        score(build, case)
    case.samples = [dict(sample, img_id=99) for sample in case.samples]
    with pytest.raises(ValueError, match='no image with the id 99'):
        score(build, case)


@pytest.mark.parametrize('shape', [(1, 1), (1, 9), (9, 1), (37, 70)])
def test_masks_are_encoded_as_by_pycocotools(shape):
    noise = np.random.default_rng(0).random(shape)
    for mask in noise < 0, noise < 1, noise < 0.5, (noise < 0.1).T, (noise < 0.9)[::-1, ::2]:
        assert coco_evaluation.encode_mask(mask) == rle.encode(np.asfortranarray(mask, np.uint8))
