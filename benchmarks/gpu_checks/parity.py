"""Every shipped probe through the self-test's own process, and then two checks at sizes that no probe has."""

from __future__ import annotations

import time
from functools import partial

import torch

from mmgvt.analysis import kernel_check
from mmgvt.api.shipped_probes import TRAINING_DTYPE, shipped_probes
from mmgvt.ops import neighborhood_attention
from mmgvt.ops.triton import self_test
from mmgvt.ops.triton.probes import Probe
from mmgvt.ops.triton.self_test_process import PASSED

from . import attempt

GPU = torch.device('cuda', 0)
_LARGE_MAPS, _REHEARSED_MAPS = (2, 50, 84), (1, 2, 3)  # the first is the third stage's on COCO
_BYTES_FOR_LARGE_OFFSETS = 48 << 30


def _say(passed: bool, text: str) -> bool:
    print(f'{"ok  " if passed else "FAIL"} {text}', flush=True)
    return passed


def _on_large_maps(probe: Probe, size: tuple[int, int, int]) -> bool:
    result = kernel_check.check(probe, GPU, [size])
    return _say(result.status == PASSED, f'{probe}, on {size} maps: {result.detail}')


def _large_offsets() -> bool:
    """Checks that an image whose q, k and v lie beyond element 2**31 gets the results that it gets alone."""

    def results(x: torch.Tensor) -> list[torch.Tensor]:
        out = neighborhood_attention(x.requires_grad_(), x, x, 7, backend='triton')
        return [out.detach()[-1].clone(), torch.autograd.grad(out, x, x.detach())[0][-1].clone()]

    x = torch.randn(90, 256, 256, 8, 16, device=GPU, dtype=TRAINING_DTYPE)
    return _say(all(map(torch.equal, results(x[-1:].clone()), results(x))), '64-bit offsets')


def check_kernels(rehearse: bool) -> bool:
    """Prints every result, and returns whether all passed."""
    if reason := self_test.unsupported_reason(GPU.index, TRAINING_DTYPE):
        return _say(False, f'The kernels cannot run here: {reason}')
    start, probes = time.perf_counter(), shipped_probes()
    self_test.forget(probes, GPU.index)
    results = self_test.run(probes, GPU.index)
    passed = [probe for probe, result in results.items() if _say(result.status == PASSED, f'{probe}: {result.detail}')]
    print(f'{len(passed)} of {len(probes)} probes passed, in {time.perf_counter() - start:.0f} s', flush=True)

    trained = [probe for probe in passed if probe.training]  # whose kernels are compiled by now
    size = _REHEARSED_MAPS if rehearse else _LARGE_MAPS
    checks = {str(probe): partial(_on_large_maps, probe, size) for probe in trained[: 1 if rehearse else None]}
    if not rehearse and torch.cuda.mem_get_info()[0] > _BYTES_FOR_LARGE_OFFSETS:
        checks['64-bit offsets'] = _large_offsets
    return all([attempt(title, check) for title, check in checks.items()]) and len(passed) == len(probes)
