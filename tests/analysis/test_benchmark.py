import json

import pytest

from mmgvt import api
from mmgvt.analysis.cost import classifier_cost
from mmgvt.errors import InputError


def test_a_case_is_timed_saved_and_plotted(tmp_path, monkeypatch):
    monkeypatch.setattr('mmgvt.analysis.speed.peak_macs_per_second', lambda *_: 1e11)  # which takes seconds
    files = dict(json_file=tmp_path / 'times.json', plot=tmp_path / 'times.png')
    (row,) = api.benchmark(cases=['infer:2x32x32'], models=['gvt'], device='cpu', rounds=1, **files)
    assert (row.case, row.model, row.macs) == ('infer:2x32x32', 'gvt', 2 * classifier_cost((32, 32)).macs)
    assert json.loads(files['json_file'].read_text())['rows'] == [row._asdict()]
    assert files['plot'].read_bytes().startswith(b'\x89PNG')


@pytest.mark.parametrize(
    ('case', 'model', 'message'),
    [
        ('infer:32x32', 'gvt', 'is not like'),
        ('infer:1x32x32', 'resnet', 'not among the models'),
        ('infer:1x32x32', 'gvt+tensorrt', 'not among the runtimes'),
        ('train:1x32x32', 'gvt+onnxruntime', 'can run the case'),
    ],
)
def test_bad_arguments_are_named(case, model, message):
    with pytest.raises(InputError, match=message):
        api.benchmark(cases=[case], models=[model], device='cpu')


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.one_stack
def test_whole_models_and_what_users_call_are_timed_beside_their_peers(monkeypatch):
    from mmgvt.analysis import whole_models

    monkeypatch.setattr('mmgvt.analysis.speed.peak_macs_per_second', lambda *_: 1e11)
    monkeypatch.setattr('mmgvt.analysis.speed._WARM_UP_ROUNDS', 0)
    monkeypatch.setattr('mmgvt.analysis.speed.peak_bytes', lambda *_: None)
    lite = 'mask-rcnn_gvt-nat-nano_fpn-lite_1x_coco'  # the usual models would take minutes
    monkeypatch.setitem(whole_models.CONFIGS, 'mask-rcnn', lite)
    monkeypatch.setitem(whole_models.BACKBONES, 'gvt', dict(type='GVTBackbone', arch='nano'))
    monkeypatch.setitem(whole_models.BACKBONES, 'mmdet-swin', dict(type='SwinTransformer', depths=(1, 1, 1, 1)))
    with_peers, alone = ('train-mask-rcnn', 'predictor', 'folder', 'validation'), ('video', 'check')
    cases = [f'{kind}:2x64x64' for kind in (*with_peers, *alone)]
    rows = api.benchmark(cases=cases, models=['gvt', 'mmdet-swin'], device='cpu', rounds=1)
    wanted = [(kind, model) for kind in with_peers for model in ('gvt', 'mmdet-swin')] + [(x, 'gvt') for x in alone]
    assert [(row.case.partition(':')[0], row.model) for row in rows] == wanted
