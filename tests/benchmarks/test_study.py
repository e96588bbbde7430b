"""benchmarks/study, on a few steps of noise."""

import io
import json
import sys
from importlib import import_module

import numpy as np
import pytest
from helpers import ROOT
from PIL import Image
from toolbox import script


@pytest.mark.slow
def test_the_study_keeps_finished_runs_redoes_a_broken_one_and_fills_in_its_page(tmp_path):
    jpeg = io.BytesIO()
    Image.effect_noise((32, 32), 50).convert('RGB').save(jpeg, 'JPEG')
    jpegs = np.frombuffer(jpeg.getvalue() * 20, np.uint8)
    parts = dict(jpeg=jpegs, offsets=np.arange(21) * jpeg.tell(), y=np.arange(20) % 10)
    packed = {f'{split}_{name}': part for split in ('train', 'test') for name, part in parts.items()}
    np.savez(tmp_path / 'cifar10_jpeg.npz', **packed)
    out = tmp_path / 'out'
    (out / 'cifar_gvt-unit-gain_random_1').mkdir(parents=True)
    (out / 'cifar_gvt-unit-gain_random_1/iter_2.pth').write_bytes(b'left by a kill')
    finished = dict(length=0.005, score=12.3, parameters=2e6, macs=1e6, seconds=1)
    (out / 'cifar_gvt-unit-gain_random_0.json').write_text(json.dumps(finished))

    script(sys.executable, ROOT / 'benchmarks/study', tmp_path, out, '--length', 0.005, '--only', 'cifar_gvt-*_[01]')
    result = json.loads((out / 'cifar_gvt-unit-gain_random_1.json').read_text())
    assert (result['steps'], result['rate'], len(result['diversity'])) == (4, 0.001, 4)
    assert f'| 12.3, {result["score"]:.1f} |' in (out / 'study.md').read_text()
    assert (out / 'study.png').exists()


def test_the_pages_tables_are_those_of_the_published_results(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / 'benchmarks/study')
    before = set(sys.modules)
    try:
        report, plan = import_module('report'), import_module('plan')
        report.write(plan.Study(tmp_path, tmp_path, 1.0, continues=True), tmp_path)
    finally:  # their names are too common to stay imported
        for name in {'report', 'plan', 'models'} - before:
            sys.modules.pop(name, None)
    assert (tmp_path / 'study.md').read_bytes() == (ROOT / 'docs/study.md').read_bytes()
    assert {path.stem for path in plan.PUBLISHED.iterdir()} <= {run.name for run in plan.runs()}
