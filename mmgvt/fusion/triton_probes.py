"""Which probes of the self-test some blocks will need, worked out before they run and with no GPU."""

from __future__ import annotations

from typing import Iterable

import torch
from torch import nn

from ..blocks import GroupedBlock
from ..blocks.nat import NeighborhoodMixer
from ..ops.mode import Mode
from ..ops.triton.probes import ATTENTION, Probe, probes_for
from ..ops.triton.shapes import Attention
from .describe import describe_block
from .parts import Opaque
from .triton_blocks import block_probes, structure_unsupported_reason
from .triton_halves import half_probes

_LARGE_SIDE = 1 << 16  # of a map that no mixer pads


def _neighborhood_probes(block: GroupedBlock, mode: Mode) -> list[Probe]:
    """Returns the probes of a NAT mixer that runs as a module, where attention chooses its kernel by itself."""
    mixer = block.local_mixer
    if not isinstance(mixer, NeighborhoodMixer):
        return []
    head_size = block.spec.channels // block.mixer_groups // mixer.heads
    attention = Attention(block.local_groups, 0, mixer.heads, head_size, mixer.kernel_size, windows=0, grid=0)
    if attention.unsupported_reason():
        return []
    return probes_for(ATTENTION, attention, mode.compute_dtype, mode.compute_dtype, mode.gradients, mixer.dilation)


def _probes_of_block(block: GroupedBlock, dtype: torch.dtype, training: bool) -> list[Probe]:
    weight = next(block.parameters())
    x = weight.new_empty(()).expand(1, _LARGE_SIDE, _LARGE_SIDE, block.spec.channels)
    mode = Mode.of('auto', x)._replace(compute_dtype=dtype, gradients=training)
    described = describe_block(block, x)
    if isinstance(described, Opaque):
        return _neighborhood_probes(block, mode)
    described = described._replace(drop_path=0.0)  # the block may not be in the mode in which it will run
    if structure_unsupported_reason(described) is None:
        return block_probes(described, mode, with_mixer=True)
    return [*half_probes(described, mode), *_neighborhood_probes(block, mode)]


def probes_of(modules: Iterable[nn.Module], dtype: torch.dtype, training: bool) -> list[Probe]:
    """Returns the probes of every block within `modules`, under autocast to `dtype`. The meta device will do."""
    blocks = [block for module in modules for block in module.modules() if isinstance(block, GroupedBlock)]
    return list(dict.fromkeys(probe for block in blocks for probe in _probes_of_block(block, dtype, training)))
