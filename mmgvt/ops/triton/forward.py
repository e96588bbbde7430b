"""The forward pass of a run of blocks: for each, four kernels and the gate's small product."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from . import tuning
from .kernels.gate import gate_forward
from .kernels.norm_qkv import norm_qkv_forward
from .kernels.projection_ffn import projection_ffn_forward
from .launch import Buffers, Launcher, Pointer
from .run import BlockKernels, Run
from .shapes import Geometry


class _Kernels(BlockKernels):
    """The forward kernels. A block after the first reads the previous block's output, and applies that block's gate."""

    def __init__(self, geometry: Geometry, tilings: tuning.Tilings) -> None:
        super().__init__(geometry)
        first, later = dict(X=Pointer('x'), LOGITS=None), dict(X=Pointer('out'), LOGITS=Pointer('logits', lag=1))
        norm_qkv = self.tiled(
            norm_qkv_forward, tilings.norm_qkv, BIAS=self.linears.qkv_bias, OUT=Pointer('qkv'), **self.first_half
        )
        projection_ffn = self.tiled(
            projection_ffn_forward,
            tilings.projection_ffn,
            MIXED=Pointer('mixed'),
            PROJ_BIAS=self.vectors.proj_bias,
            FC2_BIAS=self.vectors.fc2_bias,
            OUT=Pointer('out'),
            SUMS=Pointer('sums'),
            **self.second_half,
        )
        self.halves = [(norm_qkv.replacing(**inputs), projection_ffn.replacing(**inputs)) for inputs in (first, later)]
        gated = dict(X=Pointer('out'), LOGITS=Pointer('logits'), OUT=Pointer('out'))
        self.gate = self.tiled(gate_forward, tuning.gate_tiling(geometry.width), **gated)


_kernels = lru_cache(maxsize=None)(_Kernels)


def _attention(run: Run, kernels: _Kernels, buffers: Buffers) -> list[Launcher]:
    """Returns the launches between the two halves of a block."""
    if not run.maps:
        return []
    launchers = run.maps.bind_forward(buffers, run.steps)
    if not run.maps.attention.padding(run.height, run.width):
        return launchers

    def fill_padding(block: int) -> None:  # Swin pads with zeros after the norm
        qkv, bias = run.outputs.activations.qkv, kernels.linears.qkv_bias
        qkv[block, run.images * run.tokens :] = buffers.tensor(bias, block)  # type: ignore[index, arg-type, assignment]

    return [fill_padding, *launchers]


def forward(run: Run, x: Tensor, mixer_eps: float, ffn_eps: float, gate_offset: float) -> None:
    """Fills the run's outputs. A block's gate is applied as the next block reads its input."""
    outputs, tilings, kernels, sums = run.outputs, run.tilings, _kernels(run.geometry, run.tilings), None
    packed = run.packed
    if packed.gate_weights is not None and packed.gate_biases is not None:
        sums = x.new_empty((run.images, run.tiles(tilings.projection_ffn), run.channels), dtype=torch.float32)
        weights = packed.gate_weights.float().view(run.blocks, run.channels, -1).mT.unbind()
        biases = (packed.gate_biases + gate_offset).float().chunk(run.blocks)
        totals, logits = outputs.totals.unbind(), outputs.logits.unbind()
    shared, stacked = run.maps.forward_tensors(packed.tables, run.blocks) if run.maps else ({}, {})
    buffers = run.buffers(dict(shared, x=x, sums=sums), dict(stacked, logits=None if sums is None else outputs.logits))
    attention = _attention(run, kernels, buffers)
    for block in range(run.blocks):
        if block < len(kernels.halves):
            first_half, second_half = kernels.halves[block]
            launchers = [
                second_half.bind(buffers, run.programs(tilings.projection_ffn), tokens=run.tokens, eps=ffn_eps)
            ]
            if run.maps:
                norm_qkv = first_half.bind(buffers, run.programs(tilings.norm_qkv), tokens=run.tokens, eps=mixer_eps)
                launchers = [norm_qkv, *attention, *launchers]
        for launch in launchers:
            launch(block)
        if sums is not None:
            torch.sum(sums, 1, out=totals[block])
            torch.addmm(biases[block], totals[block], weights[block], alpha=1 / run.tokens, out=logits[block])
    if sums is not None:
        kernels.gate.bind(buffers, run.programs(run.gate_tiling), tokens=run.tokens)(run.blocks - 1)
    else:  # an operator's result must not hold uninitialised memory
        outputs.totals.zero_()
        outputs.logits.zero_()
