"""The kernels' self-test, then the backbones' timings, on a GPU: python benchmarks/gpu_check.py

Each part runs in a process of its own and goes on after a failure, so that one visit to a GPU shows all that it can.
It needs torch, Triton and timm, and no OpenMMLab. With no GPU, --rehearse runs the very same probes on a pretended one,
in Triton's interpreter, and takes the timings through their steps on the CPU at small sizes.
"""

from __future__ import annotations

import argparse
import subprocess
import sys

PARTS = ('self-test', 'timings')


def run_part(part: str, dtype: str, rehearse: bool) -> bool:
    """Returns whether all went well. The pretended GPU must be in place before torch is imported."""
    if rehearse and part == 'self-test':
        from gpu_model.rehearsal import Rehearsal

        Rehearsal().export()
        Rehearsal().start()
    import torch

    if not (rehearse or torch.cuda.is_available()):
        sys.exit('There is no GPU here. --rehearse needs none.')
    if part == 'self-test':
        from gpu_checks.parity import check_kernels

        return check_kernels(rehearse)
    from gpu_checks.timings import time_backbones

    return time_backbones(dtype, rehearse)


def main(only: str | None, dtype: str, rehearse: bool) -> int:
    if only:
        return 0 if run_part(only, dtype, rehearse) else 1
    statuses = [subprocess.call([sys.executable, *sys.argv, '--only', part]) for part in PARTS]
    return 1 if any(statuses) else 0


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--only', choices=PARTS)
    text = 'of the timings (default: float16, which a run trains in)'
    parser.add_argument('--dtype', choices=['float16', 'bfloat16'], default='float16', help=text)
    parser.add_argument('--rehearse', action='store_true')
    sys.exit(main(**vars(parser.parse_args())))
