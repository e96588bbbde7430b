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
