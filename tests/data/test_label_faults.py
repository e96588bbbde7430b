"""Labels that are odd: mended where their meaning is plain, dropped if few, and otherwise named."""

import json

import exports
import numpy as np
import pytest
from exports import VOC_PALETTE, noise, save, scenes_of, with_palette
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw
from pycocotools import mask as mask_utils

from mmgvt.data import check_dataset
from mmgvt.data.io import rle
from mmgvt.data.validate.semantic import read_class_ids

NAMES = ['cat', 'dog']
SCENES = scenes_of(0, NAMES, [('train', 10), ('val', 3)])
THINGS = sum(len(scene.things) for scene in SCENES[:10])
RANDOM = np.random.default_rng(0)


def objects(index):
    return [[(each.label, list(each.box)) for each in record.instances] for record in index.splits['train']]


def edited_coco(root, change, count=None, **options):
    """`change` gets the first `count` training annotations, one by one."""
    exports.coco(root, SCENES, NAMES)
    document = json.loads((root / 'annotations/instances_train2017.json').read_text())
    for annotation in document['annotations'][:count]:
        annotation.update(change(annotation))
    save(root / 'annotations/instances_train2017.json', document)
    return check_dataset(root, **options)


WANTED = [[(NAMES.index(name), list(box)) for name, box in scene.things] for scene in SCENES[:10]]
DEFECTS = [
    (dict(bbox=[9.6, 8.3, 1.03, 0.0], segmentation=[[9.6, 8.3, 9.6, 8.3, 10.63, 8.3]]), 'under a pixel'),  # COCO's own
    (dict(bbox=[5, 5, -1, 3], segmentation=[]), 'under a pixel'),
    (dict(bbox=[40, 40, 60, 60], segmentation=[]), 'leave their images'),
    (dict(bbox=[1, 1, float('nan'), 4], segmentation=[]), 'finite numbers'),
    (dict(bbox=[0, 0, 1, 47]), 'far from their masks'),
    (dict(segmentation=[[1, 2, 3, 4]]), '3 points or more'),
    (dict(segmentation=dict(size=[3, 3], counts=[9])), 'RLE masks are broken'),
    (dict(category_id=99), 'category_id 99'),
]


@pytest.mark.parametrize(('defect', 'message'), DEFECTS)
def test_a_defect_in_a_few_objects_is_a_note_and_in_many_a_problem(tmp_path, defect, message):
    few = edited_coco(tmp_path, lambda _: defect, 2)
    (note,) = [note for note in few.notes if message in note]
    assert not few.problems and 'left out (2)' in note and sum(few.counts('train').values()) == THINGS - 2
    assert message in edited_coco(tmp_path, lambda _: defect, THINGS // 2).problems[0]


@pytest.mark.parametrize(
    'form', [lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], lambda x, y, w, h: [x, y, x + w, y + h]]
)
def test_boxes_in_another_form_are_rebuilt_from_their_masks(tmp_path, form):
    index = edited_coco(tmp_path, lambda annotation: dict(bbox=form(*annotation['bbox'])))
    assert not index.problems and any('rebuilt from masks' in note for note in index.notes)
    assert objects(index) == WANTED


def test_boxes_mixed_with_polygons(tmp_path):
    mostly_boxes = edited_coco(tmp_path, lambda _: dict(segmentation=[]), THINGS - 1)
    assert (mostly_boxes.problems, mostly_boxes.has_masks, objects(mostly_boxes)) == ([], False, WANTED)
    one_box = edited_coco(tmp_path, lambda _: dict(segmentation=[]), 1)
    assert (one_box.problems, one_box.has_masks, sum(one_box.counts('train').values())) == ([], True, THINGS - 1)


def test_real_crowds_stay_ignored_and_brush_masks_are_learned(tmp_path):
    def painted(annotation):
        size = SCENES[annotation['image_id']].size
        mask = mask_utils.merge(mask_utils.frPyObjects(annotation['segmentation'], *size[::-1]))
        return dict(iscrowd=1, segmentation=dict(mask, counts=mask['counts'].decode()))

    def learned(*arguments, **options):
        return sum(edited_coco(tmp_path, *arguments, **options).counts('train').values())

    assert [learned(painted, 2), learned(painted), learned(painted, 2, crowds='train')] == [THINGS - 2, THINGS, THINGS]
    assert learned(lambda annotation: dict(painted(annotation), attributes=dict(occluded=False)), 2) == THINGS
    assert 'no usable object' in edited_coco(tmp_path, painted, crowds='ignore').problems[0]


@pytest.mark.parametrize(('names', 'message'), [(['cat', None], 'unnamed'), (['cat', 'cat'], 'repeat a name')])
def test_classes_without_a_name_of_their_own(tmp_path, names, message):
    exports.coco(tmp_path, SCENES, NAMES)
    for file in (tmp_path / 'annotations').iterdir():
        save(file, dict(json.loads(file.read_text()), categories=[dict(id=n, name=x) for n, x in enumerate(names, 1)]))
    assert message in check_dataset(tmp_path).problems[0]


@pytest.mark.parametrize(
    'change',
    [
        lambda text: '\ufeff' + text.replace('\n', '\r\n\r\n'),
        lambda text: text.replace(' ', '\t'),
        lambda text: text.replace(' ', ','),
        lambda text: text.replace(' ', ', '),
        lambda text: text.replace('.', ','),
        lambda text: text.replace('.', ',').replace(' ', ';'),
        lambda text: text.replace('\n', ' 0.93\n'),  # a prediction's score
    ],
)
def test_yolo_files_as_people_save_them(tmp_path, change):
    exports.yolo_boxes(tmp_path, SCENES, NAMES)
    for file in tmp_path.glob('labels/*/*.txt'):
        save(file, change(file.read_text()))
    assert objects(check_dataset(tmp_path)) == WANTED


def test_yolo_images_without_labels_are_background_and_wrong_numbers_are_named(tmp_path):
    exports.yolo_boxes(tmp_path, SCENES, NAMES)
    (tmp_path / 'labels/train/t1.txt').unlink()
    assert objects(check_dataset(tmp_path)) == [WANTED[0], [], *WANTED[2:]]
    for line, message in ('1 .5 .5 .2 .2\n2 .5 .5 .2 .2', 'counts from 0'), ('0 20 20 8 8', 'hold pixels'):
        for file in tmp_path.glob('labels/*/*.txt'):
            save(file, line)
        assert message in check_dataset(tmp_path).problems[0]


def test_a_data_yaml_that_validates_on_its_training_images_gets_a_hold_out(tmp_path):
    exports.yolo_boxes(tmp_path, SCENES[:10], NAMES)
    save(tmp_path / 'data.yaml', 'train: images/train\nval: images/train\nnames: [no, null]\n')
    index = check_dataset(tmp_path)
    assert index.classes == ['no', 'null'] and any("named 'null'" in note for note in index.notes)
    assert len(index.splits['train']) + len(index.splits['val']) == 10 > len(index.splits['train'])


def test_voc_files_that_count_from_zero_spell_a_name_two_ways_or_mark_an_object_difficult(tmp_path):
    box = '<bndbox><xmin>{}</xmin><ymin>2</ymin><xmax>20.5</xmax><ymax>30</ymax></bndbox>'
    for number, (name, difficult) in enumerate([('Cat', 0), ('cat ', 0), ('cat', 0), ('cat', 1)]):
        save(tmp_path / f'{"val" if number == 2 else "train"}/{number}.jpg', noise(RANDOM))
        text = f'<annotation><object><name>{name}</name><difficult>{difficult}</difficult>{box.format(number)}</object>'
        save(tmp_path / f'{"val" if number == 2 else "train"}/{number}.XML', f'{text}</annotation>')
    index = check_dataset(tmp_path)
    assert index.counts('train') == dict(cat=2) and objects(index)[1] == [(0, [1, 2, 19.5, 28])]


def test_labelme_rectangles_circles_and_lines(tmp_path):
    shapes = [('rectangle', [[30, 20], [10, 5]]), ('circle', [[20, 15], [23, 19]]), ('line', [[0, 0], [9, 9]])]
    for split in 'train', 'val':
        save(tmp_path / f'{split}/a.png', noise(RANDOM))
        save(tmp_path / f'{split}/a.json', dict(shapes=[dict(label='a', shape_type=x, points=y) for x, y in shapes]))
    index = check_dataset(tmp_path)
    assert objects(index) == [[(0, [10, 5, 20, 15]), (0, [15, 10, 10, 10])]] and not index.has_masks


def with_masks(root, masks, suffix='png'):
    for number, mask in enumerate(masks):
        size = mask.size if isinstance(mask, Image.Image) else mask.shape[1::-1]
        save(root / f'images/{number}.jpg', noise(RANDOM, *size))
        save(root / f'masks/{number}.{suffix}', mask)
    return root


def discs(*values):
    for number in range(4):
        mask = Image.new('L', (192, 128))
        for position, value in enumerate(values):
            ImageDraw.Draw(mask).ellipse([10 + 90 * position, 10, 90 + 90 * position, 90 + 5 * number], value)
        yield mask.resize((96, 64), Image.BILINEAR)


@pytest.mark.parametrize('suffix', ['png', 'jpg'])
def test_smoothed_black_and_white_masks_are_two_classes(tmp_path, suffix):
    index = check_dataset(with_masks(tmp_path, discs(255), suffix))
    assert (index.problems, index.labels, index.is_smoothed) == ([], [0, 255], True)
    classes = read_class_ids(tmp_path / f'masks/0.{suffix}', index.labels, True)
    assert set(classes.flat) == {0, 1} and classes.sum() == pytest.approx(np.pi * 20**2, rel=0.05)


@pytest.mark.parametrize('suffix', ['png', 'jpg'])
def test_smoothed_masks_of_more_classes_are_refused(tmp_path, suffix):
    assert 'smoothed' in check_dataset(with_masks(tmp_path, discs(100, 200), suffix)).problems[0]


def test_smoothed_grey_levels_are_read_once_a_table_lists_them(tmp_path):
    assert '_classes.csv' in check_dataset(with_masks(tmp_path, discs(100, 200))).problems[0]
    save(tmp_path / '_classes.csv', '0,ground\n100,cat\n200,dog')
    index = check_dataset(tmp_path)
    assert (index.problems, index.labels) == ([], [0, 100, 200])
    assert set(read_class_ids(tmp_path / 'masks/0.png', index.labels).flat) == {0, 1, 2, 255}
    save(tmp_path / '_classes.csv', '0,ground\n100,cat\n101,eel\n200,dog')
    assert 'smoothed' in check_dataset(tmp_path).problems[0]


def test_smoothed_colours_are_read_once_a_list_names_the_classes(tmp_path):
    labels = np.kron(SCENES[0].classes(NAMES), np.ones((3, 3), np.uint8))
    smoothed = np.array(Image.fromarray(VOC_PALETTE[labels]).rotate(10, Image.BILINEAR))
    assert 'labelmap.txt' in check_dataset(with_masks(tmp_path, [smoothed] * 3)).problems[0]
    save(tmp_path / 'labelmap.txt', exports.labelmap(NAMES))
    index = check_dataset(tmp_path)
    read, truth = read_class_ids(tmp_path / 'masks/0.png', index.labels), np.array(Image.fromarray(labels).rotate(10))
    assert not index.problems and 0 < np.mean(read == 255) < 0.05 and (read == truth)[read != 255].all()
    save(tmp_path / 'labelmap.txt', exports.labelmap(NAMES[:1]))
    assert 'not in labelmap.txt' in check_dataset(tmp_path).problems[0]


def test_palettes_that_disagree_need_a_list_of_classes(tmp_path):
    labels, turned = SCENES[0].classes(NAMES), VOC_PALETTE[[1, 2, 0]]
    with_masks(tmp_path, [with_palette(labels), with_palette((labels + 2) % 3, turned)] * 2)
    assert 'palettes disagree' in check_dataset(tmp_path).problems[0]
    save(tmp_path / 'labelmap.txt', exports.labelmap(NAMES))
    index = check_dataset(tmp_path)
    assert all(np.array_equal(read_class_ids(tmp_path / f'masks/{n}.png', index.labels), labels) for n in (0, 1))


def test_colours_without_a_list_are_classes_and_one_can_be_void(tmp_path):
    with_masks(tmp_path, [VOC_PALETTE[SCENES[0].classes(NAMES)]] * 3)
    assert check_dataset(tmp_path).classes == ['#000000', '#008000', '#800000']
    assert check_dataset(tmp_path, ignore_label='#008000').classes == ['#000000', '#800000']
    assert 'is no class' in check_dataset(tmp_path, ignore_label='3').problems[0]
    save(tmp_path / 'labelmap.txt', exports.labelmap(NAMES[:1]))
    assert 'not in labelmap.txt' in check_dataset(tmp_path).problems[0]


@pytest.mark.parametrize(
    ('file', 'text'),
    [
        (
            '_classes.csv',
            'Exported today\r\nClass;Checked;Pixel Value\r\nsea;no;0\r\n"dry, land";;1.0\r\n;;\r\ntwo\xa0words;;2',
        ),
        ('_CLASSES.CSV', '0,sea\n1,"dry, land"\n2, two words\n'),
        ('class_dict.csv', 'name,r,g,b\nsea,0,0,0\n"dry, land",128,0,0\ntwo words,0,128,0'),
        ('label_colors.txt', '0 0 0\tsea\n128 0 0\tdry, land\n0 128 0\ttwo words'),
        ('labelmap.txt', '\ufeffsea:::\ndry, land:::\ntwo words:::'),
    ],
)
def test_lists_of_classes_as_people_save_them(tmp_path, file, text):
    labels = SCENES[0].classes(NAMES)
    save(with_masks(tmp_path, [with_palette(labels)] * 3) / file, text)
    index = check_dataset(tmp_path)
    assert index.classes == ['sea', 'dry, land', 'two words']
    assert np.array_equal(read_class_ids(tmp_path / 'masks/0.png', index.labels), labels)


def test_numbered_objects_are_not_learned_as_classes(tmp_path):
    with_masks(tmp_path, [scene.numbers() for scene in SCENES])
    index = check_dataset(tmp_path)
    assert (index.task, index.classes, index.problems) == ('detection', ['object'], [])
    assert 'number their objects' in check_dataset(tmp_path, 'segmentation').problems[0]
    save(tmp_path / 'classes.txt', '\n'.join('abcde'))
    assert check_dataset(tmp_path).classes == list('abcde')


@given(arrays(bool, st.tuples(st.integers(1, 40), st.integers(1, 40))), st.integers(0, 3), st.integers(0, 3))
def test_run_lengths_agree_with_pycocotools(patch, left, top):
    pixels = np.pad(patch, ((top, 3 - top), (left, 3 - left)) if top + left else 0)
    expected, encoded = (
        mask_utils.encode(np.asfortranarray(pixels, np.uint8)),
        rle.encode(patch, left, top, pixels.shape[::-1]),
    )
    assert mask_utils.frPyObjects(encoded, *pixels.shape)['counts'] == expected['counts']
    assert np.array_equal(rle.decode(dict(expected, counts=expected['counts'].decode())), pixels)
    rows, columns = np.nonzero(pixels)
    box = [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1] if pixels.any() else [0] * 4
    assert rle.box_of_runs(np.array(encoded['counts']), len(pixels)) == box


@pytest.mark.parametrize(
    'counts', [[1e30], [2**64, 9], [10**400], [-1, 10], [4.5, 4.5], [[9]], 'o' * 30 + '0', '', None]
)
def test_impossible_run_lengths_are_refused(counts):
    with pytest.raises(ValueError, match='RLE masks are broken'):
        rle.runs_of(counts, 9)
