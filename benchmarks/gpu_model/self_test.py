"""Skips the kernels' self-test, for scripts that count or rehearse what a run would do after it."""

from __future__ import annotations

import torch

from mmgvt.ops.triton import verdict


def assume_self_test_passed(passed: bool = True) -> None:
    """Gives each self-test of this process that result. A GPU or a precision that is never tested is still refused."""

    def examine(device_index: int, dtype: torch.dtype, afresh: bool = False) -> verdict.Verdict:
        reason = verdict.unfit(device_index, dtype)
        assumed = f'their self-test is assumed to have {"passed" if passed else "failed"}'
        return verdict.Verdict(passed and reason is None, reason or assumed)

    verdict.examine = examine
