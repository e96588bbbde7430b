"""The backward pass of a run of blocks: for each, five kernels and the gate's small product.

Kernels write partial sums of the parameters' gradients, which are added up once for the whole run.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from . import tuning
from .buffers import MaybeTensor, Outputs
from .kernels.gate import gate_backward
from .kernels.norm_qkv import norm_qkv_backward
from .kernels.projection_ffn import projection_ffn_backward
from .kernels.weight_grads import weight_grads
from .launch import Launcher, bind
from .run import MaybePerBlock, Run
from .shapes import Linears, Vectors, ceil_div, linear_sizes, vector_sizes

_FEWEST_BLOCKS_IN_A_SHARE = 4


class Grads(NamedTuple):
    """In the order of the operator's arguments."""

    x: Tensor
    linears: Tensor
    tables: MaybeTensor
    vectors: Tensor
    scales: MaybeTensor
    gate_weights: MaybeTensor
    gate_biases: MaybeTensor


class _Backward:
    """The scratch memory that all blocks share, and the binding of a block's kernels to it."""

    def __init__(self, run: Run, outputs: Outputs) -> None:
        self.run, self.kept, geometry, out = run, outputs.activations.map(run.per_block), run.geometry, outputs.out
        self.dx = torch.empty_like(out)
        self.ffn_normed, self.dffn = (torch.empty_like(out, dtype=outputs.linears.dtype) for _ in range(2))
        self.mixer_normed, self.dproj, self.dmixed = (
            torch.empty_like(self.dffn) if run.maps else None for _ in range(3)
        )
        qkv = outputs.activations.qkv
        self.dqkv = None if qkv is None else qkv.new_empty(qkv.shape[1:])

        tiling, tokens = run.tilings.weight_grads, run.images * run.tokens
        ffn_parts = ceil_div(geometry.hidden, tiling.chunk)
        mixer_parts = ceil_div(3 * geometry.width, tiling.chunk) + ceil_div(geometry.width, tiling.chunk)
        self.parts = ffn_parts + (mixer_parts if run.maps else 0)
        most_shares = ceil_div(tuning.WEIGHT_GRAD_PROGRAMS, geometry.groups * ffn_parts)
        self.tokens_per_share = (
            max(_FEWEST_BLOCKS_IN_A_SHARE, ceil_div(tokens, most_shares * tiling.block)) * tiling.block
        )
        self.shares = ceil_div(tokens, self.tokens_per_share)

        tiles = run.images * run.tiles(run.tilings.projection_ffn_backward)
        self.linear_sums = out.new_empty(run.blocks, self.shares, sum(linear_sizes(geometry)), dtype=torch.float32)
        self.vector_sums = out.new_empty(run.blocks, tiles, sum(vector_sizes(geometry)), dtype=torch.float32)
        self.dlinears = Linears(*run.parts(self.linear_sums.select(1, 0), linear_sizes(geometry)))
        self.dvectors = Vectors(*run.parts(self.vector_sums.select(1, 0), vector_sizes(geometry)))

    def new_logit_sums(self, tiling: tuning.Tiling) -> Tensor:
        return self.vector_sums.new_empty(self.run.images, self.run.tiles(tiling), self.run.channels)

    def second_half(self, grad: Tensor, dmean: MaybeTensor) -> Launcher:
        run, dvectors = self.run, self.dvectors
        return run.bind(
            projection_ffn_backward,
            run.tilings.projection_ffn_backward,
            DOUT=grad,
            DMEAN=dmean,
            STANDARDISED=self.kept.ffn_values,
            STATISTICS=self.kept.ffn_statistics,
            DY=self.dx,
            DMIXED=self.dmixed,
            NORMED=self.ffn_normed,
            DFFN=self.dffn,
            DPROJ=self.dproj,
            DNORM_WEIGHT=dvectors.ffn_norm_weight,
            DNORM_BIAS=dvectors.ffn_norm_bias,
            DFC2_BIAS=dvectors.fc2_bias,
            DPROJ_BIAS=dvectors.proj_bias,
            DSHORTCUT_SCALE=dvectors.shortcut_scale,
            tokens=run.tokens,
            HIDDEN=run.geometry.hidden,
            SUMS_STRIDE=self.vector_sums.shape[2],
            **run.second_half,
        )

    def attention(self, tables: MaybeTensor, bias_grads: MaybeTensor) -> tuple[list[Launcher], MaybeTensor]:
        """The attention's launches, and the tensor in which they leave the gradient of the pooled keys and values."""
        run, kept = self.run, self.kept
        if not run.maps:
            return [], None
        assert kept.qkv and kept.mixed and kept.logsum and self.dmixed is not None and self.dqkv is not None
        bias = run.maps.bias_tiles(tables, run.blocks, backward=True)
        return run.maps.bind_backward(
            kept.qkv, bias, run.steps, kept.pooled, kept.mixed, kept.logsum, self.dmixed, self.dqkv, bias_grads
        )

    def first_half(self, dpooled: MaybeTensor, logits: MaybePerBlock, dlogits: MaybeTensor) -> list[Launcher]:
        run, maps = self.run, self.run.maps
        if not maps:
            return []
        launch = run.bind(
            norm_qkv_backward,
            run.tilings.norm_qkv_backward,
            DOUT=self.dqkv,
            DPOOLED=dpooled,
            DSHORTCUT=self.dx,
            STANDARDISED=self.kept.mixer_values,
            STATISTICS=self.kept.mixer_statistics,
            LOGITS=logits,
            NORM_WEIGHT=run.vectors.mixer_norm_weight,
            NORM_BIAS=run.vectors.mixer_norm_bias,
            WEIGHT=run.linears.qkv_weight,
            DX=self.dx,
            NORMED=self.mixer_normed,
            DNORM_WEIGHT=self.dvectors.mixer_norm_weight,
            DNORM_BIAS=self.dvectors.mixer_norm_bias,
            DLOGITS=dlogits,
            height=run.height,
            width=run.width,
            grid_rows=maps.grid_rows,
            grid_columns=maps.grid_columns,
            GLOBAL_GROUPS=maps.attention.global_groups,
            SUMS_STRIDE=self.vector_sums.shape[2],
        )
        return [launch]

    def weights(self) -> list[Launcher]:
        run, dlinears, tiling = self.run, self.dlinears, self.run.tilings.weight_grads
        tokens = run.images * run.tokens
        arguments: dict[str, object] = dict(
            DFFN=self.dffn,
            FFN_NORMED=self.ffn_normed,
            DQKV=self.dqkv,
            MIXER_NORMED=self.mixer_normed,
            DPROJ=self.dproj,
            MIXED=self.kept.mixed,
            DFC1_WEIGHT=dlinears.fc1_weight,
            DFC1_BIAS=dlinears.fc1_bias,
            DSTAR_SCALE=dlinears.star_scale,
            DSTAR_BIAS=dlinears.star_bias,
            DFC2_WEIGHT=dlinears.fc2_weight,
            DQKV_WEIGHT=dlinears.qkv_weight,
            DQKV_BIAS=dlinears.qkv_bias,
            DPROJ_WEIGHT=dlinears.proj_weight,
            tokens=tokens,
            tokens_per_share=self.tokens_per_share,
            HIDDEN=run.geometry.hidden,
            BLOCK=tiling.block,
            CHUNK=tiling.chunk,
            SHARE_STRIDE=self.linear_sums.shape[2],
            **run.ffn,
            **run.sizes,
        )
        launch = bind(weight_grads, run.geometry.groups * self.shares * self.parts, tiling.resources, arguments)
        if not (run.maps and self.dqkv is not None and dlinears.qkv_bias and len(self.dqkv) > tokens):
            return [launch]
        local = 3 * run.maps.attention.local_groups * run.geometry.width  # only these see Swin's padding
        dpadding, dbias = self.dqkv[tokens:, :local], dlinears.qkv_bias.stacked[:, :local]

        def add_padding(block: int) -> None:
            dbias[block].add_(dpadding.sum(0, dtype=torch.float32))

        return [launch, add_padding]


def _columns(stacked: Tensor, sizes: list[int]) -> list[Tensor]:
    return list(stacked.view(-1, sum(sizes)).split(sizes, 1))


def _through_layer_scales(
    run: Run, linears: Tensor, vectors: Tensor, scales: Tensor, dlinears: Tensor, dvectors: Tensor
) -> Tensor:
    """The kernels gave the gradients of scale * weight and scale * bias. Corrects those, and returns the scales'."""
    weights, dweights = (Linears(*_columns(x, linear_sizes(run.geometry))) for x in (linears, dlinears))
    biases, dbiases = (Vectors(*_columns(x, vector_sizes(run.geometry))) for x in (vectors, dvectors))
    scales = scales.view(run.blocks, 2, run.channels)
    dscales = torch.zeros_like(scales, dtype=torch.float32)
    mixer = weights.proj_weight, dweights.proj_weight, biases.proj_bias, dbiases.proj_bias
    ffn = weights.fc2_weight, dweights.fc2_weight, biases.fc2_bias, dbiases.fc2_bias
    for half, (weight, dweight, bias, dbias) in enumerate((mixer, ffn)):
        if bias.numel():
            weight, dweight = (x.unflatten(1, (run.channels, -1)) for x in (weight, dweight))
            dscales[:, half] = torch.addcmul((dweight * weight).sum(2), dbias, bias)
            dweight *= scales[:, half, :, None]
            dbias *= scales[:, half]
    return dscales.flatten(0, 1)


def backward(
    run: Run,
    grad: Tensor,
    outputs: Outputs,
    tables: MaybeTensor,
    vectors: Tensor,
    scales: MaybeTensor,
    gate_weights: MaybeTensor,
) -> Grads:
    """The parameters' gradients are float32."""
    state, maps, last = _Backward(run, outputs), run.maps, run.blocks - 1
    bias_grads = maps.new_bias_grads(run.blocks, grad) if maps and tables is not None else None
    (attention, dpooled), weight_kernels = state.attention(tables, bias_grads), state.weights()
    dmean = logit_sums = None
    first_half = later_first_half = state.first_half(dpooled, None, None)
    if gate_weights is not None:
        all_dlogits, weights = torch.empty_like(outputs.logits), gate_weights.float().chunk(run.blocks)
        dlogits, dmean = all_dlogits.unbind(), all_dlogits.new_empty(run.images, run.channels)
        logit_sums = state.new_logit_sums(run.gate_tiling)
        gated = dict(DOUT=grad, OUT=outputs.out, LOGITS=run.per_block(outputs.logits), DX=state.dx, DLOGITS=logit_sums)
        run.bind(gate_backward, run.gate_tiling, tokens=run.tokens, **gated)(last)
        grad, earlier_sums = state.dx, state.new_logit_sums(run.tilings.norm_qkv_backward)
        if last:
            later_first_half = state.first_half(dpooled, run.per_block(outputs.logits, lag=1), earlier_sums)

    second_half = state.second_half(grad, dmean)
    for block in reversed(range(run.blocks)):
        if logit_sums is not None:
            torch.mm(torch.sum(logit_sums, 1, out=dlogits[block]), weights[block], out=dmean)
            logit_sums = earlier_sums
        for launch in (second_half, *attention, *(later_first_half if block else first_half), *weight_kernels):
            launch(block)
        if block and grad is not state.dx:
            grad, second_half = state.dx, state.second_half(state.dx, dmean)

    dlinears, dvectors = state.linear_sums.sum(1).view(-1), state.vector_sums.sum(1).view(-1)
    dgate_weights = dgate_biases = None
    if gate_weights is not None:
        dgate_weights = outputs.totals.new_empty(run.blocks, run.channels, run.channels)
        torch.bmm(all_dlogits.mT, outputs.totals / run.tokens, out=dgate_weights)
        dgate_weights, dgate_biases = dgate_weights.flatten(0, 1), all_dlogits.sum(1).view(-1)
    return Grads(
        state.dx,
        dlinears,
        None if maps is None or bias_grads is None else maps.table_grads(bias_grads),
        dvectors,
        None if scales is None else _through_layer_scales(run, outputs.linears, vectors, scales, dlinears, dvectors),
        dgate_weights,
        dgate_biases,
    )
