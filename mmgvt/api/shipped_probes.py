"""The self-test's probes for `mmgvt doctor` and benchmarks/gpu_check.py, which have no config to take them from."""

from __future__ import annotations

import torch

from ..fusion import probes_of
from ..network import GVT
from ..ops.triton.probes import Probe
from ..pretrain.probes import donor_probes

TRAINING_DTYPE, INHERITING_DTYPE = torch.float16, torch.bfloat16  # as in a run with no flags


def shipped_probes() -> list[Probe]:
    """Returns the probes of a default GVT-Tiny run that inherits, and of one stage of Swin and of CAFormer blocks."""
    with torch.device('meta'):
        tiny = GVT('tiny')
        others = [GVT('tiny', 'swin', out_indices=0), GVT('tiny', 'caformer', out_indices=0, layer_scale=1.0)]
    probes = probes_of([tiny], TRAINING_DTYPE, training=True) + probes_of([tiny], INHERITING_DTYPE, training=True)
    return probes + donor_probes(tiny.architecture, None, INHERITING_DTYPE) + probes_of(others, TRAINING_DTYPE, True)
