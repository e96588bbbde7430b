"""The flags of `mmgvt test` that change the config."""

import shutil

import pytest
from mmengine import load
from toolbox import mmgvt

from mmgvt.data import check_dataset
from mmgvt.mm.config import load_config
from mmgvt.mm.config.fitting import data_folder
from mmgvt.mm.config.testing import reading_for

pytestmark = pytest.mark.integration


def test_size_is_the_shorter_side_that_the_model_sees(tmp_path, trained):
    assert mmgvt('test', *trained('detector'), '--size', 48, '--work-dir', tmp_path, '--out', tmp_path / 'o.pkl') == 0
    assert {min(sample['img_shape']) for sample in load(tmp_path / 'o.pkl')} == {48}


def test_layout_flags_reach_the_reader_and_stay_with_their_folder(tmp_path, trained, data, capsys, monkeypatch):
    config, checkpoint = trained('classifier')
    own, other = data['classifier'][1], shutil.copytree(data['classifier'][1], tmp_path / 'other')
    command = 'test', config, checkpoint, '--work-dir', tmp_path / 'work'
    assert mmgvt(*command, '--images', 'val') == 2 and '--images describes the folder' in capsys.readouterr().err
    given = {}
    monkeypatch.setattr(
        data_folder, 'check_dataset', lambda *args, **flags: given.update(flags) or check_dataset(*args)
    )
    assert mmgvt(*command, '--data', other, '--images', 'a', '--labels', 'b', '--format', 'coco') == 0
    assert (given['images'], given['labels'], given['format']) == (['a'], ['b'], 'coco')
    cfg = load_config(config, dict(data_reading=dict(images=['val'], crowds='train')))
    assert reading_for(cfg, own / 'val/..') == cfg.data_reading and reading_for(cfg, other) == dict(crowds='train')
