"""Every file is accounted for, and a folder in doubt stops with flags that settle it."""

import json
import shlex
import shutil

import exports
import numpy as np
import pytest
from exports import coco_document, save, scenes_of, voc_xml
from PIL import Image
from toolbox import mmgvt

from mmgvt.data import check_dataset
from mmgvt.data.splits.evaluation import split_for_model
from mmgvt.data.unlabelled import list_images
from mmgvt.errors import InputError

NAMES = ['cat', 'dog']
SCENES = scenes_of(0, NAMES)
COUNTS = {name: sum(thing.name == name for scene in SCENES for thing in scene.things) for name in NAMES}


def read(root, candidate, task=None):
    return check_dataset(root, task, format=candidate.format, images=candidate.images, labels=candidate.labels)


def totals(index):
    assert index.problems == []
    return {name: sum(index.counts(split)[name] for split in index.splits) for name in index.classes}


def photos(root, template='images/{}.png'):
    for number, scene in enumerate(SCENES):
        save(root / template.format(number, number % 2), scene.pixels)
    return root


def test_the_account_has_every_file_once(tmp_path, capsys):
    exports.yolo_polygons(tmp_path, SCENES, NAMES)
    for name in '.DS_Store', 'export.zip', 'notes.json', 'train/labels/lost.txt':
        save(tmp_path / name, '0 .5 .5 .2 .2' if 'lost' in name else '{}')
    save(tmp_path / 'docs/logo.png', SCENES[0].pixels[::-1])
    assert mmgvt('check', tmp_path, '--json') == 0
    files = json.loads(capsys.readouterr().out)['files']
    assert sum(files.values()) == sum(path.is_file() for path in tmp_path.rglob('*'))
    assert [files.pop(role) for role in ('images', 'labels', 'lists')] == [6, 6, 1] and list(files.values()) == [1] * 6
    assert '1  ignored: labels whose image is missing (train/labels/lost.txt)' in check_dataset(tmp_path).report()


@pytest.mark.parametrize(
    ('image', 'mask'),
    [
        ('Original/{}.png', 'Ground Truth/{}.png'),
        ('Set_Training_Input/s{}.jpg', 'Set_Training_GroundTruth/s{}_truth.png'),
        ('images/{}_image.png', 'masks/{}_mask.png'),
        ('train/{}_sat.jpg', 'train/{}_mask.png'),
        ('images/img_{}.png', 'masks/mask_{}.png'),
        ('kind{1}/Imgs/{0}.jpg', 'kind{1}/Imgs/{0}.png'),
        ('training/images/2{}_training.tif', 'training/1st_manual/2{}_manual1.gif'),
        ('case {0}/scan.png', 'case {0}/outline/scan.bmp'),
        ('masks/{}.png', 'images/{}.png'),
    ],
)
def test_masks_of_any_name_stop_with_flags_that_read_them(tmp_path, image, mask):
    photos(tmp_path, image)
    for number, scene in enumerate(SCENES):
        save(tmp_path / mask.format(number, number % 2), exports.with_palette(scene.classes(NAMES)))
    stopped = check_dataset(tmp_path)
    assert 'look like masks' in stopped.problems[0] and check_dataset(tmp_path, 'classification').problems
    index = read(tmp_path, stopped.candidates[0])
    found = {(index.relative(x.image), index.relative(x.mask)) for records in index.splits.values() for x in records}
    assert not index.problems and found == {(image.format(n, n % 2), mask.format(n, n % 2)) for n in range(6)}
    pretrained_on = {index.relative(path) for paths in list_images(tmp_path).values() for path in paths}
    assert pretrained_on == {each for each, _ in found}


@pytest.mark.parametrize(
    ('image', 'mask', 'grain'),
    [
        ('Original/{}.png', 'Ground Truth/{}.png', 1),
        ('plans/{}_scan.png', 'plans/{}_rooms.png', 1),
        ('a/in{}.bmp', 'b/out{}.png', 8),  # as dim micrographs are
    ],
)
def test_masks_among_flat_images_are_found_by_their_outlines(tmp_path, image, mask, grain):
    for number, scene in enumerate(SCENES):
        tones = np.uint8([5, 40 + number, 30 - number])[scene.classes(NAMES)]
        save(tmp_path / image.format(number), tones + scene.pixels[..., 0] % grain)
        save(tmp_path / mask.format(number), scene.classes(NAMES))
    stopped = check_dataset(tmp_path)
    assert 'look like masks' in stopped.problems[0]
    index = read(tmp_path, stopped.candidates[0])
    found = {(index.relative(x.image), index.relative(x.mask)) for records in index.splits.values() for x in records}
    assert not index.problems and found == {(image.format(n), mask.format(n)) for n in range(6)}


def test_flat_namesakes_of_one_size_that_show_other_things_are_classes(tmp_path):
    for number, scene in enumerate(scenes_of(1, NAMES, [('train', 12)])):
        save(tmp_path / f'{NAMES[number % 2]}/{number // 2}.png', scene.classes(NAMES)[:48, :48] * (50 + number % 2))
    assert totals(check_dataset(tmp_path)) == dict(cat=6, dog=6)


@pytest.mark.parametrize('split', ['train', 'val'])
def test_a_yolo_split_that_is_mostly_unlabelled_stops_until_the_format_is_given(tmp_path, split):
    exports.yolo_boxes(tmp_path, SCENES, NAMES)
    for number in range(5):
        save(tmp_path / f'images/{split}/new{number}.png', exports.noise(np.random.default_rng(number)))
    stopped = check_dataset(tmp_path)
    assert 'Most images of a split have no label file (5)' in stopped.problems[0]
    assert totals(read(tmp_path, stopped.candidates[0])) == totals(check_dataset(tmp_path, format='yolo')) == COUNTS


@pytest.mark.parametrize('suffix', ['png', 'xml'])
def test_a_few_labels_without_images_do_not_cost_their_folder_its_flags(tmp_path, suffix):
    scenes = scenes_of(0, NAMES, [('train', 32)])
    for number, scene in enumerate(scenes):
        for folder in 'labels', 'labels_old':
            save(tmp_path / f'{folder}/{number}.{suffix}', scene.classes(NAMES) if suffix == 'png' else voc_xml(scene))
        if number < 30:
            save(tmp_path / f'images/{number}.png', scene.pixels)
    candidates = check_dataset(tmp_path).candidates[:2]
    assert [each.labels for each in candidates] == [['labels'], ['labels_old']]
    assert all(not read(tmp_path, each).problems for each in candidates)


def test_a_whole_coco_set_beside_another_is_offered_alone(tmp_path):
    exports.coco(tmp_path / 'new', SCENES, NAMES)
    others = [scene._replace(name=f'old{scene.name}') for scene in scenes_of(1, NAMES)]
    exports.coco(tmp_path / 'old', others, NAMES)
    exports.labelme(tmp_path / 'drawn', scenes_of(2, NAMES), NAMES)
    readings = [read(tmp_path, each) for each in check_dataset(tmp_path).candidates]
    assert COUNTS in [totals(index) for index in readings if not index.problems]


@pytest.mark.parametrize('suffix', ['png', 'jpg', 'tif', 'npy'])
def test_a_clone_without_its_large_files_says_so(tmp_path, suffix):
    for name in NAMES:
        (tmp_path / name).mkdir()
        (tmp_path / f'{name}/0.{suffix}').write_text('version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9')
    assert 'git lfs pull' in check_dataset(tmp_path).problems[0]


def test_the_many_readings_of_one_format_leave_room_for_another(tmp_path):
    for scene in SCENES:
        save(tmp_path / f'drawn/{scene.name}.json', dict(shapes=[]))
        for name in 'abcd':
            save(tmp_path / f'images_{name}{name}/{scene.name}.png', scene.pixels)
            save(tmp_path / f'boxes_{name}/{scene.name}.xml', voc_xml(scene))
    assert {each.format for each in check_dataset(tmp_path).candidates} >= {'voc', 'labelme'}


def test_drawings_and_a_class_named_mask_are_classes(tmp_path):
    for number, scene in enumerate(SCENES):
        save(tmp_path / f'drawings/{NAMES[number % 2]}/{number // 2}.png', scene.classes(NAMES) * 99)
        save(tmp_path / f'faces/{("mask", "face")[number % 2]}/{number // 2}.png', scene.pixels)
    assert totals(check_dataset(tmp_path / 'drawings')) == dict(cat=3, dog=3)
    save(tmp_path / 'faces/face/clip art.png', SCENES[0].classes(NAMES))
    assert totals(check_dataset(tmp_path / 'faces')) == dict(face=4, mask=3)
    shutil.move(tmp_path / 'drawings/cat', tmp_path / 'faces')
    assert check_dataset(tmp_path / 'faces').problems
    assert totals(check_dataset(tmp_path / 'faces', format='class-folders', images='.')) == dict(cat=3, face=4, mask=3)


@pytest.mark.parametrize(
    ('file', 'content', 'name'),
    [
        ('labelTxt/{}.txt', 'gsd:0.1\n1 1 9 1 9 9 1 9 crate 0', "DOTA's"),
        ('label_2/{}.txt', 'Crate 0 0 0 10 10 40 30 0 0 0 0 0 0 0', "KITTI's"),
        ('kind0/{}.json', dict(info=dict(description='ISAT'), objects=[]), "ISAT's"),
        ('faces.txt', f'kind0/0.jpg\n1\n{"1 " * 9}0', "WIDER FACE's"),
        ('text/gt_{}.txt', 'left top word', 'a .txt file for each image'),
        ('points/{}.pts', 'version: 1', 'a .pts file for each image'),
        ('truth.json', {'0.png': 'a', '1.png': 'b'}, 'a file that names the images'),
        ('train.txt', 'kind0/0.png 1\nkind0/2.png 0', 'a list of images with their labels'),
        ('labels.txt', '0 cat\n1 cat\n2 dog', 'a list of images with their labels'),
        ('panoptic.json', dict(images=[dict(file_name='')], annotations=[dict(segments_info=[])]), 'another task'),
    ],
)
@pytest.mark.parametrize('images', ['images/{}.png', 'kind{1}/{0}.png'])
def test_labels_that_are_not_read_are_never_passed_over(tmp_path, images, file, content, name):
    photos(tmp_path, images)
    for number in range(6):
        save(tmp_path / file.format(number), content)
    index = check_dataset(tmp_path)
    assert name in index.problems[0] and not index.classes
    assert not check_dataset(tmp_path, format='unlabelled').problems


def test_unread_labels_stop_a_run_only_if_their_images_have_no_others(tmp_path):
    exports.labelme(tmp_path, SCENES, NAMES)
    for scene in SCENES:
        save(tmp_path / f'{scene.split}/{scene.name}.pts', 'version: 1')
    assert totals(check_dataset(tmp_path)) == COUNTS
    (tmp_path / 'train/t1.json').unlink()
    assert 'which is not read (1): train/t1.pts' in check_dataset(tmp_path).problems[0]


def test_two_formats_are_named_and_the_printed_flags_choose(tmp_path, capsys):
    exports.voc_boxes(tmp_path, SCENES, NAMES)
    for scene in SCENES[::4]:
        save(tmp_path / f'VOCdevkit/VOC2012/SegmentationObject/{scene.name}.png', scene.numbers())
    assert mmgvt('check', tmp_path, '--task', 'detection') == 1
    report = capsys.readouterr().out
    lines = [shlex.split(line, comments=True) for line in report.splitlines() if line.startswith('  --')]
    assert 'several formats: instance masks, Pascal VOC XML' in report and len(lines) == 2
    assert mmgvt('check', tmp_path, '--json', *lines[0]) == 0
    splits = json.loads(capsys.readouterr().out)['splits']
    assert {name: sum(split['objects'][name] for split in splits.values()) for name in NAMES} == COUNTS


@pytest.mark.parametrize('writer', [*exports.BOXES, *exports.INSTANCES, *exports.SEMANTIC], ids=lambda x: x.__name__)
def test_the_flags_pick_one_of_two_data_sets_with_its_splits(tmp_path, writer):
    names = ['person', 'rider'] if writer is exports.cityscapes else NAMES
    writer(tmp_path / 'old', scenes_of(1, names[::-1]), names[::-1])
    writer(tmp_path / 'new', scenes_of(0, names), names)
    task = 'segmentation' if writer in exports.SEMANTIC else 'detection'
    alone, both = check_dataset(tmp_path / 'new', task), check_dataset(tmp_path, task, images='new', labels='./new/')
    assert (both.problems, both.format, both.classes, both.splits) == ([], alone.format, alone.classes, alone.splits)


def test_a_flag_that_names_nothing_or_another_task_is_refused(tmp_path):
    exports.coco(tmp_path, SCENES, NAMES)
    with pytest.raises(InputError, match=r"--labels anotations matches no file.*'annotations'"):
        check_dataset(tmp_path, labels='anotations')
    with pytest.raises(InputError, match='--format coco is for detection'):
        check_dataset(tmp_path, 'segmentation', format='coco')
    wrong = check_dataset(tmp_path, format='yolo')
    assert 'nothing to read as YOLO' in wrong.problems[0] and totals(read(tmp_path, wrong.candidates[0])) == COUNTS
    assert totals(check_dataset(tmp_path, images=tmp_path, labels=tmp_path / 'annotations')) == COUNTS


def test_labelled_images_in_no_list_stop_until_the_format_is_given(tmp_path):
    exports.darknet(tmp_path, SCENES, NAMES)
    save(tmp_path / 'train.txt', 't0.png\nt1.png')
    assert "in no split's list (2)" in check_dataset(tmp_path).problems[0]
    assert check_dataset(tmp_path, format='yolo').to_dict()['files']['in no split'] == 2


def test_lists_of_classes_in_two_orders_stop(tmp_path):
    exports.yolo_boxes(tmp_path, SCENES, NAMES)
    save(tmp_path / 'classes.txt', 'dog\ncat')
    found = [totals(read(tmp_path, candidate)) for candidate in check_dataset(tmp_path).candidates]
    assert found == [COUNTS, dict(dog=COUNTS['cat'], cat=COUNTS['dog'])]


@pytest.mark.parametrize('names', ['pedestrian', 'background\npedestrian'])
def test_a_list_of_one_class_names_the_objects_of_instance_masks(tmp_path, names):
    scenes = scenes_of(0, NAMES, [('train', 12)])
    for scene in scenes:
        save(tmp_path / f'PNGImages/{scene.name}.png', scene.pixels)
        save(tmp_path / f'PedMasks/{scene.name}_mask.png', scene.numbers())
    save(tmp_path / 'classes.txt', names)
    assert totals(check_dataset(tmp_path)) == dict(pedestrian=sum(len(scene.things) for scene in scenes))


@pytest.mark.parametrize(
    'template', ['{0}/{0}/{1}', 'seg_{0}/seg_{0}/{1}', 'images/{0}/{1}', '{1}/{0}', '{0}/{1}/images', 'test/{0}/{1}']
)
def test_ordinary_nestings_of_class_folders(tmp_path, template):
    for number, scene in enumerate(SCENES):
        save(tmp_path / template.format(scene.split, NAMES[number % 2]) / f'{scene.name}.png', scene.pixels)
    index = check_dataset(tmp_path)
    assert (index.problems, index.counts('train'), index.counts('val')) == ([], dict(cat=2, dog=2), dict(cat=1, dog=1))


def test_a_data_yaml_needs_no_names(tmp_path):
    exports.yolo_boxes(tmp_path, SCENES, NAMES)
    save(tmp_path / 'data.yaml', 'train: images/val\nval: images/train\nnc: 3')
    index = check_dataset(tmp_path)
    assert list(totals(index).values()) == [*COUNTS.values(), 0] and len(index.splits['val']) == 4
    save(tmp_path / 'pets.names', 'cat\ndog')
    assert totals(check_dataset(tmp_path)) == COUNTS


@pytest.mark.parametrize('name', ['train2017/_annotations.coco.json', 'all.json', 'annotations/trainval.json'])
def test_a_coco_file_that_repeats_the_others_is_ignored_and_one_that_differs_stops(tmp_path, name):
    exports.coco(tmp_path, SCENES, NAMES)
    document = coco_document(SCENES[:4] if 'train2017' in name else SCENES, NAMES)
    save(tmp_path / name, document)
    index = check_dataset(tmp_path)
    assert totals(index) == COUNTS and len(index.splits['val']) == 2
    if 'trainval' not in name:
        document['annotations'][0]['bbox'][0] += 1
        save(tmp_path / name, document)
        assert check_dataset(tmp_path).candidates


@pytest.mark.parametrize(
    'link',
    [
        dict(file_name='/data/local-files/?d=my%20batch%5C{}.png'),
        dict(file_name='/data/local-files/?d=my%20batch%2F{}.png&v=2'),
        dict(file_name='https://example.org/my%20batch/{}.png?signature=a/b'),
        dict(coco_url='http://example.org/my batch/{}.png'),  # as in LVIS
    ],
    ids=str,
)
def test_links_to_images_in_a_coco_file(tmp_path, link):
    ((key, template),) = link.items()
    document = coco_document(SCENES, NAMES, template)
    for entry, scene in zip(document['images'], SCENES):
        entry[key] = entry.pop('file_name')
        save(tmp_path / f'my batch/{scene.name}.png', scene.pixels)
    save(tmp_path / 'person_keypoints.json', document)
    assert totals(check_dataset(tmp_path)) == COUNTS


@pytest.mark.parametrize('writer', [exports.coco, exports.labelme, exports.roboflow_masks, exports.darknet])
@pytest.mark.parametrize('splits', [('test',), ('val', 'test')])
def test_a_folder_with_no_training_split_can_be_scored(tmp_path, writer, splits):
    scenes = scenes_of(0, NAMES, [(split, 2) for split in splits])
    writer(tmp_path, scenes, NAMES)
    assert '`mmgvt test` with --data and --split test' in check_dataset(tmp_path).problems[0]
    index = check_dataset(tmp_path, is_for_training=False)
    scored = split_for_model(index, 'test', ['background', *NAMES])
    assert not index.problems and [record.image.stem for record in scored.splits['val']] == ['t0', 't1']
    shown = {name for name, count in scored.counts('val').items() if count} - {'background'}
    assert shown == {thing.name for scene in scenes if scene.split == 'test' for thing in scene.things}


def test_black_and_white_masks_are_refused_whichever_split_comes_first(tmp_path):
    for scene in scenes_of(0, NAMES, [('test', 2), ('train', 3)]):
        save(tmp_path / f'{scene.split}/images/{scene.name}.png', scene.pixels)
        save(tmp_path / f'{scene.split}/masks/{scene.name}.png', Image.fromarray(scene.numbers() > 0).convert('L'))
    assert '--ignore-label none' in check_dataset(tmp_path).problems[0]
    assert check_dataset(tmp_path, ignore_label='none').labels == [0, 255]


@pytest.mark.parametrize('writer', [exports.darknet, exports.index_masks])
@pytest.mark.parametrize('text', ['{}\n\n{}', '\n{}\n{}', '{}\r\n \r\n{}\r\n', '{}\n,\n{}'])
def test_a_blank_line_never_shifts_the_classes(tmp_path, writer, text):
    writer(tmp_path, SCENES, NAMES)
    file = tmp_path / ('obj.names' if writer is exports.darknet else 'classes.txt')
    *first, last = file.read_text().split()
    save(file, text.format('\n'.join(first), last))
    assert 'A blank line' in check_dataset(tmp_path).problems[0]


@pytest.mark.parametrize(
    'text', ['background\r\r\ncat\r\r\ndog\r\r\n', '2: dog\n0: background\n1: cat', '0 background\n\n1 cat\n2 dog']
)
def test_lists_whose_blank_lines_and_numbers_are_plain(tmp_path, text):
    exports.index_masks(tmp_path, SCENES, NAMES)
    (tmp_path / 'classes.txt').write_bytes(text.encode())
    index = check_dataset(tmp_path)
    assert (index.problems, index.classes, index.labels) == ([], ['background', *NAMES], [0, 1, 2])


@pytest.mark.parametrize('change', [dict(segmentation=[]), dict(segmentation=[], bbox=[5, 5, 0, 0]), 'copy'], ids=str)
def test_a_class_that_our_reading_empties_is_a_problem(tmp_path, change):
    scenes = [*SCENES, SCENES[-1]._replace(split='train', name='rare', things=[exports.Thing('eel', (4, 4, 20, 20))])]
    if change != 'copy':
        scenes[-1] = scenes[-1]._replace(pixels=exports.noise(np.random.default_rng(9), 64, 64))
    exports.coco(tmp_path, scenes, [*NAMES, 'eel'])
    document = json.loads((file := tmp_path / 'annotations/instances_train2017.json').read_text())
    document['annotations'][-1].update({} if change == 'copy' else change)
    save(file, document)
    assert "classes ['eel'] in training is left out" in check_dataset(tmp_path).problems[0]


def test_each_of_many_coco_files_finds_the_namesake_nearest_to_it(tmp_path):
    for number, scene in enumerate(scenes := scenes_of(0, NAMES, [('train', 10)])):
        save(tmp_path / f'video {number}/frames/0.png', scene.pixels)
        save(tmp_path / f'video {number}/export/coco.json', coco_document([scene._replace(name='0')], NAMES))
    index = check_dataset(tmp_path)
    found = {x.image.parent.parent.name: len(x.instances) for records in index.splits.values() for x in records}
    assert found == {f'video {number}': len(scene.things) for number, scene in enumerate(scenes)}
