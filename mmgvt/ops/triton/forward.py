"""The forward pass of a run of blocks: for each, four kernels and the gate's small product."""

from __future__ import annotations

import torch
from torch import Tensor

from .buffers import MaybeTensor, Outputs
from .kernels.gate import gate_forward
from .kernels.norm_qkv import norm_qkv_forward
from .kernels.projection_ffn import projection_ffn_forward
from .launch import Launcher
from .run import MaybePerBlock, Run


class _Forward:
    """Binds the kernels of a block to the buffers of a run."""

    def __init__(self, run: Run, outputs: Outputs, sums: MaybeTensor, mixer_eps: float, ffn_eps: float) -> None:
        self.run, self.out, self.sums, self.mixer_eps, self.ffn_eps = run, outputs.out, sums, mixer_eps, ffn_eps
        self.kept = outputs.activations.map(run.per_block)

    def attention(self, tables: MaybeTensor) -> list[Launcher]:
        """The launches between the two halves, which are the same for the first block and the later ones."""
        run, kept = self.run, self.kept
        if not run.maps:
            return []
        assert kept.qkv and kept.mixed and run.linears.qkv_bias
        bias = run.maps.bias_tiles(tables, run.blocks, backward=False)
        launchers = run.maps.bind_forward(kept.qkv, bias, run.steps, kept.pooled, kept.mixed, kept.logsum)
        if not run.maps.attention.padding(run.height, run.width):
            return launchers
        padding, qkv_bias = kept.qkv.stacked[:, run.images * run.tokens :], run.linears.qkv_bias.stacked

        def fill_padding(block: int) -> None:  # Swin pads with zeros after the norm
            padding[block] = qkv_bias[block]

        return [fill_padding, *launchers]

    def block(self, x: Tensor, logits: MaybePerBlock, attention: list[Launcher]) -> list[Launcher]:
        """The launches of a block that reads `x`, and first applies the gate of `logits` to it."""
        run, kept, inputs = self.run, self.kept, dict(X=x, LOGITS=logits, tokens=self.run.tokens)
        second_half = run.bind(
            projection_ffn_forward,
            run.tilings.projection_ffn,
            MIXED=kept.mixed,
            PROJ_BIAS=run.vectors.proj_bias,
            FC2_BIAS=run.vectors.fc2_bias,
            OUT=self.out,
            SUMS=self.sums,
            STANDARDISED=kept.ffn_values,
            STATISTICS=kept.ffn_statistics,
            eps=self.ffn_eps,
            HIDDEN=run.geometry.hidden,
            **inputs,
            **run.second_half,
        )
        if not run.maps:
            return [second_half]
        first_half = run.bind(
            norm_qkv_forward,
            run.tilings.norm_qkv,
            NORM_WEIGHT=run.vectors.mixer_norm_weight,
            NORM_BIAS=run.vectors.mixer_norm_bias,
            WEIGHT=run.linears.qkv_weight,
            BIAS=run.linears.qkv_bias,
            OUT=kept.qkv,
            STANDARDISED=kept.mixer_values,
            STATISTICS=kept.mixer_statistics,
            eps=self.mixer_eps,
            **inputs,
        )
        return [first_half, *attention, second_half]


def forward(
    run: Run,
    x: Tensor,
    gate_weights: MaybeTensor,
    gate_biases: MaybeTensor,
    tables: MaybeTensor,
    outputs: Outputs,
    mixer_eps: float,
    ffn_eps: float,
) -> None:
    """Fills `outputs`. A block's gate is applied as the next block reads its input."""
    out, sums, earlier_logits = outputs.out, None, None
    if gate_weights is not None and gate_biases is not None:
        sums = x.new_empty(run.images, run.tiles(run.tilings.projection_ffn), run.channels, dtype=torch.float32)
        weights = gate_weights.float().view(run.blocks, run.channels, -1).mT.unbind()
        biases = gate_biases.float().chunk(run.blocks)
        totals, logits = outputs.totals.unbind(), outputs.logits.unbind()
        earlier_logits = run.per_block(outputs.logits, lag=1)
    kernels = _Forward(run, outputs, sums, mixer_eps, ffn_eps)
    attention = kernels.attention(tables)
    for block in range(run.blocks):
        if block < 2:  # the blocks after the second take its kernels
            launchers = kernels.block(out, earlier_logits, attention) if block else kernels.block(x, None, attention)
        for launch in launchers:
            launch(block)
        if sums is not None:
            torch.sum(sums, 1, out=totals[block])
            torch.addmm(biases[block], totals[block], weights[block], alpha=1 / run.tokens, out=logits[block])
    if sums is not None:
        gated = dict(X=out, LOGITS=run.per_block(outputs.logits), OUT=out)
        run.bind(gate_forward, run.gate_tiling, tokens=run.tokens, **gated)(run.blocks - 1)
    else:  # an operator's result must not hold uninitialised memory
        outputs.totals.zero_()
        outputs.logits.zero_()
