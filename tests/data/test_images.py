"""Every image is read in one way, or reported."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from exports import noise, save
from mmcv.transforms import LoadImageFromFile
from PIL import Image

from mmgvt.data import check_dataset
from mmgvt.data.io.image_info import read_image_info
from mmgvt.data.io.model_input import read_pixels
from mmgvt.mm.datasets import DECODING_BACKEND_ARGS

pytestmark = pytest.mark.integration
RANDOM = np.random.default_rng(0)


def two_classes(root, count=3, suffix='jpg', size=(48, 32)):
    for number in range(2 * count):
        save(root / f'{"ab"[number % 2]}/{number}.{suffix}', noise(RANDOM, *size))
    return root


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'webp', 'tif'])
@pytest.mark.parametrize('orientation', [1, 3, 6, 7])
def test_checking_and_training_turn_an_image_alike(tmp_path, suffix, orientation):
    exif, stored = Image.Exif(), np.zeros((32, 48, 3), np.uint8)
    exif[274], stored[:16, :16] = orientation, (255, 0, 0)
    path = (
        save(tmp_path / f'a.{suffix}', stored, exif=exif, quality=100)
        if suffix != 'tif'
        else save(tmp_path / 'a.tif', stored, exif=exif)
    )
    wanted = {1: stored, 3: np.rot90(stored, 2), 6: np.rot90(stored, -1), 7: np.rot90(stored, 2).transpose(1, 0, 2)}[
        orientation
    ]
    loaded = LoadImageFromFile(backend_args=DECODING_BACKEND_ARGS)(dict(img_path=str(path)))['img'][..., ::-1]
    assert read_image_info(path).size == wanted.shape[1::-1] and np.abs(loaded.astype(int) - wanted).mean() < 8


def test_a_deep_colour_png_keeps_its_values(tmp_path):
    pixels = RANDOM.integers(0, 4096, (6, 32, 48, 3), np.uint16)
    for number, path in enumerate(sorted(two_classes(tmp_path, suffix='png').glob('*/*'))):
        cv2.imwrite(str(path), pixels[number, ..., ::-1])
    index = check_dataset(tmp_path)
    assert (index.is_rgb, index.channels, index.problems) == (False, 3, [])
    assert np.array_equal(read_pixels(tmp_path / 'a/0.png'), pixels[0])


def test_a_gif_is_read_and_a_heic_is_reported(tmp_path):
    (two_classes(tmp_path, suffix='gif') / 'a/phone.HEIC').write_bytes(b'\0\0\0\x18ftypheic')
    index = check_dataset(tmp_path)
    assert sum(map(len, index.splits.values())) == 6 and 'phone.HEIC' in index.notes[0]
    for number in range(9):
        (tmp_path / f'b/{number}.heic').write_bytes(b'\0\0\0\x18ftypheic')
    assert 'Convert them' in check_dataset(tmp_path).problems[0]


DAMAGE = dict(
    cut=lambda data: data[:-900],
    gap=lambda data: data[:3000] + data[6000:],
    zeroed=lambda data: data[:3000] + bytes(4096) + data[7096:],
)


@pytest.mark.parametrize('count', [2, pytest.param(110, marks=pytest.mark.slow)], ids=['alone', 'in processes'])
def test_damage_inside_a_jpeg_is_found(tmp_path, count, capfd):
    two_classes(tmp_path, count)
    for name, damage in {**DAMAGE, 'padded': lambda data: data[:-2] + b'\0' * 8 + data[-2:] + b'trailer'}.items():
        path = save(tmp_path / f'a/{name}.jpg', noise(RANDOM, 160, 160))
        path.write_bytes(damage(path.read_bytes()))
    (problem,) = check_dataset(tmp_path).problems
    assert 'damaged or unreadable (3)' in problem and all(f'{name}.jpg' in problem for name in DAMAGE)
    assert 'Corrupt' not in capfd.readouterr().err


@pytest.mark.parametrize('side', [12_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    header = b'IHDR' + struct.pack('>IIBBBBB', side, side, 8, 2, 0, 0, 0)
    chunks = (struct.pack('>I', len(x) - 4) + x + struct.pack('>I', zlib.crc32(x)) for x in (header, b'IDAT', b'IEND'))
    (two_classes(tmp_path) / 'a/huge.png').write_bytes(b'\x89PNG\r\n\x1a\n' + b''.join(chunks))
    assert 'more than 100,000,000 pixels' in check_dataset(tmp_path).problems[0]


def test_links_that_lead_nowhere(tmp_path):
    (two_classes(tmp_path) / 'a/up').symlink_to(tmp_path)
    (tmp_path / 'loop').symlink_to(tmp_path / 'loop')
    assert not check_dataset(tmp_path).problems
    (tmp_path / 'a/self.jpg').symlink_to(tmp_path / 'a/self.jpg')
    assert 'self.jpg' in check_dataset(tmp_path).problems[0]
