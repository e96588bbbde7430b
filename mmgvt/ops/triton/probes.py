"""Probes: the units of the kernels' self-test.

Triton compiles a variant of a kernel for each width, type and optional step, and any one variant could be miscompiled.
A probe holds all that decides which variants an operator launches. The image's size is not part of it.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch

from .shapes import Attention, Geometry

BLOCKS, ATTENTION, NORM = 'blocks', 'attention', 'norm'  # the three operators


class Probe(NamedTuple):
    """One way to call one of the operators. Every field is plain data, so that it can be sent to another process."""

    operator: str
    sizes: tuple[int, ...]  # the operator's `Geometry` or `Attention`, or a norm's groups and width
    dtype: str  # of the matrix products
    input_dtype: str  # and of the parameters
    training: bool
    step: int = 0  # the dilation or the shift
    scaled: bool = False  # by layer scales
    gated: bool = False

    @staticmethod
    def from_json(fields: Sequence[Any]) -> Probe:
        """Rebuilds a probe from the list that `json` made of it."""
        probe = Probe(*fields)
        return probe._replace(sizes=tuple(probe.sizes))

    def fallbacks(self) -> list[Probe]:
        """Returns the probes of the kernels for parts of a block, which serve if this probe does not pass."""
        geometry = Geometry.from_ints(self.sizes) if self.operator == BLOCKS else None
        if geometry is None or geometry.attention is None:
            return []
        ffn = self._replace(sizes=tuple(geometry._replace(attention=None).to_ints()), step=0)
        norm = Probe(NORM, (geometry.groups, geometry.width), self.dtype, self.input_dtype, self.training)
        local = tuple(geometry.attention._replace(global_groups=0, grid=0))
        attention = Probe(ATTENTION, local, self.dtype, self.dtype, self.training, self.step)
        return [norm, ffn, attention] if geometry.attention.local_groups else [norm, ffn]

    def __str__(self) -> str:
        if self.operator == NORM:
            subject = 'norm of {} x {}'.format(*self.sizes)
        elif self.operator == ATTENTION:
            attention = Attention(*self.sizes)
            heads = attention.local_groups * attention.heads
            subject = f'{heads} heads of {attention.head_size}, {_pattern(attention, self.step)}'
        else:
            geometry = Geometry.from_ints(self.sizes)
            subject = f'{geometry.groups} x {geometry.width}, {"StarReLU" if geometry.star_relu else "GELU"}'
            mixer = geometry.attention
            subject = f'blocks of {subject}, {_pattern(mixer, self.step)}' if mixer else f'FFN of {subject}'
        return f'{subject}, {"training" if self.training else "inference"} in {self.dtype}'


def _pattern(attention: Attention, step: int) -> str:
    if not attention.local_groups:
        return 'global attention'
    if attention.windows:
        return f'windows of {attention.size} shifted by {step}'
    return f'neighbourhoods of {attention.size}' + (f' dilated by {step}' if step > 1 else '')


def probes_for(
    operator: str,
    sizes: Sequence[int],
    dtype: torch.dtype,
    input_dtype: torch.dtype,
    training: bool,
    step: int = 0,
    scaled: bool = False,
    gated: bool = False,
) -> list[Probe]:
    """Returns the probes that a call must have passed. Training needs inference's too, which frozen layers launch."""
    types = str(dtype).replace('torch.', ''), str(input_dtype).replace('torch.', '')
    modes = (False, True) if training else (False,)
    return [Probe(operator, tuple(int(size) for size in sizes), *types, mode, step, scaled, gated) for mode in modes]
