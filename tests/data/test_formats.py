"""One random data set gives the same labels in every format that can hold it."""

import json
import tempfile
from pathlib import Path

import exports
import numpy as np
import pytest
from exports import BOXES, INSTANCES, SEMANTIC, scenes_of
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from probes import At
from toolbox import mmgvt, scalars, small_config

from mmgvt.data import check_dataset
from mmgvt.data.unlabelled import list_images
from mmgvt.data.validate.semantic import read_class_ids

NAMES = st.lists(
    st.sampled_from(['007', 'no', 'train', 'été', 'two words', 'Zebra']), min_size=2, max_size=4, unique=True
)


def named(writer):
    return writer.__name__


def written(writer, root, seed, names):
    names = sorted(names, key=str.casefold)
    names = list(exports.CITYSCAPES_THINGS)[: len(names)] if writer is exports.cityscapes else names
    scenes = scenes_of(seed, names)
    writer(Path(root), scenes, names)
    return scenes, names


def pairs(index, scenes):
    records = [(split, record) for split in ('train', 'val') for record in index.splits[split]]
    assert [(split, record.image.stem.split('_')[0]) for split, record in records] == [scene[:2] for scene in scenes]
    return zip((record for _, record in records), scenes)


@pytest.mark.parametrize('writer', [*BOXES, *INSTANCES], ids=named)
@settings(max_examples=6)
@given(st.integers(0, 1000), NAMES)
def test_every_format_gives_the_same_objects(writer, seed, names):
    with tempfile.TemporaryDirectory() as root:
        scenes, names = written(writer, root, seed, names)
        index = check_dataset(root, 'detection')
        assert (index.problems, index.format) == ([], {**BOXES, **INSTANCES}[writer])
        assert (index.classes, index.has_masks) == (names, writer in INSTANCES)
        for record, scene in pairs(index, scenes):
            found = sorted(record.instances, key=lambda each: tuple(each.box))
            wanted = sorted(scene.things, key=lambda thing: thing.box)
            assert [(names[each.label], tuple(each.box), each.crowd) for each in found] == [(*x, False) for x in wanted]
            for each, thing in zip(found, wanted) if writer in INSTANCES else ():
                assert np.array_equal(exports.decode_mask(each.mask, scene.size), thing.pixels(scene.size))
        assert list_images(root) == {split: [r.image for r in index.splits[split]] for split in ('train', 'val')}


@pytest.mark.parametrize('writer', SEMANTIC, ids=named)
@settings(max_examples=6)
@given(st.integers(0, 1000), NAMES)
def test_every_format_gives_the_same_label_maps(writer, seed, names):
    with tempfile.TemporaryDirectory() as root:
        scenes, names = written(writer, root, seed, names)
        index, is_city = check_dataset(root), writer is exports.cityscapes
        assert (index.problems, index.task, index.format) == ([], 'segmentation', SEMANTIC[writer])
        assert len(index.classes) == 19 if is_city else index.classes == ['background', *names]
        for record, scene in pairs(index, scenes):
            wanted = np.array([index.classes.index(x) for x in ('road' if is_city else 'background', *names)])
            wanted = wanted[scene.classes(names)]
            wanted[-1] = 255 if is_city else wanted[-1]
            assert np.array_equal(read_class_ids(record.mask, index.labels), wanted)


@pytest.mark.integration
@pytest.mark.parametrize(
    ('kind', 'writer'),
    [
        *(
            ('detector', x)
            for x in (exports.cvat_brush, exports.yolo_boxes, exports.voc_boxes, exports.labelme, exports.cvat_masks)
        ),
        *(('segmentor', x) for x in (exports.cvat_masks, exports.roboflow_masks, exports.cityscapes, exports.ade20k)),
    ],
    ids=lambda value: getattr(value, '__name__', value),
)
def test_each_format_takes_a_training_step(tmp_path, kind, writer):
    written(writer, tmp_path / 'data', 0, ['cat', 'dog'])
    config, seen = small_config(kind, tmp_path, custom_hooks=[dict(type='At', step=1)]), []
    At.action = lambda runner: seen.append(runner.train_dataloader.dataset[0]['data_samples'])
    assert mmgvt('train', config, '--data', tmp_path / 'data', '--iters', 1, '--work-dir', tmp_path / 'run') == 0
    assert scalars(tmp_path / 'run', 'loss')[1] > 0
    if kind == 'segmentor':
        assert seen[0].gt_sem_seg.data.lt(255).any()
    else:
        assert ('masks' in seen[0].gt_instances) == (writer in INSTANCES) and not len(seen[0].ignored_instances)
    if (kind, writer) == ('segmentor', exports.cvat_masks):  # its label maps have the masks' own colours
        model, image = (tmp_path / 'run/segmentor.py', tmp_path / 'run/iter_1.pth'), tmp_path / 'data/JPEGImages/v0.png'
        assert mmgvt('predict', *model, image, '--out', tmp_path / 'out') == 0
        colours = {colour for _, colour in Image.open(tmp_path / 'out/v0.png.labels.png').getcolors()}
        assert colours <= set(map(tuple, exports.VOC_PALETTE[:3].tolist()))


def test_check_lists_the_tasks_and_counts_the_objects(tmp_path, capsys):
    scenes, names = written(exports.cvat_masks, tmp_path, 3, ['cat', 'dog'])
    assert mmgvt('check', tmp_path) == 0
    assert 'It also serves detection (instance masks)' in capsys.readouterr().out
    assert mmgvt('check', tmp_path, '--task', 'detection', '--json') == 0
    report = json.loads(capsys.readouterr().out)
    assert [report[key] for key in ('task', 'layout', 'classes', 'problems')] == [
        'detection',
        'instance masks',
        names,
        [],
    ]
    for split, images in ('train', 4), ('val', 2):
        things = [thing.name for scene in scenes if scene.split == split for thing in scene.things]
        assert report['splits'][split] == dict(images=images, objects={name: things.count(name) for name in names})


@pytest.mark.parametrize('task', ['detection', 'segmentation'])
def test_show_dir_tints_what_is_labelled_and_is_not_read_as_data(tmp_path, task):
    scenes = [scene._replace(pixels=scene.pixels // 32) for scene in scenes_of(1, ['cat', 'dog'])]
    exports.index_masks(tmp_path, scenes, ['cat', 'dog'])
    flags = (
        '--task',
        task,
        '--show-dir',
        tmp_path / 'shown',
        *(['--ignore-label', 'background'] * (task != 'detection')),
    )
    assert mmgvt('check', tmp_path, *flags) == mmgvt('check', tmp_path, *flags) == 0
    for scene in scenes:
        pil_image = np.asarray(Image.open(tmp_path / f'shown/{scene.split}/images/{scene.split}/{scene.name}.png.jpg'))
        is_thing = scene.numbers() > 0
        assert np.median(pil_image.max(2)[is_thing]) > 60 > np.median(pil_image.max(2)[~is_thing])


@pytest.mark.parametrize(
    ('file', 'content', 'name'),
    [
        ('annotations.xml', '<annotations><image name="0.png"/></annotations>', "CVAT's own XML"),
        ('annotations/default.json', dict(info={}, categories={}, items=[]), "Datumaro's JSON"),
        ('project.json', [dict(annotations=[dict(result=[dict(from_name='label')])])], "Label Studio's JSON"),
        ('_annotations.csv', 'filename,class,xmin,ymin,xmax,ymax', 'a CSV table'),
    ],
)
def test_another_format_is_refused_by_name(tmp_path, file, content, name):
    for number in range(3):
        exports.save(tmp_path / f'images/{number}.png', exports.noise(np.random.default_rng(number)))
    assert check_dataset(tmp_path).format == 'unlabelled images'
    exports.save(tmp_path / file, content)
    assert all(name in check_dataset(tmp_path, task).problems[0] for task in (None, 'detection', 'classification'))


def test_folders_that_are_only_named_like_masks_are_classes(tmp_path):
    for number, name in enumerate(['with_mask', 'without_mask', 'train', 'face'] * 3):
        exports.save(tmp_path / f'{name}/{number // 4}.png', exports.noise(np.random.default_rng(number)))
    index = check_dataset(tmp_path)
    assert (index.task, index.problems) == ('classification', [])
    assert index.classes == ['face', 'train', 'with_mask', 'without_mask']
    assert sum(map(len, list_images(tmp_path).values())) == 12


def test_a_class_may_be_named_valid(tmp_path):
    for number, name in enumerate(['valid', 'invalid'] * 2):
        exports.save(tmp_path / f'{name}/{number}.png', exports.noise(np.random.default_rng(number)))
    assert check_dataset(tmp_path).classes == ['invalid', 'valid']


@pytest.mark.parametrize('writer', [exports.voc_boxes, exports.cvat_masks, exports.cityscapes], ids=named)
def test_no_other_format_passes_as_classes(tmp_path, writer):
    written(writer, tmp_path, 0, ['cat', 'dog'])
    assert 'no classification data' in check_dataset(tmp_path, 'classification').problems[0]
