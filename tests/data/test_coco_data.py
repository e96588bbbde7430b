"""COCO annotations as users really save them."""

import json
import shutil
import unicodedata
import zipfile

import pytest
from helpers import ROOT
from PIL import Image
from pycocotools import mask as rle
from toolbox import metrics, mmgvt, small_config

from mmgvt.data.check import check_dataset
from mmgvt.mm.config.fitting.detection import DetectionFitter
from mmgvt.utils import files

pytestmark = pytest.mark.integration
TRAIN, VAL = (f'annotations/instances_{split}2017.json' for split in ('train', 'val'))


@pytest.fixture
def folder(shapes, tmp_path):
    return shutil.copytree(shapes[0], tmp_path / 'my données')


def edit(folder, change, names=(TRAIN, VAL)):
    for name in names:
        document = json.loads((folder / name).read_text())
        change(document)
        (folder / name).write_text(json.dumps(document))


def result(folder):
    dataset_index = check_dataset(folder)
    assert dataset_index.problems == []
    indices = [DetectionFitter().annotations(dataset_index, split) for split in ('train', 'val')]
    for index in indices:  # which keeps the user's ids
        for key, field in ('categories', 'category_id'), ('images', 'image_id'):
            positions = {entry['id']: position for position, entry in enumerate(index[key], 1)}
            for entries, name in (index[key], 'id'), (index['annotations'], field):
                for entry in entries:
                    entry[name] = positions[entry[name]]
    return indices


def renumber(key, new):
    """Gives the categories, or the images, other ids."""

    def change(document):
        for entry in document[key]:
            entry['id'] = new(entry['id'])
        field = dict(categories='category_id', images='image_id')[key]
        for entry in document['annotations']:
            entry[field] = new(entry[field])

    return change


def each(key, **changes):
    def change(document):
        for entry in document[key]:
            entry.update({name: new(entry[name]) for name, new in changes.items() if new})
            for name in (name for name, new in changes.items() if not new):
                del entry[name]

    return change


@pytest.mark.parametrize(
    'change',
    [
        renumber('categories', lambda n: n - 1),
        renumber('categories', lambda n: 7 * n),
        renumber('images', lambda n: f'image-{n}'),
        lambda document: document['categories'].reverse(),
        lambda document: document['images'].reverse(),
        lambda document: document.pop('info'),
        each('images', file_name=lambda name: f'C:\\Users\\me\\{name}'),
        each('images', file_name=str.upper),
        each('images', width=None, height=None),
        each('images', width=str),
        each('annotations', id=lambda _: 1, category_id=str, image_id=float),
        each('annotations', id=None, area=None, iscrowd=None),
        each('annotations', segmentation=lambda polygons: polygons[0]),
        each('categories', name=lambda name: f' {name} '),
    ],
)
def test_a_harmless_variation_gives_the_clean_result(folder, shapes, change):
    edit(folder, change)
    assert result(folder) == result(shapes[0])


def test_validation_classes_are_matched_by_name(folder, shapes):
    edit(folder, renumber('categories', lambda n: 4 - n), [VAL])
    assert result(folder) == result(shapes[0])


@pytest.mark.parametrize('encoding', ['utf-8-sig', 'utf-16'])
def test_encodings_and_line_ends(folder, shapes, encoding):
    text = json.dumps(json.loads((folder / TRAIN).read_text()), indent=1).replace('\n', '\r\n')
    (folder / TRAIN).write_bytes(text.encode(encoding))
    assert result(folder) == result(shapes[0])


@pytest.mark.slow
def test_awkward_but_valid_data_trains_and_is_left_as_it_was(folder, tmp_path):
    def change(document):
        document['categories'][0]['name'] = "l'été {{fileDirname}}"
        document['annotations'] = [entry for entry in document['annotations'] if entry['image_id'] != 2]
        for entry in document['annotations'][::2]:
            mask = rle.merge(rle.frPyObjects(entry['segmentation'], 64, 64))
            entry['segmentation'] = dict(size=[64, 64], counts=mask['counts'].decode())
        document['images'][0]['file_name'] = f'é {document["images"][0]["file_name"]}'

    edit(folder, change)
    edit(folder, renumber('categories', lambda n: 5 * (n - 1)))
    for path in list(folder.rglob('*_0001.jpg')):
        path.rename(path.with_name(unicodedata.normalize('NFD', f'é {path.stem}.JPG')))
    before = {path: path.read_bytes() for path in folder.rglob('*.*')}
    config = small_config('detector', tmp_path)
    assert mmgvt('train', config, '--data', folder, '--epochs', 1, '--work-dir', tmp_path / 'run') == 0
    model = tmp_path / 'run/detector.py', tmp_path / 'run/epoch_1.pth'
    assert mmgvt('test', *model, '--work-dir', tmp_path / 'test', '--show-dir', tmp_path / 'show') == 0
    assert 'coco/segm_mAP' in metrics(tmp_path / 'test')
    assert before == {path: path.read_bytes() for path in folder.rglob('*.*')}


@pytest.mark.parametrize('kind', ['detector', 'cascade'])
def test_boxes_without_masks_train_a_box_detector(folder, tmp_path, kind):
    edit(folder, each('annotations', segmentation=lambda _: []))
    assert (
        mmgvt('train', small_config(kind, tmp_path), '--data', folder, '--iters', 1, '--work-dir', tmp_path / 'r') == 0
    )
    assert mmgvt('test', tmp_path / f'r/{kind}.py', tmp_path / 'r/iter_1.pth', '--tta', '--work-dir', tmp_path) == 0
    assert 'coco/bbox_mAP' in metrics(tmp_path) and 'coco/segm_mAP' not in metrics(tmp_path)


def test_all_problems_are_reported_at_once_and_nothing_is_trained(folder, tmp_path, capsys):
    def spoil(document):
        last = [entry for entry in document['annotations'] if entry['image_id'] > 4]
        last[0].update(bbox=[5, 5, -1, 3], segmentation=[])
        last[1]['segmentation'] = [[1, 2, 3, 4]]
        last[2]['category_id'] = 99
        last[3].update(bbox=[40, 40, 60, 60], segmentation=[])
        document['images'][3]['width'] = 100

    edit(folder, spoil, [TRAIN])
    edit(folder, lambda document: document['categories'][0].update(name='cat'), [VAL])
    images = sorted((folder / 'train2017').iterdir())
    images[0].unlink()
    images[1].write_bytes(images[1].read_bytes()[:-900])
    exif = Image.Exif()
    exif[274] = 6
    Image.new('RGB', (64, 32)).save(images[2], exif=exif)
    edit(folder, lambda document: document['images'][2].update(height=32), [TRAIN])
    assert mmgvt('check', folder) == 1
    report = capsys.readouterr().out.splitlines()
    for file, fault in (
        (images[0], 'are missing'),
        (images[1], 'unreadable'),
        (images[2], 'EXIF'),
        (images[3], 'says 100x64'),
        (folder / TRAIN, 'under a pixel'),
        (folder / TRAIN, '3 points or more'),
        (folder / TRAIN, 'category_id 99'),
        (folder / TRAIN, 'leave their images'),
        (folder / VAL, "['cat']"),
    ):
        assert any(file.name in line and fault in line for line in report), fault
    assert mmgvt('train', small_config('detector', tmp_path), '--data', folder, '--work-dir', tmp_path / 'run') == 2
    assert not (tmp_path / 'run').exists()


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (each('annotations', bbox=lambda box: [side / 64 for side in box], segmentation=None), 'not fractions'),
        (each('images', id=lambda _: 1), 'appear twice'),
        (lambda document: document.pop('categories'), '"categories" must be a list'),
        (each('annotations', segmentation=lambda _: dict(size=[64, 64], counts=[3, 4])), 'covers 7 pixels'),
    ],
)
def test_a_broken_file_gets_a_message(folder, change, message):
    edit(folder, change)
    assert message in check_dataset(folder).report()


def test_a_cut_file_gets_a_message(folder):
    (folder / TRAIN).write_text((folder / TRAIN).read_text()[:-20])
    assert 'not valid JSON' in check_dataset(folder).problems[0]


def test_without_a_validation_split_some_images_are_held_out(folder):
    (folder / VAL).unlink()
    train, val = ({image['file_name'] for image in split['images']} for split in result(folder))
    assert len(train | val) == 8 and val and not train & val


@pytest.mark.parametrize('has_checkpoint', [True, False])
def test_the_index_of_a_work_folder_is_not_data_even_without_digests(folder, shapes, has_checkpoint):
    with zipfile.ZipFile(ROOT / 'tests/fixtures/format_1_runs.zip') as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith('detector/data')])
    marker = folder / 'detector' / ('last_checkpoint' if has_checkpoint else '20250101_120000/20250101_120000.log')
    marker.parent.mkdir(exist_ok=True)
    marker.touch()
    assert result(folder) == result(shapes[0])


def test_a_users_annotations_named_like_an_index_are_data(folder, shapes):
    (folder / 'data').mkdir()
    for name, split in (TRAIN, 'train'), (VAL, 'val'):
        (folder / name).rename(folder / f'data/{split}.json')
    assert result(folder) == result(shapes[0])
    (folder / 'last_checkpoint').touch()  # a run in this folder writes its index beside them
    files.write_text(folder / 'data/train-0123abcd.json', (folder / 'data/train.json').read_text())
    assert result(folder) == result(shapes[0])
