"""`auto` takes a GPU kernel only after its probe has passed. The self-test's process is real in all of these."""

import json
import logging
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, SMALL, small
from hypothesis import given, settings
from hypothesis import strategies as st
from toolbox import SHIPPED, mmgvt, script

from mmgvt import GVT
from mmgvt.analysis.probe_modules import probe_module
from mmgvt.fusion import probes_of
from mmgvt.fusion.describe import describe_block
from mmgvt.fusion.triton_blocks import TritonBlocks, block_probes
from mmgvt.fusion.triton_halves import TritonHalves
from mmgvt.mm.engine.hooks import self_test as kernels
from mmgvt.ops import backends
from mmgvt.ops.mode import Mode
from mmgvt.ops.triton import self_test, self_test_process
from mmgvt.ops.triton.probes import ATTENTION, BLOCKS, NORM, Probe
from mmgvt.ops.triton.self_test_process import FAILED, INCOMPLETE, PASSED
from mmgvt.utils import device

pytest.importorskip('triton')
ON_A_GPU = Mode.of('auto', torch.empty(1))._replace(device='cuda', compute_dtype=torch.float16, gradients=True)
ATTENDS = Probe(ATTENTION, (1, 0, 1, 8, 3, 0, 0), 'float16', 'float16', training=True, step=1)
NORMALISES = Probe(NORM, (2, 8), 'float16', 'float32', training=True)
STAR_RELU = Probe(BLOCKS, (2, 16, 32, 1, 1), 'float16', 'float32', training=True, scaled=True, gated=True)


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """`plant` names the next process's fault, and `restart` forgets what this process knows."""

    def restart():
        for name, empty in dict(_results={}, _fatal_errors={}, _reported=set()).items():
            monkeypatch.setattr(self_test, name, empty)

    def processes():
        return (tmp_path / 'processes').read_text().split() if (tmp_path / 'processes').exists() else []

    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append((record.levelname, record.getMessage()))
    monkeypatch.setattr(self_test._logger, 'handlers', [handler])
    monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, 'get_device_name', lambda _: 'a GPU')
    monkeypatch.setattr(self_test_process, 'MODULE', 'planted_check')
    monkeypatch.setattr(self_test, '_MAX_PROCESSES', 1)
    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    monkeypatch.setenv('TRITON_INTERPRET', '1')
    restart()
    return SimpleNamespace(
        plant=lambda fault: monkeypatch.setenv('PLANTED', fault),
        restart=restart,
        processes=processes,
        warnings=warnings,
    )


def statuses(*probes, device_index=0):
    return [result.status for result in self_test.run(probes, device_index).values()]


@pytest.mark.slow
def test_every_shipped_probe_passes_unpatched(tmp_path):
    from mmgvt.api.shipped_probes import shipped_probes

    command = sys.executable, ROOT / 'benchmarks/gpu_check.py', '--rehearse', '--only', 'self-test'
    printed, count = script(*command, TORCH_HOME=str(tmp_path), OMP_NUM_THREADS='1'), len(shipped_probes())
    assert count >= 20 and f'{count} of {count} probes passed' in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ('planted', 'probe', 'detail'),
    [
        ('wrong', ATTENDS, 'the smallest gradients is off by 0.0'),
        ('nan', ATTENDS, 'the output is off by nan'),
        ('wrong scalars', STAR_RELU, 'the smallest gradients is off by 0.0'),
    ],
)
def test_a_wrong_kernel_fails_its_own_probe_alone_and_that_is_remembered(gpu, monkeypatch, planted, probe, detail):
    gpu.plant(planted)
    assert statuses(probe, NORMALISES) == [FAILED, PASSED]
    gpu.restart()
    for _ in range(2):
        assert self_test.failure([NORMALISES], 0) is None
        assert self_test.failure([NORMALISES, probe], 0) == f'the self-test failed for {probe}'
    ((level, warning),) = gpu.warnings
    assert level == 'WARNING' and detail in warning and len(gpu.processes()) == 1
    if planted == 'wrong scalars':
        gpu.plant('nothing')
        monkeypatch.setattr(torch.cuda, 'get_device_name', lambda index: ['a GPU', 'another GPU'][index])
        assert statuses(probe, device_index=1) == [PASSED] and statuses(probe) == [FAILED]
        self_test.forget([probe], 0)
        assert statuses(probe) == [PASSED]


@pytest.mark.slow
@pytest.mark.parametrize(
    ('planted', 'whole_error', 'next_probe', 'processes'),
    [
        ('no compiler', 'Failed to find C compiler.\nPlease specify via CC', INCOMPLETE, 1),
        ('killed', 'crashed with status -9', PASSED, 2),
        ('full', 'in planted_start\n', PASSED, 2),
    ],
)
def test_a_crash_is_a_warning_and_is_not_remembered(gpu, planted, whole_error, next_probe, processes):
    gpu.plant(planted)
    assert statuses(ATTENDS, NORMALISES) == [INCOMPLETE, next_probe]
    for _ in range(2):
        assert 'did not complete' in self_test.failure([ATTENDS], 0)
    ((level, warning),) = gpu.warnings
    assert level == 'WARNING' and whole_error in warning and len(gpu.processes()) == processes
    assert all(
        json.loads(path.read_text())[0] == PASSED for path in self_test._cache_file(0, ATTENDS).parent.glob('*.json')
    )


@pytest.mark.slow
def test_one_rank_s_timeout_does_not_cost_the_run_its_kernels(gpu, monkeypatch):
    def other_rank_gets_through():
        gpu.plant('nothing')
        assert statuses(ATTENDS, NORMALISES, device_index=1) == [PASSED, PASSED]

    exchange = self_test_process.SelfTestProcess._exchange

    def impatient_with_rank_0(process, request):
        seconds = 0.5 if request and process._device_index == 0 else 480
        monkeypatch.setattr(self_test_process, 'SECONDS_FOR_A_PROBE', seconds)
        return exchange(process, request)

    gpu.plant('hangs')
    monkeypatch.setattr(self_test_process.SelfTestProcess, '_exchange', impatient_with_rank_0)
    assert 'did not end in' in self_test.run([ATTENDS, NORMALISES], 0)[NORMALISES].detail
    monkeypatch.setattr(kernels, 'barrier', other_rank_gets_through)
    lines, model = [], SimpleNamespace(parameters=lambda: iter([SimpleNamespace(device=torch.device('cuda', 0))]))
    runner = SimpleNamespace(model=model, logger=SimpleNamespace(info=lines.append), world_size=1)
    kernels.report_self_test(runner, [ATTENDS, NORMALISES], torch.float16)
    assert lines == ['GVT takes its fused GPU kernels in torch.float16: 2 probes passed their self-test']
    assert self_test.failure([ATTENDS, NORMALISES], 0) is None


def test_ranks_that_wait_for_a_probe_do_not_all_repeat_its_crash(gpu, monkeypatch):
    attempts, all_began = [], threading.Barrier(5)

    def crash(process, probe):
        process.has_started_a_probe = True
        attempts.append(probe)
        return self_test_process.Result(INCOMPLETE, 'it crashed')

    def work_together(*arguments, run_unclaimed=self_test._run_unclaimed):
        all_began.wait()
        run_unclaimed(*arguments)

    monkeypatch.setattr(self_test_process.SelfTestProcess, 'run', crash)
    monkeypatch.setattr(self_test, '_run_unclaimed', work_together)
    for launch in 1, 2:
        gpu.restart()
        ranks = [threading.Thread(target=self_test.run, args=([ATTENDS], index)) for index in range(5)]
        [rank.start() for rank in ranks], [rank.join() for rank in ranks]
        assert len(attempts) == 2 * launch and statuses(ATTENDS, device_index=4) == [INCOMPLETE]


@pytest.mark.slow
def test_the_process_ignores_the_current_folder_and_does_not_start_once_interrupted(gpu, tmp_path, monkeypatch):
    gpu.plant('nothing')
    (tmp_path / 'planted_check.py').write_text('raise SystemExit("another copy")')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, 'path', list(filter(None, sys.path)))
    interrupted = self_test_process.SelfTestProcess(0)
    interrupted.interrupt()
    assert interrupted.run(NORMALISES).status == INCOMPLETE and not gpu.processes()
    assert statuses(NORMALISES) == [PASSED]


@pytest.mark.slow
def test_ranks_share_the_probes_and_a_damaged_or_unwritable_cache_only_costs_time(gpu, tmp_path, monkeypatch, capsys):
    gpu.plant('nothing')
    probes = [NORMALISES._replace(sizes=(2, width)) for width in (8, 12, 16, 20)]
    damaged = self_test._cache_file(0, probes[0])
    damaged.parent.mkdir(parents=True)
    damaged.write_text('["pas')
    ranks = [threading.Thread(target=self_test.run, args=(probes, index)) for index in range(2)]
    [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    assert statuses(*probes) + statuses(*probes, device_index=1) == [PASSED] * 8
    assert capsys.readouterr().err.count(': passed') == 4 and sorted(gpu.processes()) == ['cuda:0', 'cuda:1']
    gpu.restart()
    monkeypatch.setattr(torch.hub, 'get_dir', lambda: str(tmp_path / 'processes' / 'below a file'))
    assert statuses(probes[0]) == [PASSED]


def test_each_fusion_asks_for_its_own_probes_and_a_named_backend_for_none(gpu, monkeypatch):
    x, asked = torch.empty(1, 9, 9, 32), []
    monkeypatch.setattr(self_test, '_failure', lambda index, *fields: asked.append(Probe(*fields)))
    for block, fusion in ('nat', TritonBlocks()), ('caformer', TritonHalves()):
        module = small(block=block).stages[0].blocks[0]
        asked.clear()
        assert (
            fusion.block_unsupported_reason(describe_block(module, x), ON_A_GPU._replace(backend='triton')) is None
            and not asked
        )
        assert fusion.block_unsupported_reason(describe_block(module, x), ON_A_GPU) is None
        assert asked == probes_of([module], torch.float16, training=True)
    monkeypatch.setattr(self_test, '_failure', lambda index, *fields: 'no' if Probe(*fields).training else None)
    assert TritonHalves().block_unsupported_reason(describe_block(module, x), ON_A_GPU) == 'no'
    assert (
        TritonHalves().block_unsupported_reason(describe_block(module, x), ON_A_GPU._replace(gradients=False)) is None
    )


def test_torch_compile_asks_for_the_probes_while_it_traces(gpu, monkeypatch):
    asked = []

    def passing(probes, device_index):
        asked.extend(probes)
        return dict.fromkeys(probes, self_test_process.Result(PASSED, ''))

    def failure_under_auto(mode, probes, reason=backends.self_test_failure):
        return reason(mode._replace(backend='auto'), probes)

    monkeypatch.setattr(self_test, '_test', passing)
    monkeypatch.setattr(backends, 'self_test_failure', failure_under_auto)
    network = small(arch=dict(SMALL, depths=(1, 1, 1, 1)), groups=2, out_indices=0, backend='triton')
    with torch.no_grad(), torch.autocast('cpu', torch.float16):
        torch.compile(network, fullgraph=True, backend='eager')(torch.randn(1, 3, 8, 8))
    assert asked == probes_of([network], torch.float16, training=False)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    block=st.sampled_from(['nat', 'swin', 'caformer', 'biformer', 'stvit']),
    width=st.sampled_from([4, 12, 16]),
    groups=st.integers(1, 3),
    global_groups=st.integers(0, 3),
    ratio=st.sampled_from([0.7, 1.5, 4]),
    extras=st.fixed_dictionaries(
        dict(rescale=st.booleans(), layer_scale=st.sampled_from([None, 0.1]), global_grid=st.sampled_from([None, 3]))
    ),
)
def test_the_modules_of_any_probe_have_that_probe(block, width, groups, global_groups, ratio, extras):
    arch = dict(SMALL, embed_dims=width * groups * 2, depths=(2, 1, 1, 1), mlp_ratio=ratio)
    with torch.device('meta'):
        network = GVT(arch, block, groups=groups, global_groups=min(groups, global_groups), **extras)
    probes = probes_of([network], torch.float16, training=True)
    assert probes and [Probe.from_json(json.loads(json.dumps(probe))) for probe in probes] == probes
    for probe in (probe for probe in probes if probe.operator == BLOCKS):
        module = probe_module(probe)
        described = describe_block(module.blocks[-1], torch.empty(1, 1, 1, *module.token_shape))
        assert probe in block_probes(described, ON_A_GPU, module.with_mixer)


@pytest.mark.parametrize(
    ('version', 'accepted'), [((3, 3, 1), False), ((3, 4), True), ((3, 9, 2), True), ((3, 10), False)]
)
def test_only_versions_of_triton_that_we_have_compiled_with_are_accepted(monkeypatch, version, accepted):
    monkeypatch.setattr(self_test, 'installed_version', lambda name: version)
    assert (self_test.triton_version_problem.__wrapped__() is None) == accepted


def test_float32_and_an_old_gpu_are_not_even_tried_and_are_warned_of_once(gpu, monkeypatch):
    for _ in range(2):
        assert '--amp' in backends.triton_layer_unsupported_reason(ON_A_GPU._replace(compute_dtype=torch.float32))
    monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda _: (7, 5))
    assert 'capability 8.0' in backends.triton_layer_unsupported_reason(ON_A_GPU)
    assert self_test.run_supported([NORMALISES], 0) == {} and len(gpu.warnings) == 2


def test_gpus_that_torch_cannot_use_stop_a_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(device, 'DEVICE_FILES', tmp_path)
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: False)
    monkeypatch.delenv('CUDA_VISIBLE_DEVICES', raising=False)
    (tmp_path / 'nvidiactl').touch()
    assert device.unusable_gpu_reason() is None
    (tmp_path / 'nvidia0').touch()
    assert mmgvt('train', SHIPPED['detector'], '--work-dir', tmp_path / 'run') != 0
    assert '1 NVIDIA GPU' in capsys.readouterr().err and not (tmp_path / 'run').exists()
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '-1')
    assert device.unusable_gpu_reason() is None


@pytest.mark.slow
def test_the_doctor_tries_mmcv_s_operators():
    from mmgvt.api.doctor_gpu import mmcv_operators_fault

    assert mmcv_operators_fault('cpu') is None
    assert 'NMS or RoIAlign on meta fails' in mmcv_operators_fault('meta')
