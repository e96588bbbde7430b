"""What a step would launch and move on a GPU, and the kernels' machine code. Neither needs a GPU, or times anything."""

import json
import re
import subprocess
import sys

import pytest
from helpers import ROOT
from toolbox import SHIPPED

pytest.importorskip('triton')
pytestmark = pytest.mark.slow


def benchmark(name, *arguments):
    command = ['env', '-u', 'TRITON_INTERPRET', sys.executable, ROOT / 'benchmarks' / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_counts_stay_within_their_budgets(tmp_path):
    benchmark('gpu_budget.py', '--counts-only', '--json', tmp_path / 'counts.json')
    cases = json.loads((tmp_path / 'counts.json').read_text())
    assert len(cases) == 3
    for counts in cases.values():
        swin = counts['mmdet-swin']
        for key, share in dict(launches=0.5, bytes_moved=0.7, bytes_saved=1.0).items():
            assert counts['gvt'][key] <= share * swin[key]
        assert counts['gvt']['bytes_moved'] > 0.3 * swin['bytes_moved']  # so the kernels' own bytes were counted
        assert counts['gvt-torch']['launches'] <= 3 * swin['launches']
        assert counts['swin-tiny']['launches'] <= 0.5 * swin['launches']


def test_the_first_stage_compiles_well_and_a_new_size_compiles_nothing():
    printed = benchmark('gpu_compile.py', '--presets=nat:tiny', '--architectures=80', '--dtypes=float16', '--stages=0')
    assert all(name in printed for name in ('attention_key_grads', 'projection_ffn_backward', 'weight_grads'))
    assert printed.endswith(' 0 faults\n')


def test_each_kernel_variant_of_a_default_run_was_probed_inheriting_included():
    configs = [SHIPPED['detector'], SHIPPED['classifier'], 'mask-rcnn_gvt-caformer-m_fpn_1x_coco']
    printed = benchmark(ROOT / 'tests/probed_variants.py', *configs, 'mask-rcnn_swin-t_fpn_1x_coco')
    counts = re.findall(r'(\d+) variants, all probed; shipped: (\w+)', printed)
    assert [shipped for _, shipped in counts] == ['True', 'True', 'False', 'False']
    assert int(counts[0][0]) > int(counts[1][0]) > 50  # the classifier does not inherit


def test_the_host_time_of_both_models_is_written(tmp_path):
    benchmark('gpu_host_time.py', '--json', tmp_path / 'times.json')
    times = json.loads((tmp_path / 'times.json').read_text())
    assert list(times) == ['gvt', 'mmdet-swin'] and min(times.values()) > 0
