"""From a trained checkpoint to predictions, published weights and ONNX."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_close
from mmengine import load
from PIL import Image
from toolbox import metrics, mmgvt

from mmgvt import Predictor, api
from mmgvt.mm.config import load_config
from mmgvt.mm.model import build_model

pytestmark = pytest.mark.integration


def test_detections_equal_the_tests_and_a_bad_image_loses_nothing(tmp_path, trained, shapes, capsys):
    images = shutil.copytree(shapes[0] / 'val2017', tmp_path / 'images')
    (images / 'a broken one.jpg').write_text('not an image')
    assert mmgvt('predict', *trained('detector'), images, '--out', tmp_path / 'out', '--score-thr', 0) == 1
    assert 'FAILED' in capsys.readouterr().err
    assert len(list((tmp_path / 'out').glob('*.overlay.jpg'))) == 3
    assert mmgvt('test', *trained('detector'), '--work-dir', tmp_path, '--out', tmp_path / 'o.pkl') == 0
    for path, sample in zip(sorted((tmp_path / 'out').glob('*.json')), load(tmp_path / 'o.pkl')):
        objects, expected = json.loads(path.read_text())['objects'], sample['pred_instances']
        assert_close(torch.tensor([entry['box_xyxy'] for entry in objects]), expected['bboxes'])
        assert [entry['name'] for entry in objects] == [('disc', 'box', 'triangle')[i] for i in expected['labels']]
        assert [entry['mask']['counts'].encode() for entry in objects] == [m['counts'] for m in expected['masks']]


def test_label_maps_use_the_training_masks_values(tmp_path, trained, shapes):
    assert mmgvt('predict', *trained('segmentor'), shapes[1] / 'images/validation', '--out', tmp_path / 'out') == 0
    assert mmgvt('test', *trained('segmentor'), '--work-dir', tmp_path) == 0
    found = np.stack([Image.open(path) for path in sorted(tmp_path.glob('out/*.labels.png'))])
    truth = np.stack([Image.open(path) for path in sorted(shapes[1].glob('annotations/validation/*'))])
    assert 100 * (found == truth)[truth > 0].mean() == pytest.approx(metrics(tmp_path)['aAcc'], abs=0.01)


def test_images_of_one_name_do_not_overwrite_each_other(tmp_path, trained, data):
    assert mmgvt('predict', *trained('classifier'), data['classifier'][1] / 'val', '--out', tmp_path) == 0
    results = [json.loads(path.read_text()) for path in tmp_path.rglob('*.json')]
    assert len(results) == 4 and {entry['name'] for entry in results[0]['classes']} == {'dark', 'light'}


def test_published_weights_score_the_same(tmp_path, trained, capsys):
    config, checkpoint = trained('segmentor')
    assert mmgvt('publish', checkpoint, tmp_path / 'm.safetensors') == 0
    for name, source in ('a', checkpoint), ('b', tmp_path / 'm.safetensors'):
        assert mmgvt('test', config, source, '--work-dir', tmp_path / name) == 0
    assert metrics(tmp_path / 'a') == metrics(tmp_path / 'b')
    other = '--cfg-options', 'model.backbone.ffn_output_act=True'  # the same tensors, another function
    assert mmgvt('test', config, tmp_path / 'm.safetensors', '--work-dir', tmp_path / 'c', *other) == 2
    assert 'ffn_output_act=False in the checkpoint' in capsys.readouterr().err


@pytest.mark.parametrize('kind', [pytest.param('segmentor', marks=pytest.mark.slow), 'classifier'])
def test_export(tmp_path, trained, capfd, kind):
    onnxruntime = pytest.importorskip('onnxruntime')
    assert mmgvt('export', *trained(kind), '--out', tmp_path / 'm.onnx', '--size', 64) == 0
    printed = capfd.readouterr()
    assert 'difference' in printed.out and 'W:onnxruntime' not in printed.err
    model, images = build_model(load_config(trained(kind)[0]), str(trained(kind)[1])), torch.randn(2, 3, 97, 131)
    expected = model.encode_decode(images, [dict(img_shape=(97, 131))] * 2) if kind == 'segmentor' else model(images)
    (found,) = onnxruntime.InferenceSession(tmp_path / 'm.onnx').run(None, dict(images=images.numpy()))
    assert_close(torch.from_numpy(found), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize('kind', ['detector', 'cascade'])
def test_a_whole_detector_is_exported(tmp_path, trained, shapes, kind):
    onnx, onnxruntime = pytest.importorskip('onnx'), pytest.importorskip('onnxruntime')
    run, path = trained(kind)[0].parent, tmp_path / 'm.onnx'
    comparisons = api.export(run, out=path, size=(64, 64)).comparisons
    assert all(each.matched for each in comparisons) and comparisons[-1].detections < comparisons[-2].detections
    onnx.checker.check_model(path)
    assert {node.domain for node in onnx.load(path).graph.node} == {''}
    assert str(ROOT).encode() not in path.read_bytes()
    session, predictor = onnxruntime.InferenceSession(path), Predictor(run, score_thr=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map['classes']) == predictor.classes
    for size in (166, 100), (100, 120):  # which the test pipeline leaves as they are, so that no byte is rounded
        image = np.asarray(Image.open(min((shapes[0] / 'val2017').iterdir())).resize(size))
        (boxes, scores, labels, masks), expected = session.run(None, dict(image=image)), predictor(image)
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.05)
        np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
        assert (labels == expected.class_ids).all() and (masks != expected.masks).mean() < 0.002
