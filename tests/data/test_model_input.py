"""A model records its input, and any image is converted to that or refused."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import tifffile
from exports import noise, save
from PIL import Image

from mmgvt.data import check_dataset
from mmgvt.data.io.image_info import read_image_info
from mmgvt.data.io.model_input import ModelInput, read_pixels
from mmgvt.errors import InputError

RANDOM = np.random.default_rng(0)
COLOUR = noise(RANDOM, 24, 16)
GREY, DEEP = COLOUR[..., 0], RANDOM.integers(0, 4096, (16, 24, 3), np.uint16)
TWELVE_BITS = ModelInput(1, 'uint16', (0, 4095), min_peak=3000)
HEIGHTS = ModelInput(1, 'float32', (0, 255), nodata=-1, min_peak=200)


def nodata_tag(value):
    return [(42113, 's', 0, str(value), True)]


def check_images(root, write, suffix='tif'):
    """Checks two class folders of the images that `write(path, number)` makes."""
    for number in range(6):
        (root / 'ab'[number % 2]).mkdir(exist_ok=True)
        write(root / f'{"ab"[number % 2]}/{number}.{suffix}', number)
    return check_dataset(root)


@pytest.mark.parametrize('channels', [1, 3])
@pytest.mark.parametrize('mode', ['L', 'LA', 'RGB', 'RGBA', 'P', '1'])
def test_a_file_a_pil_image_and_an_array_give_the_same_pixels(tmp_path, mode, channels):
    image = Image.fromarray(COLOUR).convert(mode)
    image.save(path := tmp_path / 'a.png')
    wanted = np.atleast_3d(image.convert('RGB').convert('L' if channels == 1 else 'RGB'))
    arrays = [] if mode in ('P', 'LA') else [np.asarray(image)]
    for source in [path, str(path), Image.open(path), image, *arrays]:
        assert np.array_equal(ModelInput(channels).convert(source), wanted)


def test_a_pil_image_of_deep_colour_keeps_its_low_bytes_and_an_edited_one_its_edits(tmp_path):
    cv2.imwrite(str(tmp_path / 'a.png'), DEEP[..., ::-1])
    assert np.array_equal(ModelInput(3, 'uint16', (0, 4095)).convert(Image.open(tmp_path / 'a.png')), DEEP)
    edited = Image.open(save(tmp_path / 'b.png', COLOUR))
    edited.putpixel((0, 0), (1, 2, 3))
    assert ModelInput().convert(edited)[0, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ('model_input', 'pixels'),
    [
        (ModelInput(1), GREY / 255),
        (ModelInput(1), GREY * np.uint16(257)),
        (ModelInput(), COLOUR.astype(np.float32)),
        (ModelInput(4), COLOUR),
        (ModelInput(), COLOUR.transpose(2, 0, 1)),
        (TWELVE_BITS, GREY),
        (TWELVE_BITS, DEEP[..., 0] * np.uint16(16)),
        (TWELVE_BITS, DEEP[..., 0] / 4095),
        (TWELVE_BITS, DEEP),
        (HEIGHTS, GREY / 255),
        (ModelInput(1, 'float32', (0, 1), min_peak=1), GREY.astype(np.float32)),
    ],
)
def test_other_pixels_are_refused_with_what_the_model_takes(model_input, pixels):
    with pytest.raises(InputError, match=rf'takes {model_input.channels} channel\(s\) of {model_input.dtype}'):
        model_input.convert(pixels)


def test_the_same_values_pass_in_any_type_and_so_do_dark_images_and_hot_pixels():
    band, hot = DEEP[..., :1], DEEP[..., :1].copy()
    hot[0, 0] = 65535
    for pixels in band.astype('>u2'), band.astype(np.int64), band.astype(float), band // 400, hot:
        assert np.array_equal(TWELVE_BITS.convert(pixels), pixels)
    assert np.array_equal(TWELVE_BITS.convert(band.repeat(3, 2)), band)


@pytest.mark.parametrize('mark', [-1, -9999, np.nan, np.inf, np.finfo(np.float32).min, -1e300, 'masked'])
def test_a_missing_value_becomes_nan(mark):
    pixels, is_missing = np.ma.array(GREY, float), RANDOM.random(GREY.shape) < 0.3
    pixels[is_missing] = np.ma.masked if mark == 'masked' else mark
    found = HEIGHTS.convert(pixels if mark == 'masked' else pixels.data)[..., 0]
    assert np.array_equal(found, np.where(is_missing, np.nan, GREY), equal_nan=True)


@pytest.mark.parametrize(
    ('dtype', 'bands', 'nodata'), [('u2', 1, 65535), ('i2', 1, -1), ('f4', 1, -99.9), ('f8', 5, 0)]
)
def test_the_record_has_the_type_the_range_and_the_nodata(tmp_path, dtype, bands, nodata):
    def write(path, number):
        pixels = RANDOM.integers(20, 90, (16, 24, bands)).astype(dtype)
        pixels[0], pixels[1, 0], pixels[1, 1] = nodata, 10 + number, 100 + number
        options = dict(photometric='minisblack', planarconfig='contig' if bands > 1 else None)
        tifffile.imwrite(path, pixels.squeeze(), extratags=nodata_tag(nodata), **options)

    index = check_images(tmp_path, write)
    assert not index.problems and any('nodata' in note for note in index.notes)
    assert index.model_input == ModelInput(bands, np.dtype(dtype).name, (10, 105), nodata, 100)
    stored = ModelInput(**json.loads(json.dumps(index.model_input.to_dict())))
    assert np.isnan(stored.convert(tifffile.imread(tmp_path / 'a/0.tif'))).sum() == 24 * bands


@pytest.mark.parametrize(
    ('alpha', 'channels'),
    [
        (np.where(np.arange(24) == 0, 254, 255), 3),
        (np.full(24, 128), 3),
        (np.array([0] * 14 + [90, 180] + [255] * 8), 3),  # a cut-out with a soft edge
        (np.arange(24) * 10, 4),  # infrared
    ],
)
def test_alpha_is_a_channel_only_if_it_holds_data(tmp_path, alpha, channels):
    def write(path, number):
        band = np.broadcast_to(alpha if number else 255, (16, 24))
        save(path, np.dstack([noise(RANDOM, 24, 16), band]).astype(np.uint8))

    index = check_images(tmp_path, write, 'png')
    assert (index.problems, index.channels) == ([], channels)
    assert check_dataset(tmp_path, channels=4).model_input.convert(tmp_path / 'a/0.png').shape == (16, 24, 4)


def test_floats_among_integers_are_a_problem(tmp_path):
    index = check_images(tmp_path, lambda path, number: np.save(path, DEEP + number if number else DEEP / 4095), 'npy')
    assert 'unlike the rest' in index.problems[0] and '0.npy' in index.problems[0]


def with_overviews(path, pixels, **options):
    with tifffile.TiffWriter(path) as file:
        file.write(pixels, metadata=None, **options)
        file.write(pixels[::2, ::2], metadata=None, subfiletype=1, **options)


def as_planes(path, pixels, **options):
    tifffile.imwrite(path, pixels.transpose(2, 0, 1), photometric='minisblack', metadata=None, **options)


BANDS = RANDOM.integers(0, 999, (16, 24, 30), np.uint16)
TIFFS = {
    'deep LZW': (DEEP, tifffile.imwrite, dict(compression='lzw', predictor=True)),
    'floats in tiles': (DEEP / np.float32(7), tifffile.imwrite, dict(compression='zstd', tile=(16, 16), predictor=3)),
    'big-endian floats': (GREY / np.float32(7), tifffile.imwrite, dict(byteorder='>', compression='zlib')),
    'signed bytes': (GREY.view(np.int8), tifffile.imwrite, {}),
    'overviews': (COLOUR, with_overviews, dict(compression='lzw')),
    'deep overviews': (DEEP, with_overviews, dict(photometric='rgb')),
    'more planes than rows': (BANDS, as_planes, dict(planarconfig='separate')),
    'a page for each band': (BANDS, as_planes, {}),
    'a strip': (BANDS[:3, :, :5], tifffile.imwrite, dict(photometric='minisblack', planarconfig='contig')),
    'infrared': (np.dstack([COLOUR, GREY]), tifffile.imwrite, dict(photometric='rgb', extrasamples=[0])),
}


@pytest.mark.parametrize('kind', TIFFS)
def test_a_sound_tiff_is_read_exactly(tmp_path, kind):
    pixels, write, options = TIFFS[kind]
    write(tmp_path / 'a.tif', pixels, **{'photometric': 'rgb'} if 'tile' in options else {}, **options)
    assert np.array_equal(read_pixels(tmp_path / 'a.tif'), np.atleast_3d(pixels))
    info = read_image_info(tmp_path / 'a.tif')
    assert (info.size, info.is_8_bit) == (pixels.shape[1::-1], pixels.dtype == np.uint8)


@pytest.mark.parametrize('orientation', range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_its_mask(tmp_path, orientation):
    tags = [(274, 'H', 1, orientation, True)]
    tifffile.imwrite(tmp_path / 'deep.tif', COLOUR.astype(np.uint16), photometric='rgb', extratags=tags)
    tifffile.imwrite(tmp_path / 'bytes.tif', COLOUR, extratags=tags)
    assert np.array_equal(read_pixels(tmp_path / 'deep.tif'), read_pixels(tmp_path / 'bytes.tif'))


def test_a_tiff_that_cannot_be_used_gets_its_true_remedy(tmp_path, monkeypatch):
    index = check_images(tmp_path, lambda path, _: tifffile.imwrite(path, np.stack([COLOUR, COLOUR])))
    assert 'file of its own' in index.problems[0]
    monkeypatch.setitem(sys.modules, 'tifffile', None)
    assert 'pip install tifffile' in check_dataset(tmp_path).problems[0]


def test_threads_get_their_own_verdicts_on_jpegs(tmp_path, capfd):
    content = save(tmp_path / 'good.jpg', noise(RANDOM, 160, 160)).read_bytes()
    (tmp_path / 'bad.jpg').write_bytes(content[:3000] + content[6000:])

    def is_read(source):
        try:
            return ModelInput().convert(source) is not None
        except InputError:
            return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_read, [tmp_path / 'good.jpg', tmp_path / 'bad.jpg'] * 40)) == [True, False] * 40
    assert not is_read(Image.open(tmp_path / 'bad.jpg')) and not capfd.readouterr().err


@pytest.mark.parametrize('mode', ['L', 'RGB', 'CMYK'])
@pytest.mark.parametrize('options', [{}, dict(progressive=True), dict(subsampling=1)])
def test_a_jpeg_has_the_pixels_that_pillow_gives(tmp_path, mode, options):
    Image.fromarray(noise(RANDOM, 203, 101)).convert(mode).save(path := tmp_path / 'a.jpg', **options)
    assert np.abs(ModelInput().convert(path).astype(int) - Image.open(path).convert('RGB')).max() <= 1
    assert read_image_info(path).size == (203, 101)
