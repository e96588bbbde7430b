"""Each list of classes or of splits governs its own labels, and each printed line of flags settles its doubt."""

from collections import Counter

import exports
import numpy as np
import pytest
from exports import coco_document, save, scenes_of

from mmgvt.data import check_dataset
from mmgvt.data.validate.semantic import read_class_ids

NAMES = ['cat', 'dog', 'eel']
TURNED = ['eel', 'cat', 'dog']
SCENES = scenes_of(3, NAMES, [('train', 5), ('val', 4)])
FIRST, SECOND = SCENES[:5], SCENES[5:]


def truth(scenes=SCENES):
    return {scene.name: Counter((name, box) for name, box in scene.things) for scene in scenes}


def found(index):
    assert index.problems == []
    records = (record for records in index.splits.values() for record in records)
    return {x.image.stem: Counter((index.classes[y.label], tuple(y.box)) for y in x.instances) for x in records}


def names_in(index, split):
    return sorted(record.image.stem for record in index.splits[split])


def readings(root):
    stopped = check_dataset(root)
    assert stopped.problems
    return [check_dataset(root, format=x.format, images=x.images, labels=x.labels) for x in stopped.candidates]


def yolo(root, scenes, names, images='images', labels='labels'):
    for scene in scenes:
        save(root / images / f'{scene.name}.png', scene.pixels)
        save(root / labels / f'{scene.name}.txt', exports.yolo_lines(scene, names, False))


def class_list(path, names):
    save(path, f'train: images\nnames: {names}' if path.suffix == '.yaml' else '\n'.join(names))


@pytest.mark.parametrize('homes', [('train', 'val'), ('a', 'b')])
@pytest.mark.parametrize(
    'files',
    [
        ('data.yaml', 'data.yaml'),
        ('data.yaml', 'pets.yaml'),
        ('classes.txt', 'classes.txt'),
        ('labels/classes.txt', 'images/obj.names'),
    ],
)
def test_each_list_names_the_labels_in_its_folder(tmp_path, homes, files):
    for home, file, scenes, names in zip(homes, files, (FIRST, SECOND), (NAMES, ['fox', *TURNED])):
        yolo(tmp_path / home, scenes, names)
        class_list(tmp_path / home / file, names)
    index = check_dataset(tmp_path)
    assert found(index) == truth() and index.classes == [*NAMES, 'fox'] and len(index.account()['lists']) == 2
    assert 'val' not in homes or names_in(index, 'val') == sorted(truth(SECOND))


def test_an_export_in_val_is_not_trained_on_whatever_its_list_is_called(tmp_path):
    for home, scenes in ('train', FIRST), ('val', SECOND):
        yolo(tmp_path / home, scenes, NAMES, 'obj_train_data', 'obj_train_data')
        class_list(tmp_path / home / 'obj.names', NAMES)
        save(tmp_path / home / 'train.txt', '\n'.join(f'data/obj_train_data/{x.name}.png' for x in scenes))
    index = check_dataset(tmp_path)
    assert found(index) == truth() and names_in(index, 'val') == sorted(truth(SECOND))


def test_a_list_apart_from_the_data_is_a_rival_too(tmp_path):
    yolo(tmp_path, SCENES, NAMES)
    class_list(tmp_path / 'classes.txt', TURNED)
    class_list(tmp_path / 'configs/data.yaml', NAMES)
    assert [found(index) == truth() for index in readings(tmp_path)] == [False, True]


def test_each_data_yaml_gives_its_own_splits(tmp_path):
    for home, scenes in ('a', FIRST), ('b', SECOND):
        yolo(tmp_path / home / 'most', scenes[:-1], NAMES)
        yolo(tmp_path / home / 'rest', scenes[-1:], NAMES)
        save(tmp_path / home / 'data.yaml', f'train: most/images\nval: rest/images\nnames: {NAMES}')
    index = check_dataset(tmp_path)
    assert found(index) == truth() and names_in(index, 'val') == [FIRST[-1].name, SECOND[-1].name]


@pytest.mark.parametrize('is_inner_right', [False, True])
@pytest.mark.parametrize('inner', ['val/labels/classes.txt', 'val/data.yaml'])
def test_two_lists_over_the_same_labels_stop_with_flags_for_each(tmp_path, inner, is_inner_right):
    yolo(tmp_path / 'train', FIRST, NAMES)
    yolo(tmp_path / 'val', SECOND, TURNED if is_inner_right else NAMES)
    save(tmp_path / 'data.yaml', f'train: train/images\nval: val/images\nnames: {NAMES}')
    class_list(tmp_path / inner, TURNED)
    read = [found(index) for index in readings(tmp_path) if index.format == 'YOLO']
    assert len(read) == 2 and read[is_inner_right] == truth()
    assert all(truth(FIRST).items() <= each.items() for each in read)


def test_labels_below_no_list_are_not_guessed_at(tmp_path):
    yolo(tmp_path / 'a', FIRST, NAMES)
    yolo(tmp_path / 'b', SECOND[:2], NAMES)
    class_list(tmp_path / 'a/classes.txt', NAMES)
    assert found(readings(tmp_path)[0]) == truth(SCENES[:7])
    yolo(tmp_path / 'c', SECOND[2:], TURNED)
    class_list(tmp_path / 'c/classes.txt', TURNED)
    index = check_dataset(tmp_path)
    assert 'disagree (1): b/labels' in index.problems[0] and not index.candidates


def masks(root, scenes, names, folder='masks', content=None):
    for scene in scenes:
        save(root / 'images' / f'{scene.name}.png', scene.pixels)
        save(root / folder / f'{scene.name}.png', content(scene) if content else scene.classes(names))


def test_semantic_masks_share_a_list_only_if_their_values_mean_the_same(tmp_path):
    for home, scenes, names in ('train', FIRST, NAMES), ('val', SECOND, [*NAMES, 'fox']):
        masks(tmp_path / home, scenes, names)
        class_list(tmp_path / home / 'classes.txt', ['background', *names])
    index = check_dataset(tmp_path)
    assert not index.problems and index.classes == ['background', *NAMES, 'fox']
    assert np.array_equal(read_class_ids(index.splits['val'][0].mask, index.labels), SECOND[0].classes(NAMES))
    (tmp_path / 'val/classes.txt').unlink()
    class_list(tmp_path / 'val/class_names.txt', ['background', 'fox', 'gnu', 'hen'])
    index = check_dataset(tmp_path)
    assert 'number their classes differently' in index.problems[0] and not index.candidates


def test_instance_masks_take_their_class_from_their_own_list(tmp_path):
    for home, scenes in ('train', FIRST), ('val', SECOND):
        masks(tmp_path / home, scenes, NAMES, 'instances', lambda scene: scene.numbers())
    assert any('classes.txt' in note for note in check_dataset(tmp_path).notes)
    class_list(tmp_path / 'train/classes.txt', ['cat'])
    index = check_dataset(tmp_path)
    assert index.classes == ['cat'] and not any('classes.txt' in note for note in index.notes)
    class_list(tmp_path / 'val/classes.txt', ['dog'])
    counts = [sum(len(scene.things) for scene in scenes) for scenes in (FIRST, SECOND)]
    index = check_dataset(tmp_path)
    assert [index.counts('train'), index.counts('val')] == [dict(cat=counts[0], dog=0), dict(cat=0, dog=counts[1])]


@pytest.mark.parametrize('form', ['data.yaml', 'classes.txt', 'voc'])
@pytest.mark.parametrize('has_objects', [True, False])
def test_images_may_be_named_as_lists_are(tmp_path, form, has_objects):
    names = ['train', 'val', 'test', 'data', 'classes', 'labels', 'README', 'x', 'y']
    scenes = [scene._replace(name=name) for scene, name in zip(SCENES, names)]
    scenes[1:6] = [scene._replace(things=scene.things if has_objects else []) for scene in scenes[1:6]]
    if form == 'voc':
        for scene in scenes:
            save(tmp_path / f'JPEGImages/{scene.name}.png', scene.pixels)
            save(tmp_path / f'Annotations/{scene.name}.xml', exports.voc_xml(scene))
    else:
        yolo(tmp_path, scenes, NAMES)
        save(tmp_path / form, f'train: train.txt\nval: val.txt\nnames: {NAMES}' if 'yaml' in form else '\n'.join(NAMES))
    home, line = ('ImageSets/Main', '{}') if form == 'voc' else ('', 'images/{}.png')
    for split, chosen in ('train', names[:7]), ('val', names[7:]), ('test', []):
        save(tmp_path / home / f'{split}.txt', '\n'.join(map(line.format, chosen)))
    index = check_dataset(tmp_path)
    assert found(index) == truth(scenes) and names_in(index, 'val') == ['x', 'y']


@pytest.mark.parametrize('conflict', ['coco', 'image', 'label', 'mask'])
def test_every_printed_line_settles_a_conflict_over_a_few_files(tmp_path, conflict):
    if conflict == 'mask':
        masks(tmp_path, SCENES, NAMES)
    elif conflict == 'coco':
        for scene in SCENES:
            save(tmp_path / f'images/{scene.name}.png', scene.pixels)
        save(tmp_path / 'annotations/first.json', coco_document(SCENES, NAMES))
        fixed = [scene._replace(things=scene.things[:1]) for scene in SCENES[:3]]
        save(tmp_path / 'annotations/fixed.json', coco_document(fixed, NAMES))
    else:
        yolo(tmp_path, SCENES, NAMES)
        class_list(tmp_path / 'classes.txt', NAMES)
    if conflict == 'label':
        for scene in SCENES[:2]:
            save(tmp_path / f'images/{scene.name}.txt', '0 .5 .5 .2 .2')
    elif conflict != 'coco':
        save(tmp_path / f'images/{SCENES[0].name}.bmp', SCENES[0].pixels[::-1])
    read = readings(tmp_path)
    assert not any(index.has_doubts for index in read)
    assert any(not x.problems and sum(map(len, x.splits.values())) == len(SCENES) for x in read)


@pytest.mark.parametrize('form', ['data.yaml', 'classes.txt', 'bare', 'voc'])
def test_labels_that_are_all_empty_have_no_usable_object(tmp_path, form):
    for number, scene in enumerate(scene._replace(things=[]) for scene in SCENES):
        save(tmp_path / f'images/{number}.png', scene.pixels)
        save(
            tmp_path / f'labels/{number}.{"xml" if form == "voc" else "txt"}', exports.voc_xml(scene) * (form == 'voc')
        )
    if '.' in form:
        class_list(tmp_path / form, NAMES)
    assert check_dataset(tmp_path).problems == ['The train split has no usable object.']


def corners(x, y, width, height):
    return [x, y, x + width, y + height]


def coco(root, edit):
    document = coco_document(SCENES, NAMES)
    for number, annotation in enumerate(document['annotations']):
        annotation.update(edit(number, annotation['bbox']))
    for scene in SCENES:
        save(root / f'{scene.name}.png', scene.pixels)
    save(root / 'objects.json', document)
    return check_dataset(root)


def test_one_box_that_fits_its_mask_as_corners_is_kept(tmp_path):
    odd = dict(bbox=[2, 2, 20, 20], segmentation=[[2, 2, 20, 2, 20, 20, 2, 20]])
    index = coco(tmp_path, lambda number, box: {} if number else odd)
    assert any(box == (2, 2, 20, 20) for _, box in found(index)[SCENES[0].name])
    assert not any('rebuilt' in note for note in index.notes)


@pytest.mark.parametrize('form', [corners, lambda x, y, w, h: [x + w / 2, y + h / 2, w, h]])
def test_boxes_with_no_mask_have_the_form_of_their_file(tmp_path, form):
    index = coco(tmp_path, lambda number, box: dict(bbox=form(*box), **({} if number % 2 else dict(segmentation=[]))))
    assert found(index) == truth()


def test_a_file_of_mixed_box_forms_is_read_by_its_masks_alone(tmp_path):
    assert found(coco(tmp_path, lambda number, box: dict(bbox=corners(*box) if number % 2 else box))) == truth()
    edits = [lambda box: {}, lambda box: dict(bbox=corners(*box)), lambda box: dict(segmentation=[])]
    assert 'several forms' in coco(tmp_path, lambda number, box: edits[number % 3](box)).problems[0]


@pytest.mark.parametrize('names', [('bottles', 'images', 'labels'), ('bottles', 'labels'), ('faces', 'masks')])
def test_classes_may_be_named_as_the_parts_of_a_data_set(tmp_path, names):
    for number, scene in enumerate(SCENES):
        save(tmp_path / names[number % len(names)] / f'{scene.name}.png', scene.pixels)
    read = [index for index in readings(tmp_path) if not index.problems]
    assert [(index.task, index.classes) for index in read] == [('classification', list(names)), ('distillation', [])]
