"""Checks that the configs given launch only kernel variants that their probes launched. It traces shapes alone."""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / 'benchmarks'))

from gpu_model.pretend import pretending

# isort: split

import torch
from gpu_model import machine_code
from gpu_model.counting import CountingGPU
from gpu_model.self_test import assume_self_test_passed

from mmgvt import GVT
from mmgvt.analysis.kernel_check import _results
from mmgvt.analysis.probe_modules import probe_module
from mmgvt.api.shipped_probes import shipped_probes
from mmgvt.mm.config import load_config
from mmgvt.mm.config.precision import inheriting_dtype, loop_dtype, set_precision, training_dtype
from mmgvt.mm.engine.hooks.self_test import probes_of_run
from mmgvt.ops.triton import self_test
from mmgvt.pretrain.distiller import GVTDistiller
from mmgvt.pretrain.student import Student

SIZES = (2, 3, 800, 1344), (1, 3, 97, 131), (3, 3, 32, 32)


def variants(gpu):
    found, gpu.calls = {machine_code.variant(call.triton) for call in gpu.calls if call.triton}, []
    return found


def launched_by_probes(gpu, probes):
    for probe in probes:
        module = probe_module(probe).cuda()
        _results(module, torch.empty(*module.maps[0], *module.token_shape).cuda(), getattr(torch, probe.dtype), True)
    return variants(gpu)


def launched_by_the_run(gpu, cfg, donor):
    found = set()
    settings = {key: value for key, value in cfg.model.backbone.items() if key not in ('type', 'init_cfg')}
    plain, saving = (GVT(**settings, **changes).cuda() for changes in ({}, dict(with_cp=True, frozen_stages=1)))
    for size in SIZES:
        for training, dtype in (True, training_dtype(cfg)), (False, loop_dtype(cfg, 'val_cfg')):
            gpu.step(plain, torch.empty(size).cuda(), training, dtype)
            found |= variants(gpu)
    gpu.forward(saving, torch.empty(SIZES[1]).cuda(), True, training_dtype(cfg))[0][-1].sum().backward()
    if inheriting_dtype(cfg):
        student = Student.from_config(cfg, cfg.model.backbone)
        backbone = dict(student.backbone, type='GVTBackbone', drop_path_rate=0.0)
        model = GVTDistiller(backbone, dict(weights=donor, size=224), student.mean, student.std).cuda()
        for standardiser in model.standardisers:
            standardiser._known_batches = standardiser.BATCHES  # which it would read from the GPU
        with torch.autocast('cuda', inheriting_dtype(cfg)):
            sum(model(torch.empty(8, 3, 224, 224).cuda(), mode='loss').values()).backward()
    return found | variants(gpu)


with tempfile.NamedTemporaryFile(suffix='.pth') as donor:
    torch.save(GVT('swin-tiny').state_dict(), donor.name)  # in place of the published weights
    with pretending(CountingGPU()) as gpu:
        assume_self_test_passed()
        for name in sys.argv[1:]:
            cfg = set_precision(load_config(name))
            probes = probes_of_run(cfg, testing=False)
            self_test._results.clear()
            launched, probed = launched_by_the_run(gpu, cfg, donor.name), launched_by_probes(gpu, probes)
            assert {probe for _, probe in self_test._results} <= set(probes), 'the run asked for a probe too late'
            assert launched <= probed, '\n'.join(launched - probed)
            print(f'{name}: {len(launched)} variants, all probed; shipped: {set(probes) <= set(shipped_probes())}')
