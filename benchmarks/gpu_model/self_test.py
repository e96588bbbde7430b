"""Skips the kernels' self-test, for scripts that count or rehearse what a run would do after it."""

from __future__ import annotations

from typing import Iterable

from mmgvt.ops.triton import self_test
from mmgvt.ops.triton.probes import Probe
from mmgvt.ops.triton.self_test_process import FAILED, PASSED, Result


def assume_self_test_passed(passed: bool = True, log: bool = False) -> None:
    """Gives each probe of this process that result. With `log`, it prints a line wherever probes would have run."""
    status = PASSED if passed else FAILED

    def assume(probes: Iterable[Probe], device_index: int) -> self_test.Results:
        if log:
            print(f'The self-test would run here, on cuda:{device_index}', flush=True)
        return dict.fromkeys(probes, Result(status, f'their self-test is assumed to have {status}'))

    self_test._test, self_test._cached = assume, lambda path: None
