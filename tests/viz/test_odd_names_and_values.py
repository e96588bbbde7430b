"""No odd name and no odd number costs the report, the history, the output of `check` or a drawing."""

import json
import math
import os
import sys
from dataclasses import replace
from io import BytesIO

import exports
import numpy as np
import pytest
from PIL import Image, ImageFont
from toolbox import class_folders, mmgvt, small_config

from mmgvt import api
from mmgvt.results import ClassificationResult, DetectionResult
from mmgvt.viz.report.accumulators import ConfusionMatrix, DetectionMatches
from mmgvt.viz.report.gallery import Example, Gallery
from mmgvt.viz.report.history import History, Step, Validation
from mmgvt.viz.report.page import Score, render
from mmgvt.viz.video import Frame, Video, writing_video

LATIN_1 = 'caf\udce9'  # as os.fsdecode gives the bytes caf\xe9
NAMES = [LATIN_1, 'half \ud83d', '猫', 'two\nlines', 'nul\0', '', '{0}%s', pytest.param('x' * 2_000_000, id='long')]
NUMBERS = [math.nan, math.inf, -math.inf, 1.7e308, 5e-324]
PIXELS = np.zeros((32, 48, 3), np.uint8)
needs_byte_names = pytest.mark.skipif(sys.platform != 'linux', reason='other systems refuse such names')


def strict_json(path):
    """Reads as a browser would."""
    document = json.loads(path.read_bytes(), parse_constant=pytest.fail)
    json.dumps(document, ensure_ascii=False).encode()
    return document


def classified(name='cat', score=1.0, pixels=PIXELS):
    return ClassificationResult(pixels, *pixels.shape[1::-1], [name], np.array([0]), np.array([score]))


def detected(boxes):
    count = len(boxes)
    return DetectionResult(PIXELS, 48, 32, ['cat'], np.array(boxes), np.ones(count), np.zeros(count, int), None, [1])


@pytest.mark.parametrize('name', NAMES, ids=ascii)
def test_any_name_reaches_the_page_and_the_history(tmp_path, name):
    confusion, gallery = ConfusionMatrix('Images', 'score'), Gallery()
    gallery.add([Example(confusion.add({(0, 0): 1}), name, classified(name), classified(name))])
    details = dict(confusion.details([name], {}), quality='score', **gallery.details())
    history = History([], [Validation(1, {name: 50.0})], details)
    history.write(tmp_path / 'history.json')
    page = render(name, name, {name: name}, [], history).encode()
    shown = {LATIN_1: r'caf\xe9', 'half \ud83d': r'half \ud83d'}.get(name, name)
    assert f'<h1>{shown}</h1>'.encode() in page and page.count(b'data:image/jpeg') == 2
    assert strict_json(tmp_path / 'history.json')['details']['rows'] == [[shown, 1, 100, 100, 100]]


@pytest.mark.parametrize('number', NUMBERS)
def test_any_number_reaches_the_page_and_the_history(tmp_path, number):
    gallery, path = Gallery(), tmp_path / 'history.json'
    gallery.add([Example(number, 'a.png', classified(score=number), classified())])
    validations = [Validation(1, {'AP': 0.5}), Validation(2, {'AP': number})]
    history = History(
        [Step(1, 2.0, number), Step(2, number, number)], validations, dict(gallery.details(), quality='F1')
    )
    history.write(path)
    assert strict_json(path)['steps'][1][1] == (number if math.isfinite(number) else None)
    resumed = History.read(path, 2)
    assert resumed.steps[1].loss == number or math.isnan(resumed.steps[1].loss)
    for each in history, resumed:
        page = render('run', '', {}, [Score('AP', 'box AP', 100)], each)
        assert 'Training loss' in page and 'Validation' in page and 'a.png: F1' in page
        assert not any(word in page.partition('<h1>')[2].partition('<img')[0] for word in ('nan', 'inf,'))


@pytest.mark.parametrize('number', NUMBERS)
def test_a_result_is_strict_json_whatever_its_numbers_and_names(tmp_path, number):
    path, written = tmp_path / 'results.json', number if math.isfinite(number) else None
    results = classified(LATIN_1, number), replace(detected([[0, 1, number, 3]]), scores=np.array([number]))
    path.write_text(json.dumps([result.to_dict() for result in results]))
    assert strict_json(path) == [
        dict(width=48, height=32, classes=[dict(name=r'caf\xe9', score=written)]),
        dict(width=48, height=32, objects=[dict(name='cat', score=written, box_xyxy=[0, 1, written, 3])]),
    ]


def test_an_image_with_no_score_is_the_worst():
    gallery = Gallery()
    for quality in 0.5, 0.9, math.nan, 0.1, 0.8, 0.3, 0.2, 0.7, 0.6, 0.4, math.nan:
        if gallery.admits(quality):
            gallery.add([Example(quality, str(quality), None, None)])
    assert [example.name for example in gallery.examples] == ['nan', 'nan', '0.1', '0.2', '0.6', '0.7', '0.8', '0.9']


@pytest.mark.parametrize('number', [math.nan, math.inf])
def test_a_box_that_is_not_finite_finds_no_object(number):
    matches = DetectionMatches()
    found = np.array([[number, number, number, number, 0, 0.9], [0, 0, 10, 10, 0, 0.8]])
    assert matches.add(found, np.array([[0.0, 0, 10, 10, 0, 0]])) == pytest.approx(2 / 3)
    assert matches.details(['cat'], {})['rows'] == [['cat', 1, 50, 50, 100]]


@pytest.mark.parametrize('number', NUMBERS)
def test_an_odd_box_leaves_the_others_drawn(number):
    drawn = np.asarray(detected([[20, 16, 40, 30], [number, number, number, number], [0, 0, 5, number]]).draw())
    assert drawn[30, 20:41].any(1).all()


def test_pixels_that_are_not_finite_leave_the_others_drawn():
    pixels = np.tile(np.linspace(0, 1, 96, dtype=np.float32)[:, None], (64, 1, 1))
    pixels[0, :2, 0] = math.nan, math.inf
    last_row = np.asarray(classified(pixels=pixels).draw())[-1, :, 0]
    assert last_row == pytest.approx(np.linspace(0, 255, 96), abs=5)


def test_the_bitmap_font_takes_any_name(monkeypatch):
    monkeypatch.setattr(ImageFont, 'load_default', getattr(ImageFont, 'load_default_imagefont', ImageFont.load_default))
    assert np.asarray(classified('猫').draw()).any()


def test_an_image_longer_than_a_jpeg_is_shrunk():
    assert Image.open(BytesIO(classified(pixels=np.zeros((4, 70_000, 3), np.uint8)).jpeg())).size == (35_000, 2)


@needs_byte_names
def test_check_prints_and_draws_any_name(tmp_path):
    root = class_folders(tmp_path / LATIN_1)
    for split in 'train', 'val':
        (root / split / 'dark').rename(root / split / LATIN_1)
    for number in range(2):
        exports.save(root / f'val/light/{"é" * 124}{number}.png', exports.noise(np.random.default_rng(number)))
    (root / f'train/light/{LATIN_1}.png').write_bytes(b'cut')
    index = api.check(root, show_dir=tmp_path / 'shown')
    assert index.classes == [LATIN_1, 'light'] and r'train/light/caf\xe9.png' in index.problems[0]
    assert rb'2 classes: caf\xe9, light' in index.report().encode()
    assert len(list(tmp_path.glob('shown/**/*.jpg'))) == sum(map(len, index.splits.values()))


@pytest.mark.parametrize('values', [[0, 255], range(0, 900, 3)], ids=['no classes', 'too many'])
def test_check_reports_masks_that_it_cannot_draw(tmp_path, capsys, values):
    mask = np.tile(np.repeat(np.array(values, np.uint16), 3), (8, 1))
    for number in range(3):
        exports.save(
            tmp_path / f'data/images/{number}.png', exports.noise(np.random.default_rng(number), *mask.shape[::-1])
        )
        exports.save(tmp_path / f'data/masks/{number}.png', mask)
    assert mmgvt('check', tmp_path / 'data', '--show-dir', tmp_path / 'shown') == 1
    assert 'PROBLEM' in capsys.readouterr().out and len(list(tmp_path.glob('shown/**/*.jpg'))) == 3


@needs_byte_names
def test_a_video_may_have_any_name(tmp_path):
    with writing_video(tmp_path / f'{LATIN_1}.mp4', 5) as add:
        add(Frame(0, PIXELS))
    assert os.listdir(os.fsencode(tmp_path)) == [b'caf\xe9.mp4'] and len(list(Video(tmp_path / f'{LATIN_1}.mp4'))) == 1


@needs_byte_names
@pytest.mark.integration
def test_a_run_on_undecodable_names_has_a_whole_report(tmp_path):
    root, run = class_folders(tmp_path / 'data'), tmp_path / 'run'
    for split in 'train', 'val':
        folder = (root / split / 'dark').rename(root / split / LATIN_1)
        (folder / '0.png').rename(folder / f'{LATIN_1}.png')
    assert mmgvt('train', small_config('classifier', tmp_path), '--data', root, '--iters', 1, '--work-dir', run) == 0
    assert r'xe9.png: score of the true class' in (run / 'report.html').read_text(encoding='utf-8')
    assert strict_json(run / 'history.json')['details']['rows'][0][0] == r'caf\xe9'
    assert mmgvt('predict', run, folder / f'{LATIN_1}.png', '--out', tmp_path / 'out') == 0
    assert strict_json(tmp_path / f'out/{LATIN_1}.png.json')['image'] == r'caf\xe9.png'
