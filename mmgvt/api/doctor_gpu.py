"""The part of `doctor` that needs torch: the GPUs, and the backends that can run."""

from __future__ import annotations

from importlib.util import find_spec

import torch

from ..ops import backends
from ..ops.cpu import library
from ..ops.mode import Mode
from ..ops.neighborhood import choose_path
from ..ops.triton import self_test
from ..ops.triton.self_test_process import PASSED
from ..utils.device import unusable_gpu_reason
from ..utils.remedies import problem_in_new_process
from .shipped_probes import TRAINING_DTYPE, shipped_probes

_MMCV_OPERATORS = """
import torch
from mmcv.ops import nms, roi_align
boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5]], device={device!r})
assert nms(boxes, boxes.new_tensor([0.5, 0.9]), 0.5)[1].tolist() == [1], 'NMS kept the wrong boxes'
pooled = roi_align(boxes.new_ones(1, 1, 8, 8), boxes.new_tensor([[0, 1, 1, 5, 5]]), 2)
assert abs(pooled.mean().item() - 1) < 1e-5, 'RoIAlign gave wrong values'
"""


def mmcv_operators_fault(device: str) -> str | None:
    """Runs NMS and RoIAlign, which every detector needs, on `device`. Returns the error, or None if they work."""
    return problem_in_new_process(_MMCV_OPERATORS.format(device=device), f"mmcv's NMS or RoIAlign on {device}")


def _report_gpu() -> list[str]:
    """Runs the self-test afresh, and returns the faults. An unsupported GPU or torch is only printed."""
    faults = list(filter(None, [mmcv_operators_fault('cuda')])) if find_spec('mmcv') else []
    if reason := self_test.unsupported_reason(0, TRAINING_DTYPE):
        print(f"'auto' uses eager torch, and not the fused kernels: {reason}")
        return faults
    probes = shipped_probes()
    self_test.forget(probes, 0)
    results = self_test.run(probes, 0)
    passed = sum(result.status == PASSED for result in results.values())
    print(f"The fused kernels' self-test: {passed} of {len(probes)} probes passed")
    return faults + [f'{self_test.FALLBACK}: {problem}' for problem in self_test.problems(results)]


def _report_backends(device: str) -> None:
    mode = Mode.of('auto', torch.empty(1, device=device))
    taken = '' if device == 'cuda' else f"; 'auto' takes {choose_path(mode, has_bias=True)!r}"
    print(f'Backends on {device}{taken}:')
    for name in backends.BACKENDS[1:]:
        reason = None if name == 'torch' else backends.unavailable_reason(name, mode)
        if reason:
            print(f'  {name:16}no: {reason}')
        elif name == 'cpu':
            print(f'  {name:16}yes ({library.current().instruction_set})')
        else:
            print(f'  {name:16}yes' + (" (with position='rope')" if name == 'natten' else ''))


def report_devices() -> list[str]:
    """Prints the GPUs and the backends that can run, and returns the problems."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # with an old driver, it still counts them
    gpus = [torch.cuda.get_device_name(index) for index in range(count)]
    print(f'torch {torch.__version__}, GPUs: {gpus or "none"}')
    _report_backends('cuda' if gpus else 'cpu')
    return _report_gpu() if gpus else list(filter(None, [unusable_gpu_reason()]))
