"""A field that changes what a label means is understood, or refused."""

import cv2
import exports
import numpy as np
import pytest
from exports import noise, save

from mmgvt.data import check_dataset
from mmgvt.data.validate.geometry import decode_mask

SIZE = 100, 80


def labelled(root, suffix, content, **options):
    """Gives the same labels to a training and a validation image, and returns the index."""
    for seed, split in enumerate(('train', 'val')):
        save(root / f'{split}/a.png', noise(np.random.default_rng(seed), *SIZE))
        save(root / f'{split}/{suffix}', content)
    return check_dataset(root, **options)


def objects(index):
    assert index.problems == []
    return index.splits['train'][0].instances


def coco(*annotations, supercategory='none'):
    entries = [dict(each, image_id=0, category_id=1) for each in annotations]
    category = dict(id=1, name='rod', supercategory=supercategory)
    return dict(images=[dict(id=0, file_name='a.png')], annotations=entries, categories=[category])


def voc(shape):
    return f'<annotation><object><name>rod</name>{shape}</object></annotation>'


@pytest.mark.parametrize('degrees', [30, 90, 200, -45])
def test_a_turned_box_becomes_the_box_around_it(tmp_path, degrees):
    corners = cv2.boxPoints(((50, 40), (50, 8), degrees))
    wanted = [*corners.min(0), *np.ptp(corners, axis=0)]
    turn = f'<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>'
    files = [
        ('coco.json', coco(dict(bbox=[25, 36, 50, 8], attributes=dict(rotation=degrees)))),
        ('a.xml', voc(f'<bndbox><xmin>25</xmin><ymin>36</ymin><xmax>75</xmax><ymax>44</ymax></bndbox>{turn}')),
        (
            'a.xml',
            voc(f'<robndbox><cx>50</cx><cy>40</cy><w>50</w><h>8</h><angle>{np.radians(degrees)}</angle></robndbox>'),
        ),
    ]
    for number, (file, content) in enumerate(files):
        assert objects(labelled(tmp_path / str(number), file, content))[0].box == pytest.approx(wanted, abs=0.02)


@pytest.mark.parametrize(
    ('file', 'content', 'message'),
    [
        ('coco.json', coco(dict(bbox=[25, 36, 50, 8], angle=1.2)), 'have an angle'),
        ('a.txt', '0 .5 .5 .4 .1 1.57', 'no score'),
        ('a.txt', '0 .5 .5 .2 .2 .45 .45 .55 .5 0 0', 'boxes with keypoints'),
        ('a.txt', '0 .5 .5 .2 .2 .45 .45 2 .5 .5 .9', 'hold pixels'),
        ('a.json', dict(shapes=[dict(label='a', shape_type='cuboid', points=[[1, 1], [9, 9]])]), 'unknown type'),
    ],
)
def test_a_shape_whose_meaning_is_unknown_is_refused(tmp_path, file, content, message):
    assert message in labelled(tmp_path, file, content).problems[0]


@pytest.mark.parametrize('keypoints', ['.4 .4 2 .6 .6 2', '.4 .4 1.0', '0 0 0 .5 .5 2.0 .6 .6 1 .9 .9 2'])
def test_yolo_lines_with_keypoints_give_their_boxes(tmp_path, keypoints):
    index = labelled(tmp_path, 'a.txt', f'0 .5 .5 .4 .5 {keypoints}')
    assert list(objects(index)[0].box) == [30, 20, 40, 40] and not index.has_masks


@pytest.mark.parametrize(
    ('setting', 'box'), [('kpt_shape: [2, 2]', [40, 32, 20, 16]), ('task: segment', [20, 16, 35, 24])]
)
def test_data_yaml_says_whether_lines_are_keypoints_or_polygons(tmp_path, setting, box):
    save(tmp_path / 'data.yaml', f'names: [a]\n{setting}')
    assert list(objects(labelled(tmp_path, 'a.txt', '0 .5 .5 .2 .2 .45 .45 .55 .5'))[0].box) == box


def square(label, low, high, **more):
    return dict(label=label, points=[[low, low], [high, low], [high, high], [low, high]], **more)


@pytest.mark.parametrize('background', ['__background__', '_background_'])
def test_a_background_shape_cuts_a_hole_in_the_shapes_before_it(tmp_path, background):
    shapes = [square('ring', 10, 50), square(background, 20, 40), square('ring', 25, 35, shape_type='quadrilateral')]
    index = labelled(tmp_path, 'a.json', dict(shapes=shapes))
    assert [exports.decode_mask(each.mask, SIZE).sum() for each in objects(index)] == [40**2 - 20**2, 10**2]
    assert index.classes == ['ring']


@pytest.mark.parametrize('mark', [dict(difficult=True), dict(flags=dict(difficult=True)), dict(iscrowd=1)], ids=str)
def test_a_marked_labelme_shape_is_not_learned(tmp_path, mark):
    shapes = [square('ring', 10, 30, difficult=False, group_id=''), square('ring', 40, 60, group_id='', **mark)]
    assert [each.crowd for each in objects(labelled(tmp_path, 'a.json', dict(shapes=shapes)))] == [False, True]


def ids(*values):
    """The first value is everywhere but in a stripe for each other value."""
    mask = np.full(SIZE[::-1], values[0], np.uint16)
    for number, value in enumerate(values[1:]):
        mask[10:30, 20 * number + 5 : 20 * number + 15] = value
    return mask


def test_cityscapes_instance_ids_need_no_other_file(tmp_path):
    index = labelled(tmp_path, 'a_gtFine_instanceIds.png', ids(7, 23, 24001, 26000, 26001))
    assert not index.problems and index.counts('train') == dict(person=1, car=2)


@pytest.mark.parametrize(
    ('values', 'message'),
    [
        ((7 * 256, 23 * 256, 24 * 256 + 1, 26 * 256 + 1), 'a class times 256'),
        ((0, 1001, 1002, 2001, 10000), 'a class times 1000'),
        ((255, 1, 2), 'no background'),
        ((0, 300, 777, 12345), ''),
    ],
)
def test_instance_values_that_say_more_than_a_number_are_refused(tmp_path, values, message):
    index = labelled(tmp_path, 'a_instances.png', ids(*values))
    assert message in index.problems[0] if message else len(objects(index)) == 3


def test_masks_that_supervision_marks_as_crowds_for_their_holes_are_learned(tmp_path):
    whole = dict(segmentation=[[5, 5, 20, 5, 20, 20]])
    holed = dict(segmentation=dict(size=[80, 100], counts=[170, 9, 71, 3, 3, 3, 7741]), iscrowd=1)
    index = labelled(tmp_path, 'coco.json', coco(whole, holed, supercategory='common-objects'))
    assert index.counts('train') == dict(rod=2)
    index = labelled(tmp_path, 'coco.json', coco(whole, holed))
    assert index.counts('train') == dict(rod=1) and '--crowds train' in index.report()


@pytest.mark.parametrize('seed', range(5))
def test_a_polygon_covers_the_pixels_whose_centres_are_in_it(seed):
    points = np.random.default_rng(seed).uniform(-5, 25, (7, 2)).astype(np.float32)
    wanted = [[cv2.pointPolygonTest(points, (x + 0.5, y + 0.5), False) > 0 for x in range(20)] for y in range(15)]
    assert decode_mask([points.ravel().tolist()], (20, 15)).tolist() == wanted
