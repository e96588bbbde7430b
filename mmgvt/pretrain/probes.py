"""The probes of the kernels' self-test that a donor will need. A default donor is not downloaded to find them."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from filelock import FileLock

from ..errors import CheckpointError
from ..fusion import probes_of
from ..network import GVT, presets
from ..network.architecture import Architecture
from ..ops.triton.probes import Probe
from .donor import SWIN_BASE, SWIN_SMALL, SWIN_TINY, Donor, default_donor

_PRESETS = {SWIN_TINY: 'swin-tiny', SWIN_SMALL: 'swin-small', SWIN_BASE: 'swin-base'}
_STRUCTURE = ('embed_dims', 'depths', 'num_heads', 'mlp_ratio', 'stem')


def _donor_network(student: Architecture, source: str) -> GVT:
    if source in _PRESETS:
        arch = {key: presets.ORIGINALS[_PRESETS[source]][key] for key in _STRUCTURE}
        with torch.device('meta'):  # as `Donor.for_student` builds it
            return GVT(arch, 'swin' if student.block == 'swin' else 'nat', groups=1, rescale=False)
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # the lock only keeps the ranks from all downloading it
            stack.enter_context(FileLock(Path(torch.hub.get_dir(), 'mmgvt', 'donor.lock')))
        return Donor.for_student(student, source).network


def donor_probes(student: Architecture, source: str | None, dtype: torch.dtype) -> list[Probe]:
    """Returns the probes that `source`, or the student's default donor, needs under autocast to `dtype`."""
    try:
        network = _donor_network(student, source or default_donor(student))
    except CheckpointError:  # the run reports it later, with advice
        return []
    return probes_of([network], dtype, training=False)
