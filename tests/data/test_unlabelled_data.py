"""Which images of a folder distillation trains on."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from toolbox import class_folders

from mmgvt.data.check import check_dataset
from mmgvt.data.unlabelled import list_images, validation_subset
from mmgvt.pretrain.datasets import LoadSquareCrop, UnlabelledImages

pytestmark = pytest.mark.integration
FORMAT_1_HELD_OUT = ['18.jpg', '6.jpg']  # of 0.jpg to 19.jpg, by version 0.2.0


def paths(index):
    return {split: {record.image for record in records} for split, records in index.splits.items() if split != 'test'}


def save_image(path, mode='RGB'):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, (40, 36)).save(path, 'JPEG' if mode == 'CMYK' else 'PNG')


def test_labelled_folders_are_split_as_fine_tuning_splits_them(shapes, tmp_path):
    no_validation = class_folders(tmp_path) / 'train'
    for folder, ignored in (shapes[0], None), (shapes[1], '0'), (tmp_path, None), (no_validation, None):
        found = paths(check_dataset(folder, 'distillation'))
        assert found == paths(check_dataset(folder, ignore_label=ignored)) and all(found.values())
        for split, images in found.items():
            dataset = UnlabelledImages(data_root=str(folder), test_mode=split == 'val')
            assert {row['img_path'] for row in dataset} == set(map(str, images))


def test_splits_that_share_a_folder_are_told_apart_by_their_annotation_files(tmp_path):
    for name in 'abcd':
        save_image(tmp_path / 'images' / f'{name}.PNG')
    save_image(tmp_path / 'Test' / 'e.png')
    for file, name in ('Valid.JSON', 'Images\\B.png'), ('image_info_test.json', 'c.PNG'):
        (tmp_path / file).write_text(json.dumps(dict(images=[dict(file_name=name)])), encoding='utf-8-sig')
    index = check_dataset(tmp_path, 'distillation')
    names = {split: sorted(path.stem for path in found) for split, found in paths(index).items()}
    assert names == dict(train=['a', 'd'], val=['b']) and '2 test images' in index.report()
    (tmp_path / 'Valid.JSON').write_text('{"images": [{"file_name": "a')
    assert 'not valid JSON in UTF-8 (1): Valid.JSON' in check_dataset(tmp_path, 'distillation').problems[0]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(['', 'train', 'val2017', 'testing', 'day']), max_size=12))
def test_no_image_is_both_trained_on_and_scored(tmp_path_factory, folders):
    root = tmp_path_factory.mktemp('set')
    for index, folder in enumerate(['train', 'train', 'test', *folders]):
        save_image(root / folder / f'{index}.jpg')
    train, val = ({path.relative_to(root) for path in found} for found in list_images(root).values())
    assert val and not train & val and {path.parts[0] for path in train} == {'train'}
    assert len(train | val) == 2 + folders.count('train') + folders.count('val2017')


def test_at_most_a_thousand_images_are_scored():
    assert 500 < len(validation_subset(list(range(2500)))) <= 1000


def test_a_dataset_of_format_1_keeps_its_hold_out(tmp_path):
    for index in range(20):
        save_image(tmp_path / f'{index}.jpg')
    held_out = UnlabelledImages(data_root=str(tmp_path), test_mode=True, holdout='format_1_holdout')
    assert [Path(row['img_path']).name for row in held_out] == FORMAT_1_HELD_OUT


def test_any_8_bit_image_is_read_as_colour_and_other_files_are_named(tmp_path):
    for mode in 'L', 'LA', 'P', 'RGBA', 'CMYK':
        save_image(tmp_path / f'mixed/{mode}.jpg', mode)
        assert LoadSquareCrop(32, True)(dict(img_path=tmp_path / f'mixed/{mode}.jpg'))['inputs'].shape == (3, 32, 32)
    assert not check_dataset(tmp_path / 'mixed', 'distillation').problems
    (tmp_path / 'mixed/cut.png').write_bytes(b'\x89PNG')
    assert 'unreadable (1): cut.png' in check_dataset(tmp_path / 'mixed', 'distillation').problems[0]
    (tmp_path / 'deep').mkdir()
    for name in 'ab':
        Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(tmp_path / f'deep/{name}.png')
    assert 'takes 8-bit' in check_dataset(tmp_path / 'deep', 'distillation').problems[-1]
