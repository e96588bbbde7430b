"""Images with masks, and class folders."""

import shutil

import numpy as np
import pytest
from PIL import Image
from toolbox import class_folders, mmgvt

from mmgvt.data.check import check_dataset
from mmgvt.data.io.model_input import read_pixels
from mmgvt.mm.datasets import LoadLabelMap

pytestmark = pytest.mark.integration


def pairs(root, values, image='images/{}/{}.jpg', mask='masks/{}/{}.png', mode='L'):
    """Each mask has one column per value."""
    labels = Image.fromarray(np.tile(np.uint8(values), (6, 1)))
    if mode == 'P':
        labels.putpalette(list(range(255, -1, -1)) * 3)
    for split, name in ('train', 'a'), ('train', 'b é'), ('val', 'a'):
        for template, pil_image in (image, Image.new('RGB', labels.size)), (mask, labels.convert(mode)):
            path = root / template.format(split, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            pil_image.save(path)
    return root


def as_trained(root, ignore=None):
    index = check_dataset(root, ignore_label=ignore)
    assert (index.task, index.problems) == ('segmentation', [])
    assert [len(index.splits[split]) for split in ('train', 'val')] == [2, 1]
    return LoadLabelMap(index.labels)(dict(seg_map_path=index.splits['val'][0].mask))['gt_seg_map'][0].tolist()


@pytest.mark.parametrize(
    'naming',
    [
        {},
        dict(mode='P'),
        dict(mode='RGB'),
        dict(image='{}/images/{}.JPG', mask='{}/labels/{}.PNG'),
        dict(image='img_dir/{}/{}.png', mask='ann_dir/{}/{}.png'),
        dict(image='Images/{}/{}.jpeg', mask='Masks/{}/{}_mask.png'),
        dict(image='{}/{}.png', mask='{}annot/{}.png'),
    ],
    ids=str,
)
def test_usual_names_of_masks(tmp_path, naming):
    assert as_trained(pairs(tmp_path, [0, 1, 2, 255], **naming)) == [0, 1, 2, 255]


@pytest.mark.parametrize(
    ('values', 'ignore', 'wanted'),
    [
        ([0, 1], None, [0, 1]),
        ([0, 255], 'none', [0, 1]),
        ([0, 1, 2], '0', [255, 0, 1]),
        ([0, 1, 11], '11', [0, 1, 255]),
        ([10, 20, 40], None, [0, 1, 2]),
    ],
)
def test_labels_become_classes(tmp_path, values, ignore, wanted):
    assert as_trained(pairs(tmp_path, values), ignore) == wanted


@pytest.mark.parametrize('values', [[0, 255], [0, 128, 255]])
def test_a_class_is_never_erased_as_ignore(tmp_path, values):
    (problem,) = check_dataset(pairs(tmp_path, values)).problems
    assert 'a.png' in problem and '--ignore-label none' in problem


def test_class_names_and_labels_out_of_range(tmp_path):
    (pairs(tmp_path, [0, 1, 11]) / 'Classes.TXT').write_bytes('sky\r\nchaussée \r\n\r\n'.encode('utf-8-sig'))
    (problem,) = check_dataset(tmp_path).problems
    assert 'not in Classes.TXT (3)' in problem and 'a.png' in problem and '--ignore-label 11' in problem
    assert check_dataset(tmp_path, ignore_label='11').classes == ['sky', 'chaussée']


def test_every_faulty_pair_is_named(tmp_path, capsys):
    pairs(tmp_path, [0, 1, 2])
    Image.new('L', (9, 9)).save(tmp_path / 'masks/train/a.png')
    (tmp_path / 'masks/val/a.png').write_bytes(b'cut')
    shutil.copy(tmp_path / 'images/val/a.jpg', tmp_path / 'images/val/alone.jpg')
    assert mmgvt('check', tmp_path) == 1
    report = capsys.readouterr().out
    for fault in ('a.png says 9x9', 'unreadable (1): masks/val/a.png', 'left out (1): images/val/alone.jpg'):
        assert fault in report


def test_class_folders(tmp_path):
    class_folders(tmp_path)
    (tmp_path / 'val/light').rename(tmp_path / 'val/Light')
    for junk in '.DS_Store', '._0.png', 'Thumbs.db':
        (tmp_path / 'train/dark' / junk).write_text('junk')
    index = check_dataset(tmp_path)
    assert (index.task, index.classes, index.problems) == ('classification', ['dark', 'light'], [])
    assert {(r.image.parent.name, r.label) for r in index.splits['val']} == {('dark', 0), ('Light', 1)}
    (tmp_path / 'val/Light').rename(tmp_path / 'val/grey')
    assert 'no training folder (2): val/grey' in check_dataset(tmp_path).problems[0]


def test_a_few_grey_photos_among_colour_ones_are_read_as_colour(tmp_path):
    Image.new('L', (9, 9)).save(class_folders(tmp_path) / 'train/dark/grey.png')
    index = check_dataset(tmp_path)
    assert (index.channels, index.is_rgb, index.problems) == (3, True, [])


def test_deep_images_keep_their_values(tmp_path):
    pixels = np.arange(12 * 10 * 5, dtype=np.uint16).reshape(12, 10, 5) * 100
    Image.fromarray(pixels[..., 0]).save(tmp_path / 'deep.png')
    assert np.array_equal(read_pixels(tmp_path / 'deep.png'), pixels[..., :1])
    tifffile = pytest.importorskip('tifffile')
    for channels in 3, 5:
        tifffile.imwrite(tmp_path / 'bands.tif', pixels[..., :channels], photometric='rgb', planarconfig='contig')
        assert np.array_equal(read_pixels(tmp_path / 'bands.tif'), pixels[..., :channels])


def test_an_empty_or_absent_folder(tmp_path, capsys):
    assert mmgvt('check', tmp_path) == 1
    assert mmgvt('check', tmp_path / 'absent') == 2
    assert 'no data folder' in capsys.readouterr().err
