"""Takes the kernels' self-test as done, for scripts that count what a run would launch."""

from __future__ import annotations

import torch

from mmgvt.ops.triton import verdict


def assume_self_test_passed() -> None:
    """Lets `backend='auto'` take the fused kernels in half precision on each pretended GPU, and print nothing."""
    for index in range(torch.cuda.device_count()):
        for dtype in torch.float16, torch.bfloat16, torch.float32:
            verdict.adopt(index, dtype, verdict.Verdict(dtype != torch.float32, 'assumed'), log=lambda line: None)
