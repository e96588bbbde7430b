"""A work folder stands for its model, and results speak in the user's own ids, labels and paths."""

import json
import shutil

import numpy as np
import probes  # noqa: F401
import pytest
import torch
from mmengine import load
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from toolbox import forget_managers, metrics, mmgvt, small_config

from mmgvt import Predictor, api
from mmgvt.errors import InputError
from mmgvt.viz.video import Frame, Video, writing_video

pytestmark = pytest.mark.integration


@pytest.fixture(scope='module')
def predictor(trained):
    forget_managers()
    return Predictor(trained('detector')[0].parent, score_thr=0, batch_size=2)


@pytest.fixture(scope='module')
def photos(shapes):
    return sorted((shapes[0] / 'val2017').iterdir())


def test_paths_arrays_and_pil_images_give_one_result(predictor, photos):
    wanted = predictor(photos[0])
    assert len(wanted) == 8 and wanted.masks.shape == (8, wanted.height, wanted.width)
    assert set(wanted.names) <= {'disc', 'box', 'triangle'} and list(wanted.scores) == sorted(wanted.scores)[::-1]
    picture = Image.open(photos[0])
    array = np.asarray(picture)
    batch = predictor([picture, photos[1], array[:40], picture.convert('RGBA'), str(photos[0])])
    for found in (predictor(array), predictor(np.stack([array, array]))[1], batch[0], *batch[3:]):
        np.testing.assert_allclose(found.boxes, wanted.boxes, atol=0.01)
        assert (found.masks != wanted.masks).mean() < 0.001
    assert batch[2].height == 40 and predictor([]) == []


def test_other_input_is_refused_by_name(predictor, tmp_path):
    for given, reason in [
        (np.zeros((9, 9, 3)), 'uint8'),
        (np.zeros((3, 9, 9), np.uint8), r'\(height, width, 3\)'),
        (tmp_path / 'none.jpg', 'Cannot read'),
        ([3], 'not a int'),
    ]:
        with pytest.raises(InputError, match=reason):
            predictor(given)


def test_a_result_draws_and_converts(predictor, photos, shapes):
    result = predictor(photos[0])
    assert result.draw().size == (result.width, result.height) and result._repr_jpeg_().startswith(b'\xff\xd8')
    truth = COCO(shapes[0] / 'annotations/instances_val2017.json')
    truth.dataset.setdefault('info', {})
    read = truth.loadRes(result.to_coco(truth.getImgIds()[0]))
    assert [truth.cats[entry['category_id']]['name'] for entry in read.anns.values()] == result.names
    assert (np.stack([read.annToMask(entry) for entry in read.anns.values()]) == result.masks).all()
    pytest.importorskip('supervision')
    detections = result.to_supervision()
    assert (detections.xyxy == result.boxes).all() and list(detections['class_name']) == result.names


def test_a_segmentors_result(trained, photos):
    result = Predictor(trained('segmentor')[0].parent)(photos[0])
    assert result.labels.shape == (result.height, result.width) and (result.labels == result.class_ids + 1).all()
    assert [entry['category_id'] for entry in result.to_coco()] == np.unique(result.labels).tolist()
    pytest.importorskip('supervision')
    assert result.to_supervision().mask.sum() == result.labels.size


def test_a_result_is_indexed_and_filtered(predictor, photos, trained):
    result = predictor(photos[0])
    masks, is_high = result.masks, result.scores > result.scores[3]
    for index, rows in (is_high, [0, 1, 2]), (-1, [7]), (slice(1, 6, 2), [1, 3, 5]), ([4, 0], [4, 0]), ([], []):
        chosen = result[index]
        assert (chosen.boxes == result.boxes[rows]).all() and (chosen.masks == masks[rows]).all()
        assert chosen.to_dict()['objects'] == [result.to_dict()['objects'][row] for row in rows]
        assert chosen.draw().size == (result.width, result.height)
    assert [each.names for each in result] == [[name] for name in result.names] and len(result.masks) == 8
    assert [len(result[:1][torch.tensor([keeps])]) for keeps in (False, True)] == [0, 1]
    with pytest.raises(TypeError, match='np.isin'):
        result[result.names == 'disc']
    classes = Predictor(trained('classifier')[0].parent)(photos[0])
    assert classes[1].names == classes.names[1:] and classes[classes.scores > 1].draw().size == result.draw().size


def test_a_folder_gives_a_result_for_each_image_and_names_the_rest(tmp_path, predictor, photos, capsys, monkeypatch):
    monkeypatch.setenv('HOME', str(tmp_path))
    (tmp_path / 'in/b').mkdir(parents=True)
    with pytest.raises(InputError, match='no images in ~/in'):
        predictor('~/in')
    paths = [shutil.copy(photo, tmp_path / 'in' / name) for photo, name in zip(photos, ('a.JPG', 'b/a.jpg', 'c.jpg'))]
    (tmp_path / 'in/clip.mp4').touch()
    for results in predictor('~/in'), list(predictor.stream(tmp_path / 'in')), predictor([paths[0], paths[1].parent]):
        assert [result.image for result in results] == paths[: max(2, len(results))]
        np.testing.assert_allclose(results[1].boxes, predictor(photos[1]).boxes, atol=0.01)
    assert 'that are not images: .mp4' in capsys.readouterr().err


def test_a_result_is_never_drawn_on_another_picture(tmp_path, predictor, photos):
    path = shutil.copy(photos[0], tmp_path / 'camera.jpg')
    single, streamed, (listed,) = predictor(path), next(predictor.stream([path])), predictor([path])
    drawn = listed.draw()
    shutil.copy(photos[1], path)
    with pytest.raises(InputError, match='has changed since'):
        listed[:2].draw()
    path.unlink()
    with pytest.raises(InputError, match='Cannot read'):
        listed.draw()
    assert single.draw() == streamed[:].draw() == drawn


def test_a_published_file_predicts_as_its_run(tmp_path, predictor, trained, photos):
    published = api.publish(trained('detector')[0].parent, tmp_path / 'model.safetensors')
    assert Predictor(published)(photos[0], score_thr=0).to_dict() == predictor(photos[0]).to_dict()


def test_size_sets_what_the_model_sees(tmp_path, trained, photos):
    seen, predictor = [], Predictor(*trained('detector'), size=160, score_thr=0)
    predictor.model.data_preprocessor.register_forward_hook(lambda _, __, batch: seen.append(batch['inputs'].shape))
    result = predictor(photos[0])
    assert min(seen[0][2:]) == 160 and result.masks.shape[1:] == Image.open(photos[0]).size[::-1]
    assert mmgvt('predict', *trained('detector'), photos[0], '--size', 160, '--score-thr', 0, '--out', tmp_path) == 0
    assert json.loads(next(tmp_path.glob('*.json')).read_text())['objects'] == result.to_dict()['objects']


def test_video(tmp_path, trained, photos, predictor, capsys, monkeypatch):
    monkeypatch.setenv('HOME', str(tmp_path))
    (folder := tmp_path / 'in').mkdir()
    for name in 'clip.MP4', 'cut.mkv':
        with writing_video(folder / name, 10) as add:
            for seconds, photo in zip((0, 0.1, 2), photos):
                add(Frame(seconds, np.asarray(Image.open(photo).resize((81, 64)))))
    (folder / 'cut.mkv').write_bytes((folder / 'cut.mkv').read_bytes()[:-200])
    (folder / 'broken.mp4').write_text('no video')
    (folder / 'notes.txt').touch()
    written, failed = api.predict(trained('detector')[0].parent, '~/in', out='~/out', score_thr=0)
    assert [path.name for path in failed] == ['broken.mp4', 'cut.mkv'] and 'videos: .txt' in capsys.readouterr().err
    assert written == sorted(tmp_path.glob('out/[!.]*')) and len(written) == 4
    frames = [json.loads(line) for line in written[0].open()]
    assert [(frame['frame'], frame['seconds']) for frame in frames] == [(0, 0), (1, 0.1), (2, 2)]
    for frame, (_, pixels) in zip(frames, Video(folder / 'clip.MP4')):
        np.testing.assert_allclose([each['box_xyxy'] for each in frame['objects']], predictor(pixels).boxes, atol=0.01)
    assert [(seconds, pixels.shape) for seconds, pixels in Video(written[1])] == [(x, (64, 81, 3)) for x in (0, 0.1, 2)]


def with_other_ids(source, folder):
    """A Roboflow-like export. Its test split lists the classes in another order, under other ids."""
    for split, old, ids in ('train', 'train', (0, 5, 9)), ('valid', 'train', (0, 5, 9)), ('test', 'val', (30, 20, 10)):
        document = json.loads((source / f'annotations/instances_{old}2017.json').read_text())
        document['images'] = document['images'][dict(train=slice(6), valid=slice(6, 8), test=slice(3))[split]]
        (folder / split).mkdir(parents=True)
        kept = {image['id'] for image in document['images']}
        document['annotations'] = [entry for entry in document['annotations'] if entry['image_id'] in kept]
        for image in document['images']:
            shutil.copy(source / f'{old}2017' / image['file_name'], folder / split)
            image['id'] = 900 - image['id']
        for entry in document['annotations']:
            entry.update(image_id=900 - entry['image_id'], category_id=ids[entry['category_id'] - 1])
        for category in document['categories']:
            category['id'] = ids[category['id'] - 1]
        (folder / split / '_annotations.coco.json').write_text(json.dumps(dict(document, info={})))
    return folder


def test_the_test_split_is_scored_by_name_and_saved_in_its_own_ids(tmp_path, shapes, capsys):
    data, run = with_other_ids(shapes[0], tmp_path / 'data'), tmp_path / 'run'
    assert mmgvt('train', small_config('detector', tmp_path), '--data', data, '--iters', 1, '--work-dir', run) == 0
    shown = capsys.readouterr().out
    assert all(word in shown for word in ('Data ', 'Model ', 'Weights ', 'Backend:', f'mmgvt predict {run}'))
    assert 'index created' not in shown and 'train_dataloader' not in shown
    assert 'train_dataloader' in next(run.glob('*/*.log')).read_text()

    truth = COCO(data / 'test/_annotations.coco.json')
    guesses = dict(type='GuessFromTheLabels', path=str(data / 'test/_annotations.coco.json'))
    options = dict(custom_hooks=[guesses])
    forget_managers()
    scores = api.test(run, data=data, split='test', out=tmp_path / 'found.json', cfg_options=options)
    for kind, suffix in ('bbox', ''), ('segm', '_segm'):
        evaluation = COCOeval(truth, truth.loadRes(str(tmp_path / 'found.json')), kind)
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        assert 0.1 < scores[f'coco/{kind}_mAP'] == pytest.approx(evaluation.stats[0], abs=1e-3)
        for place, category in enumerate(sorted(truth.cats)):
            wanted = evaluation.eval['precision'][:, :, place, 0, -1].mean()
            assert scores[f'coco/{truth.cats[category]["name"]}{suffix}_precision'] == pytest.approx(wanted, abs=1e-3)
    assert scores['coco/bbox_mAP'] != scores['coco/segm_mAP']


def test_a_model_that_finds_nothing_scores_zero(tmp_path, trained):
    options = '--work-dir', tmp_path, '--cfg-options', 'model.test_cfg.rcnn.score_thr=0.9999'
    assert mmgvt('test', *trained('detector'), *options) == 0
    assert metrics(tmp_path)['coco/bbox_mAP'] == metrics(tmp_path)['coco/segm_mAP'] == 0


def test_a_moved_folder_serves_without_its_data(tmp_path, shapes, capsys):
    data = shutil.copytree(shapes[1], tmp_path / 'data')
    flags = '--data', data, '--ignore-label', 0, '--iters', 2, '--work-dir', tmp_path / 'run'
    assert mmgvt('train', small_config('segmentor', tmp_path), *flags) == 0
    assert mmgvt('test', tmp_path / 'run') == 0
    before, moved = metrics(tmp_path / 'run'), (tmp_path / 'run').rename(tmp_path / 'else where')
    shutil.rmtree(data)
    assert mmgvt('predict', moved, shapes[1] / 'images/validation', '--out', tmp_path / 'out') == 0
    assert mmgvt('publish', moved, tmp_path / 'm.safetensors') == 0
    assert mmgvt('test', moved) == 2 and 'Give its new path with --data' in capsys.readouterr().err
    assert mmgvt('test', moved, '--data', shapes[1], '--split', 'test') == 2
    assert 'has no test split' in capsys.readouterr().err
    assert mmgvt('test', moved, '--data', shapes[1]) == 0
    assert metrics(moved) == before and not (tmp_path / 'run').exists()


def test_a_classifier_is_scored_on_fewer_classes(tmp_path, trained, data):
    shutil.copytree(data['classifier'][1], tmp_path / 'data')
    shutil.copytree(tmp_path / 'data/val/light', tmp_path / 'data/test/Light')
    flags = '--data', tmp_path / 'data', '--split', 'test', '--work-dir', tmp_path, '--out', tmp_path / 'o.pkl'
    assert mmgvt('test', trained('classifier')[0].parent, *flags) == 0
    assert [int(sample['gt_label']) for sample in load(tmp_path / 'o.pkl')] == [1, 1]
