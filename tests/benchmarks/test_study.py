"""benchmarks/study, on a few steps of noise."""

import io
import json
import sys

import numpy as np
from helpers import ROOT
from PIL import Image
from toolbox import script


def test_the_study_keeps_finished_runs_redoes_a_broken_one_and_fills_in_its_page(tmp_path):
    jpeg = io.BytesIO()
    Image.effect_noise((32, 32), 50).convert('RGB').save(jpeg, 'JPEG')
    jpegs = np.frombuffer(jpeg.getvalue() * 20, np.uint8)
    parts = dict(jpeg=jpegs, offsets=np.arange(21) * jpeg.tell(), y=np.arange(20) % 10)
    packed = {f'{split}_{name}': part for split in ('train', 'test') for name, part in parts.items()}
    np.savez(tmp_path / 'cifar10_jpeg.npz', **packed)
    out = tmp_path / 'out'
    (out / 'tuning_gvt_0.002_0').mkdir(parents=True)
    (out / 'tuning_gvt_0.002_0/iter_2.pth').write_bytes(b'left by a kill')
    (out / 'tuning_gvt_0.001_0.json').write_text(json.dumps(dict(length=0.01, score=12.3)))

    script(
        sys.executable, ROOT / 'benchmarks/study', tmp_path, out, '--length', 0.01, '--only', 'tuning_gvt_0.00[12]_0'
    )
    result = json.loads((out / 'tuning_gvt_0.002_0.json').read_text())
    assert (result['steps'], result['rate'], len(result['diversity'])) == (4, 0.002, 4)
    assert f'| GVT |  | 12.3 | {result["score"]:.1f} |' in (out / 'study.md').read_text()
    assert (out / 'study.png').exists()
