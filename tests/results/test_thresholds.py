"""A detector's score threshold: how it is chosen, stored and used."""

import json

import numpy as np
import probes  # noqa: F401
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toolbox import forget_managers, mmgvt

from mmgvt import Predictor, api
from mmgvt.errors import InputError
from mmgvt.viz.report.accumulators import DetectionMatches
from mmgvt.weights import read_checkpoint


def matches_of(scores, hits, missed=0, floor=0):
    """One image for each detection, which either lies on the image's object or is alone."""
    matches, box = DetectionMatches(floor), [0, 0, 9, 9]
    for number, (score, hit) in enumerate(zip(scores, hits)):
        matches.add(np.array([[*box, number % 2, score]]), np.array([[*box, number % 2, 0.0]])[: int(hit)])
    matches.add(np.zeros((0, 6)), np.tile([*box, 0, 0.0], (missed, 1)))
    return matches


@given(seed=st.integers(0, 10_000))
def test_the_suggested_threshold_has_the_best_f1(seed):
    random = np.random.default_rng(seed)
    scores = random.integers(5, 100, 20) / 100
    hits = random.random(20) < scores

    def f1(threshold):
        right = hits[scores >= threshold].sum()
        precision, recall = right / max(1, (scores >= threshold).sum()), right / (hits.sum() + 3)
        return 200 * precision * recall / (precision + recall) if right else 0

    details = matches_of(scores, hits, missed=3, floor=0.05).details('ab', {})
    thresholds, curve = np.transpose(dict(details['f1'])['all objects'])
    assert thresholds[0] == 0.05 and curve == pytest.approx(list(map(f1, thresholds)))
    assert details['best_f1']['f1'] == pytest.approx(f1(details['best_f1']['score_thr']))
    assert details['best_f1']['f1'] == pytest.approx(max(map(f1, scores)))


def test_the_threshold_lies_midway_between_wrong_and_right_and_above_the_floor():
    assert matches_of([0.9, 0.195], [True, False]).details('ab', {})['best_f1'] == dict(score_thr=0.55, f1=100)
    assert matches_of([0.9], [True], floor=0.7).details('ab', {})['best_f1']['score_thr'] == 0.8
    assert matches_of([0.9], [False], missed=1).details('ab', {})['best_f1'] is None


@pytest.mark.integration
@pytest.mark.parametrize('save_best', [None, 'auto'])
def test_a_checkpoint_stores_the_threshold_of_its_own_weights(tmp_path, configure, capsys, save_best):
    """The first validation is the best. The second finds the same objects, with other scores, but misses some."""
    settings = dict(train_cfg__max_iters=2, train_cfg__val_interval=1, default_hooks__checkpoint__save_best=save_best)
    config = configure(kind='detector', custom_hooks=[dict(type='FindTheLabels')], **settings)
    assert mmgvt('train', config) == 0
    run = tmp_path / 'run'
    assert 'Best F1  100.0 at a score threshold of 0.7, which best' in capsys.readouterr().out
    assert json.loads((run / 'history.json').read_text())['details']['best_f1']['score_thr'] == 0.2
    assert 'score_thr' not in read_checkpoint(run / 'iter_2.pth')['meta']['dataset_meta']
    assert all(text in (run / 'report.html').read_text() for text in ('>confidence<', 'threshold of 0.7', 'of 0.2.'))
    forget_managers()
    assert Predictor(run).score_thr == Predictor(api.publish(run, tmp_path / 'm.safetensors')).score_thr == 0.7


@pytest.mark.integration
def test_predict_and_tests_drawings_use_the_stored_threshold(tmp_path, trained, shapes, monkeypatch):
    monkeypatch.setenv('HOME', str(tmp_path))
    (config, weights), image = trained('detector'), min((shapes[0] / 'val2017').iterdir())
    saved, found = read_checkpoint(weights), Predictor(config, weights)(image, score_thr=0)
    saved['meta']['dataset_meta']['score_thr'] = float(found.scores[1:3].mean())
    torch.save(saved, tmp_path / 'a.pth')
    assert mmgvt('predict', config, tmp_path / 'a.pth', image, '--out', '~/out') == 0
    assert mmgvt('test', config, tmp_path / 'a.pth', '--work-dir', '~/work', '--show-dir', '~/shown') == 0
    assert (tmp_path / 'work').is_dir()
    for folder in 'out', 'shown':
        assert (tmp_path / folder / f'{image.name}.overlay.jpg').read_bytes() == found[:2].jpeg()


@pytest.mark.integration
def test_any_threshold_is_followed_whatever_the_configs_floor(trained, shapes):
    forget_managers()
    image = min((shapes[0] / 'val2017').iterdir())
    predictor = Predictor(*trained('detector'), cfg_options={'model.test_cfg.rcnn.score_thr': 0.99})
    assert predictor.score_thr == 0.99
    scores = predictor(image, score_thr=0).scores
    assert len(scores) == 8 and not len(predictor(image)) and predictor.model.roi_head.test_cfg.score_thr == 0.99
    assert predictor(image, score_thr=float(scores[2:4].mean())).scores == pytest.approx(scores[:3])
    with pytest.raises(InputError, match='from 0 to 1, got 50'):
        predictor(image, score_thr=50)
