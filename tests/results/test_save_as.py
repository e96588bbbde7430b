"""`predict --save-as` writes data sets that `check`, pycocotools and supervision read back with the same labels."""

import itertools
import json
import shutil
import signal
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pycocotools import mask as rle
from pycocotools.coco import COCO
from toolbox import forget_managers, mmgvt

from mmgvt import Predictor, api
from mmgvt.data.validate.semantic import read_class_ids
from mmgvt.errors import InputError
from mmgvt.results import DetectionResult, SegmentationResult
from mmgvt.results.datasets import WRITERS
from mmgvt.results.datasets.base import flat_names
from mmgvt.results.datasets.shapes import joined, outlines
from mmgvt.viz.video import Frame, Video, writing_video

CLASSES = ['no', 'große Katze', '007']
# Each input, and its name in the data set. The first is stored on its side, and the last shows no object.
NAMES = {
    'a turned.jpg': 'a turned.jpg',
    'labels/1.jpg': 'labels__1.jpg',
    'test/1.jpg': 'test__1.jpg',
    'test/1.png': 'test__1-2.png',
    'val/deep/1.JPG': 'val__deep__1.JPG',
    'x.y.png': 'x.y.png',
    'z.png': 'z.png',
}
HEIGHT, WIDTH = 40, 56


def encoded(mask):
    code = rle.encode(np.asfortranarray(mask, np.uint8))
    return dict(size=code['size'], counts=code['counts'].decode())


def decoded(mask, height=HEIGHT, width=WIDTH):
    """Decodes polygons or RLE as training does."""
    coco = COCO()
    coco.imgs = {0: dict(height=height, width=width)}
    mask = mask if isinstance(mask, dict) else [list(polygon) for polygon in mask]
    return coco.annToMask(dict(image_id=0, segmentation=mask)).astype(bool)


def objects_of(number):
    """A ring with an island in its hole, a mask in two pieces, and a triangle in the image's corner."""
    masks = np.zeros((3, HEIGHT, WIDTH), bool)
    masks[0, 2:20, 2 + number : 22 + number], masks[0, 6:16, 6 + number : 18 + number] = True, False
    masks[0, 9:12, 10 + number : 13 + number] = True
    masks[1, 23:30, 1:12], masks[1, 31:38, 15 : 25 + number] = True, True
    masks[2, -18:, -18:] = np.tri(18, dtype=bool)[:, ::-1]
    return masks[: 0 if number == len(NAMES) - 1 else 3]


def boxes_of(masks):
    return np.reshape([rle.toBbox(encoded(mask)) for mask in masks], (-1, 4))


def detection(masks, with_masks=True, classes=CLASSES, category_ids=(4, 9, 7)):
    boxes, (count, height, width) = boxes_of(masks), masks.shape
    boxes[:, 2:] += boxes[:, :2]
    scores, codes = np.linspace(0.9, 0.5, count), list(map(encoded, masks)) if with_masks else None
    return DetectionResult(None, width, height, classes, boxes, scores, np.arange(count) % 3, codes, category_ids)


def segmentation(masks):
    class_ids = (masks * np.arange(1, len(masks) + 1)[:, None, None]).sum(0).astype(np.uint8)
    colours = np.array([[9, 9, 9], [200, 0, 0], [0, 90, 0], [0, 0, 70]], np.uint8)
    return SegmentationResult(None, WIDTH, HEIGHT, ['background', *CLASSES], class_ids, [0, 50, 100, 255], colours)


@pytest.fixture(scope='module')
def photos(tmp_path_factory):
    root, random = tmp_path_factory.mktemp('photos'), np.random.default_rng(0)
    for name in NAMES:
        image, exif = Image.fromarray(random.integers(0, 255, (HEIGHT, WIDTH, 3), np.uint8)), Image.Exif()
        if 'turned' in name:
            image, exif[274] = image.transpose(Image.Transpose.ROTATE_90), 6
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name, exif=exif)
    return [root / name for name in NAMES]


def save(kind, out, photos, results):
    writer, is_segmentor = WRITERS[kind](out, photos, results[0].classes), isinstance(results[0], SegmentationResult)
    writer.check_model(is_segmentor, is_segmentor or results[0].encoded_masks is not None)
    for photo, result in zip(photos, results):
        writer.add(photo, result)
    writer.finish()
    assert sorted(writer.written) == sorted(path for path in out.rglob('*') if path.is_file())
    return writer


def checked(out, **options):
    index = api.check(out, **options)
    assert not index.problems
    return index, {record.image.name: record for records in index.splits.values() for record in records}


@pytest.mark.parametrize(
    ('kind', 'with_masks'), [(kind, masks) for kind in WRITERS for masks in (True, False) if masks or kind != 'masks']
)
def test_check_reads_a_detectors_boxes_and_masks(tmp_path, photos, kind, with_masks):
    save(kind, tmp_path, photos, [detection(objects_of(number), with_masks) for number in range(len(photos))])
    index, records = checked(tmp_path, **(dict(task='detection') if kind == 'masks' else {}))
    assert set(records) == set(NAMES.values()) and index.has_masks == with_masks
    for number, (photo, name) in enumerate(zip(photos, NAMES.values())):
        masks, instances = objects_of(number), records[name].instances
        assert records[name].image.read_bytes() == photo.read_bytes()
        assert records[name].size == ImageOps.exif_transpose(Image.open(photo)).size
        assert [(index.classes[each.label], each.crowd) for each in instances] == [
            (name, False) for name in CLASSES[: len(masks)]
        ]
        np.testing.assert_allclose(np.reshape([each.box for each in instances], (-1, 4)), boxes_of(masks), atol=0.01)
        assert not with_masks or all((decoded(each.mask) == mask).all() for each, mask in zip(instances, masks))


@pytest.mark.parametrize('kind', WRITERS)
def test_check_reads_a_segmentors_regions(tmp_path, photos, kind):
    results = [segmentation(objects_of(number)) for number in range(len(photos))]
    save(kind, tmp_path, photos, results)
    index, records = checked(tmp_path)
    for name, result in zip(NAMES.values(), results):
        if kind == 'masks':
            found = np.array(index.classes)[read_class_ids(records[name].mask, index.labels, False)]
        else:
            found = np.full((HEIGHT, WIDTH), 'background', object)
            for each in records[name].instances:
                found[decoded(each.mask)] = index.classes[each.label]
        assert (found == np.array(result.classes)[result.class_ids]).all()


def test_pycocotools_reads_the_masks_in_the_training_ids(tmp_path, photos):
    save('coco', tmp_path, photos[:1], [detection(masks := objects_of(0))])
    coco = COCO(tmp_path / 'annotations/instances_default.json')
    entries = coco.imgToAnns[1]
    assert [(x['category_id'], coco.cats[x['category_id']]['name']) for x in entries] == list(zip((4, 9, 7), CLASSES))
    assert (np.stack(list(map(coco.annToMask, entries))) == masks).all()
    assert [(x['area'], x['score']) for x in entries] == list(zip(masks.sum((1, 2)), (0.9, 0.7, 0.5)))
    save('coco', tmp_path / 'from 0', photos[:1], [detection(masks, category_ids=(0, 1, 2))])
    assert COCO(tmp_path / 'from 0/annotations/instances_default.json').getCatIds() == [1, 2, 3]


@pytest.mark.parametrize('with_masks', [True, False])
@pytest.mark.parametrize('kind', ['coco', 'yolo', 'labelme'])
def test_supervision_reads_the_same_objects(tmp_path, photos, kind, with_masks):
    datasets = pytest.importorskip('supervision').DetectionDataset
    results = [detection(objects_of(number), with_masks) for number in range(len(photos))]
    save(kind, tmp_path, photos, results)
    places = dict(
        coco=['images/default', 'annotations/instances_default.json'],
        yolo=['images/train', 'labels/train', 'data.yaml'],
        labelme=['', ''],
    )
    dataset = getattr(datasets, f'from_{kind}')(*(str(tmp_path / place) for place in places[kind]))
    found = {path.rpartition('/')[2]: detections for path, detections in dataset.annotations.items()}
    for name, result in zip(NAMES.values(), results):
        assert [dataset.classes[label] for label in found[name].class_id] == result.names
        np.testing.assert_allclose(found[name].xyxy, result.boxes, atol=0.01)
        for theirs, mask in zip(found[name].mask, result.masks) if with_masks and len(result) else ():
            # It fills a polygon's outline too, which adds a pixel on two sides and shows YOLO's cut between pieces.
            grown = np.any([np.roll(mask, (down, right), (0, 1)) for down in (0, 1) for right in (0, 1)], 0)
            assert (theirs == mask).all() if kind == 'coco' else theirs[mask].all() and (theirs & ~grown).sum() <= 6


@given(seed=st.integers(0, 10_000), share=st.floats(0.1, 0.9), height=st.integers(1, 24), width=st.integers(1, 24))
def test_polygons_cover_exactly_the_pixels_of_any_mask(seed, share, height, width):
    mask = np.random.default_rng(seed).random((height, width)) < share
    mask[seed % height, seed % width] = True
    pieces = outlines(encoded(mask), (width, height))
    for polygons in pieces, [joined(pieces)]:
        assert (decoded([each.ravel().tolist() for each in polygons], height, width) == mask).all()


def test_what_a_format_changes_is_counted(tmp_path, photos):
    masks = np.zeros((4, HEIGHT, WIDTH), bool)
    masks[0, :10, :10], masks[1, 5:15, 5:15], masks[2, 2:4, 2:4] = True, True, True
    result = detection(masks)
    result.boxes[2:] = 0, 0, 30, 30
    writer = save('masks', tmp_path / 'masks', photos[:1], [result])
    assert Counter({text.split()[0]: n for text, n in writer.changes.items()}) == dict(overlap=1, lie=1, cover=1)
    objects = np.asarray(Image.open(tmp_path / 'masks/SegmentationObject/a turned.png').convert('RGB'))
    assert objects[[7, 12, 20], [7, 12, 20]].tolist() == [[128, 0, 0], [0, 128, 0], [0, 0, 0]]
    save('coco', tmp_path / 'coco', photos[:1], [result])
    entries = json.loads((tmp_path / 'coco/annotations/instances_default.json').read_text())['annotations']
    assert [entry['bbox'] for entry in entries] == [[0, 0, 10, 10], [5, 5, 10, 10], [2, 2, 2, 2]]


@pytest.mark.parametrize(
    ('kind', 'result', 'reason'),
    [
        ('masks', detection(objects_of(0), with_masks=False), 'cannot hold boxes'),
        ('masks', detection(objects_of(0), classes=['a', 'b:c', 'd']), "class name 'b:c'"),
        ('masks', detection(objects_of(0), classes=['a', 'background', 'd']), "class named 'background'"),
        ('masks', detection(objects_of(0), classes=list(map(str, range(255)))), '256 classes'),
        ('masks', detection(np.ones((255, 2, 2), bool)), '255 objects'),
        ('labelme', detection(objects_of(0), classes=['a', 'b\nc', 'd']), 'class name'),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(tmp_path, photos, kind, result, reason):
    with pytest.raises(InputError, match=reason):
        save(kind, tmp_path, photos[:1], [result])
    assert not any(tmp_path.iterdir())


def test_any_names_become_distinct_lines_and_plain_ones_stay(tmp_path):
    given = ['1-2.png', '1.jpg', '1.PNG', '1.jpg.png', 'a/b.jpg', 'a__b.jpg', 'classes.jpg', '#\n\udce9 .png']
    given += [f'{"é" * 100}/{folder}/{"é" * 120}.jpg' for folder in 'ab']
    names = list(flat_names([tmp_path / name for name in given]).values())
    assert len({name.stem.lower() for name in names} - {'classes'}) == len(given)
    assert [str(name) for name in names[:3]] == ['1-2.png', '1.jpg', '1-3.PNG'] and names[7].stem == '___xe9_'
    assert all(len(str(name).encode()) < 250 and len(name.parts) == 1 for name in names)


def test_a_file_that_appears_meanwhile_is_kept(tmp_path, photos):
    writer = WRITERS['labelme'](tmp_path, photos, CLASSES)
    (tmp_path / 'z.json').write_text('mine')
    with pytest.raises(FileExistsError):
        writer.add(photos[-1], detection(objects_of(0)))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [('z.json', 'mine')]


@pytest.mark.integration
def test_the_command_saves_what_predictor_finds_and_replaces_nothing(tmp_path, trained, shapes, capsys):
    run, out = trained('segmentor')[0].parent, tmp_path / 'out'
    images = shutil.copytree(shapes[1] / 'images/validation', tmp_path / 'images')
    (images / 'broken.jpg').write_text('no image')
    assert mmgvt('predict', run, images, '--save-as', 'masks', '--out', out) == 1
    assert 'broken.jpg' in capsys.readouterr().err and not list(out.rglob('broken*'))
    names = (out / 'ImageSets/Segmentation/default.txt').read_text().split()
    forget_managers()
    for name, result in zip(names, Predictor(run)(shapes[1] / 'images/validation')):
        assert (np.asarray(Image.open(out / f'SegmentationClass/{name}.png')) == result.class_ids).all()
    before = {path: path.stat().st_mtime_ns for path in out.rglob('*')}
    assert len(names) == 3 and mmgvt('predict', run, images, '--save-as', 'coco', '--out', out) == 2
    assert 'never replaces' in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in out.rglob('*')}
    for model, inputs, reason in (
        (run, tmp_path / 'a.mp4', 'the video'),
        (trained('classifier')[0].parent, images, 'clas'),
    ):
        with pytest.raises(InputError, match=f'yolo cannot hold (a )?{reason}'):
            api.predict(model, inputs, save_as='yolo', out=tmp_path / 'new')


@pytest.mark.integration
def signal_during_call(monkeypatch, call, number):
    calls, predict = itertools.count(1), Predictor.stream_loaded

    def stream_loaded(*arguments):
        if next(calls) == call:
            signal.raise_signal(number)
        return predict(*arguments)

    monkeypatch.setattr(Predictor, 'stream_loaded', stream_loaded)


def test_sigterm_keeps_the_annotations_so_far(tmp_path, trained, shapes, monkeypatch):
    signal_during_call(monkeypatch, 2, signal.SIGTERM)
    with pytest.raises(SystemExit, match='143'):
        mmgvt('predict', *trained('detector'), shapes[0] / 'val2017', '--save-as', 'coco', '--out', tmp_path)
    assert len(json.loads((tmp_path / 'annotations/instances_default.json').read_text())['images']) == 2


def test_ctrl_c_keeps_a_videos_frames_and_says_so(tmp_path, trained, monkeypatch, capsys):
    with writing_video(tmp_path / 'clip.mp4', 25) as add_frame:
        for index in range(6):
            add_frame(Frame(index / 25, np.zeros((48, 64, 3), np.uint8)))
    signal_during_call(monkeypatch, 3, signal.SIGINT)
    assert mmgvt('predict', *trained('detector'), tmp_path / 'clip.mp4', '--out', tmp_path / 'out') == 130
    assert len((tmp_path / 'out/clip.mp4.jsonl').read_text().splitlines()) == 3
    assert len(list(Video(tmp_path / 'out/clip.mp4.overlay.mp4'))) == 3 and 'are kept' in capsys.readouterr().err


def test_ctrl_c_leaves_a_whole_data_set_of_the_images_so_far(tmp_path, trained, shapes, monkeypatch):
    signal_during_call(monkeypatch, 2, signal.SIGINT)
    flags = '--save-as', 'masks', '--score-thr', 0, '--out', tmp_path
    assert mmgvt('predict', *trained('detector'), shapes[0] / 'val2017', *flags) == 130
    assert len((tmp_path / 'ImageSets/Segmentation/default.txt').read_text().split()) == 2
    assert len(list(tmp_path.glob('SegmentationObject/*'))) == len(list(tmp_path.glob('JPEGImages/*'))) == 2
