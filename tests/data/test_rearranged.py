"""However a data set's folders and files are renamed, nested and mixed, it is read right or not at all."""

import os
import random
import shlex
from collections import Counter
from itertools import product
from pathlib import Path
from typing import NamedTuple

import exports
import numpy as np
import pytest
from exports import save, scenes_of

from mmgvt.data import check_dataset
from mmgvt.data.validate.semantic import read_class_ids

NAMES = ['cat', 'dog', 'eel']
SEEDS = range(int(os.environ.get('MMGVT_REARRANGEMENTS', '12')))
HARD_CASES = [('masks', 141), ('masks', 142), ('instances', 156), ('yolo', 115), ('labelme', 124), ('coco', 22)]
HARD_CASES += [('masks', 10021), ('instances', 20161), ('yolo', 30023), ('voc', 71058), ('masks', 82055)]
FOLDERS = ['data', 'raw', 'Set 1', 'été', 'Ground Truth', 'Original', 'x', '-new', 'v2', "it's [1]"]
FOLDERS += ['images', 'Imgs', 'masks', 'labels', 'annotations', 'gt', 'seg']
SPLITS = dict(train=['train', 'Training', 'train2017', 'train_set'], val=['val', 'valid', 'Validation', 'dev'])
AFFIXES = ['{}_mask', '{}_gt', '{}_segmentation', '{}-truth', '{}_L', '{}_manual1', 'gt_{}', 'target-{}']
CLUTTER = {'README.md': 'Cats', 'LICENSE': 'MIT', 'Thumbs.db': 'x', '.DS_Store': 'x', 'tools/split.py': 'pass'}


def semantic_mask(scene):
    return scene.classes(NAMES)


def labelme_shapes(scene):
    points = [np.reshape(thing.outline, (-1, 2)).tolist() for thing in scene.things]
    return dict(shapes=[dict(label=thing.name, points=each) for thing, each in zip(scene.things, points)])


class Kind(NamedTuple):
    task: str
    suffix: str = ''  # of each image's label file
    content: object = None  # that file's, for a scene
    classes: tuple = ()  # the lines of classes.txt


KINDS = {
    'masks': Kind('segmentation', '.png', semantic_mask, ('background', *NAMES)),
    'instances': Kind('detection', '.png', lambda scene: scene.numbers()),
    'yolo': Kind('detection', '.txt', lambda scene: exports.yolo_lines(scene, NAMES, False), tuple(NAMES)),
    'voc': Kind('detection', '.xml', exports.voc_xml),
    'labelme': Kind('detection', '.json', labelme_shapes),
    'coco': Kind('detection'),
    'classes': Kind('classification'),
}


def class_of(scene):
    return NAMES[int(scene.name[-1]) % len(NAMES)]


def write_labels(files, kind, scenes, place, affix='{}'):
    """`place` gives the folder of a split's labels."""
    if kind == 'coco':
        for split in {scene.split for scene in scenes}:
            chosen = [scene for scene in scenes if scene.split == split]
            files[place(split) / f'_{place(split).name}.json'] = exports.coco_document(chosen, NAMES)
    for scene in scenes if KINDS[kind].content else ():
        files[place(scene.split) / (affix.format(scene.name) + KINDS[kind].suffix)] = KINDS[kind].content(scene)


def rearranged(kind, scenes, chance):
    """Returns each file's content by its path, and whether the names still say which images are for validation."""

    def sometimes(share=0.25):
        return chance.random() < share

    names = chance.sample(FOLDERS, 7)
    images, labels = (names.pop() if sometimes(0.6) else usual for usual in ('photos', 'Annotation'))
    splits = {split: chance.choice(words) for split, words in SPLITS.items()}
    if lost := chance.sample(sorted(splits), chance.choice([0, 0, 0, 0, 1, 2])):
        splits.update({split: f'part {chance.choice("AB")}{split[0]}' for split in lost})
    order, files = chance.choice([1, -1]), {}

    def place(role):
        return lambda split: Path(*(role, splits[split])[::order])

    has_namesakes = sometimes()
    if has_namesakes:  # each split counts from 0
        scenes = [scene._replace(name=scene.name[1:]) for scene in scenes]
    for scene in scenes:
        home = Path(splits[scene.split], class_of(scene)) if kind == 'classes' else place(images)(scene.split)
        files[home / f'{scene.name}.png'] = scene
    is_beside, is_mask = sometimes(), KINDS[kind].suffix == '.png'
    affix = chance.choice(AFFIXES) if sometimes(0.4) or (is_beside and is_mask) else '{}'
    write_labels(files, kind, scenes, place(images if is_beside else labels), affix)
    if KINDS[kind].classes:
        files[Path('my names.txt' if sometimes() else 'classes.txt')] = '\n'.join(KINDS[kind].classes)
    if kind != 'classes' and sometimes():  # an older labelling, which lacks objects
        other = chance.choice([kind, *(['voc', 'labelme', 'coco'] * (KINDS[kind].task == 'detection'))])
        write_labels(files, other, [x._replace(things=x.things[:1]) for x in scenes], place(names.pop()))
    movable = [x for x in files if x.parts[:-1] and not (kind == 'coco' and x.suffix == '.json')]
    if not has_namesakes and sometimes():  # a few files of one folder move into a folder of their own
        folder, name = chance.choice(movable).parent, names.pop()
        moved = [path for path in movable if path.parent == folder and sometimes(0.4)]
        files = {(folder / name / x.name if x in moved else x): each for x, each in files.items()}
    for _ in range(chance.randrange(3)):  # all of one folder's files move into a new folder within it
        folder = chance.choice(sorted({parent for path in files for parent in path.parents}))
        inner = folder / (folder.name if folder.name and sometimes() else names.pop())
        files = {inner / x.relative_to(folder) if folder in x.parents else x: each for x, each in files.items()}
    if sometimes():
        files = {x.with_suffix(x.suffix.upper()): each for x, each in files.items()}
    files.update({Path(name): text for name, text in CLUTTER.items() if sometimes()})
    return files, not lost


def is_true(index, kind, files, root, has_splits):
    """Compares each image's labels with those of the scene that it shows."""
    records = [(split, record) for split, records in index.splits.items() for record in records]
    scenes = [files.get(record.image.relative_to(root)) for _, record in records]
    wanted = sorted(each.name for each in files.values() if isinstance(each, exports.Scene))
    classes = ['object'] if kind == 'instances' else list(KINDS[kind].classes or NAMES)
    if (index.task, index.classes, sorted(getattr(x, 'name', '') for x in scenes)) != (
        KINDS[kind].task,
        classes,
        wanted,
    ):
        return False
    for (split, record), scene in zip(records, scenes):
        if kind == 'classes':
            is_right = classes[record.label] == class_of(scene)
        elif kind == 'masks':
            is_right = np.array_equal(read_class_ids(record.mask, index.labels), semantic_mask(scene))
        else:
            things = Counter((name if kind != 'instances' else 'object', box) for name, box in scene.things)
            is_right = Counter((classes[each.label], tuple(each.box)) for each in record.instances) == things
        if not is_right or (has_splits and split != scene.split):
            return False
    return True


def printed_flags(index):
    """Returns the arguments that each printed line of flags gives, as a shell and the command would parse it."""
    for line in (line for line in index.report().splitlines() if line.startswith('  --format')):
        words, found = shlex.split(line, comments=True), dict(images=[], labels=[])
        for flag, value in zip(words[2::2], words[3::2]):
            found[flag[2:]].append(value)
        yield dict(found, format=words[1])


@pytest.mark.parametrize(('kind', 'seed'), [*product(KINDS, SEEDS), *HARD_CASES])
def test_a_rearranged_data_set_is_read_right_or_stops_with_flags_that_read_it_right(tmp_path, kind, seed):
    chance = random.Random(f'{kind} {seed}')
    files, has_splits = rearranged(kind, scenes_of(seed, NAMES, [('train', 6), ('val', 3)]), chance)
    for path, content in files.items():
        save(tmp_path / path, content.pixels if isinstance(content, exports.Scene) else content)
    # Masks alone do not say whether they hold classes or objects. The config does.
    task = KINDS[kind].task if kind == 'instances' or chance.random() < 0.5 else None
    index = check_dataset(tmp_path, task)
    assert sorted(index.roles) == sorted(files)
    if index.problems:
        readings = (check_dataset(tmp_path, task, **flags) for flags in printed_flags(index))
        assert any(not x.problems and is_true(x, kind, files, tmp_path, has_splits) for x in readings), index.report()
    else:
        assert is_true(index, kind, files, tmp_path, has_splits), index.report()
