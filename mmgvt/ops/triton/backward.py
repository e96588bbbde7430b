"""The backward pass of a run of blocks: for each, five kernels and the gate's small product.

Kernels write partial sums of the parameters' gradients, which are added up once for the whole run.
"""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from . import tuning
from .kernels.gate import gate_backward
from .kernels.norm_qkv import norm_qkv_backward
from .kernels.projection_ffn import projection_ffn_backward
from .kernels.weight_grads import weight_grads
from .launch import Buffers, Kernel, Launcher, Pointer, Tensors
from .run import BlockKernels, Run, parts_of
from .shapes import Geometry, Linears, Vectors, ceil_div, linear_sizes, vector_sizes

_MIN_BLOCKS_PER_SHARE = 4


class _Kernels(BlockKernels):
    """The backward kernels. Blocks share scratch memory, and each leaves its input's gradient in 'dx'."""

    def __init__(self, geometry: Geometry, tilings: tuning.Tilings) -> None:
        super().__init__(geometry)
        self.linear_size, self.vector_size = sum(linear_sizes(geometry)), sum(vector_sizes(geometry))
        dlinears = self.dlinears = Linears(*parts_of('dlinears', linear_sizes(geometry)))
        dvectors, dx = Vectors(*parts_of('dvectors', vector_sizes(geometry))), Pointer('dx')
        gated = dict(DOUT=Pointer('grad'), OUT=Pointer('out'), LOGITS=Pointer('logits'), DLOGITS=Pointer('last_sums'))
        self.gate = self.tiled(gate_backward, tuning.gate_tiling(geometry.width), DX=dx, **gated)
        self.projection_ffn = self.tiled(
            projection_ffn_backward,
            tilings.projection_ffn_backward,
            DOUT=dx,
            DMEAN=Pointer('dmean'),
            DY=dx,
            DMIXED=Pointer('dmixed'),
            NORMED=Pointer('ffn_normed'),
            DFFN=Pointer('dffn'),
            DPROJ=Pointer('dproj'),
            DNORM_WEIGHT=dvectors.ffn_norm_weight,
            DNORM_BIAS=dvectors.ffn_norm_bias,
            DFC2_BIAS=dvectors.fc2_bias,
            DPROJ_BIAS=dvectors.proj_bias,
            DSHORTCUT_SCALE=dvectors.shortcut_scale,
            SUMS_STRIDE=self.vector_size,
            **self.second_half,
        )
        self.last_projection_ffn_without_a_gate = self.projection_ffn.replacing(DOUT=Pointer('grad'))
        self.norm_qkv = self.tiled(
            norm_qkv_backward,
            tilings.norm_qkv_backward,
            DOUT=Pointer('dqkv'),
            DPOOLED=Pointer('dpooled'),
            DSHORTCUT=dx,
            LOGITS=Pointer('logits', lag=1),
            DX=dx,
            NORMED=Pointer('mixer_normed'),
            DNORM_WEIGHT=dvectors.mixer_norm_weight,
            DNORM_BIAS=dvectors.mixer_norm_bias,
            DLOGITS=Pointer('earlier_sums'),
            GLOBAL_GROUPS=geometry.attention.global_groups if geometry.attention else 0,
            SUMS_STRIDE=self.vector_size,
            **self.first_half,
        )
        self.first_norm_qkv = self.norm_qkv.replacing(LOGITS=None, DLOGITS=None)
        self.weights = self.tiled(
            weight_grads,
            tilings.weight_grads,
            DFFN=Pointer('dffn'),
            FFN_NORMED=Pointer('ffn_normed'),
            DQKV=Pointer('dqkv'),
            MIXER_NORMED=Pointer('mixer_normed'),
            DPROJ=Pointer('dproj'),
            MIXED=Pointer('mixed'),
            DFC1_WEIGHT=dlinears.fc1_weight,
            DFC1_BIAS=dlinears.fc1_bias,
            DSTAR_SCALE=dlinears.star_scale,
            DSTAR_BIAS=dlinears.star_bias,
            DFC2_WEIGHT=dlinears.fc2_weight,
            DQKV_WEIGHT=dlinears.qkv_weight,
            DQKV_BIAS=dlinears.qkv_bias,
            DPROJ_WEIGHT=dlinears.proj_weight,
            SHARE_STRIDE=self.linear_size,
            **self.ffn,
        )
        chunk = tilings.weight_grads.chunk
        self.ffn_parts = ceil_div(geometry.hidden, chunk)
        mixer_parts = ceil_div(3 * geometry.width, chunk) + ceil_div(geometry.width, chunk)
        self.weight_parts = self.ffn_parts + (mixer_parts if geometry.attention else 0)


_kernels = lru_cache(maxsize=None)(_Kernels)


def _scratch(run: Run) -> Tensors:
    """Allocates the tensors that the kernels of a block hand to one another."""
    out, qkv = run.outputs.out, run.outputs.activations.qkv
    names = ['ffn_normed', 'dffn', *(['mixer_normed', 'dproj', 'dmixed'] if run.maps else [])]
    scratch: Tensors = dict.fromkeys(('mixer_normed', 'dproj', 'dmixed'))
    scratch.update({name: run.outputs.linears.new_empty(out.shape) for name in names})
    return dict(scratch, dqkv=None if qkv is None else qkv.new_empty(qkv.shape[1:]))


def _shares(run: Run, kernels: _Kernels) -> tuple[int, int]:
    """Returns the number of partial sums of the matrices' gradients, and the tokens in each."""
    block, tokens = run.tilings.weight_grads.block, run.images * run.tokens
    max_shares = ceil_div(tuning.WEIGHT_GRAD_PROGRAMS, run.geometry.groups * kernels.ffn_parts)
    tokens_per_share = max(_MIN_BLOCKS_PER_SHARE, ceil_div(tokens, max_shares * block)) * block
    return ceil_div(tokens, tokens_per_share), tokens_per_share


def _weights(run: Run, kernels: _Kernels, buffers: Buffers) -> list[Launcher]:
    """Returns the launches that give a block's matrices their gradients."""
    (shares, tokens_per_share), tokens, dqkv = _shares(run, kernels), run.images * run.tokens, buffers.shared['dqkv']
    programs = run.geometry.groups * shares * kernels.weight_parts
    launch = kernels.weights.bind(buffers, programs, tokens=tokens, tokens_per_share=tokens_per_share)
    if not run.maps or dqkv is None or len(dqkv) == tokens:
        return [launch]
    local = 3 * run.maps.attention.local_groups * run.geometry.width  # only these see Swin's padding

    def add_padding(block: int) -> None:
        dbias = kernels.dlinears.qkv_bias and buffers.tensor(kernels.dlinears.qkv_bias, block)
        assert isinstance(dbias, Tensor)
        dbias[:local].add_(dqkv[tokens:, :local].sum(0, dtype=torch.float32))

    return [launch, add_padding]


def _first_half(run: Run, kernel: Kernel, buffers: Buffers) -> list[Launcher]:
    if not run.maps:
        return []
    sizes = dict(height=run.height, width=run.width, grid_rows=run.maps.grid_rows, grid_columns=run.maps.grid_columns)
    return [kernel.bind(buffers, run.programs(run.tilings.norm_qkv_backward), **sizes)]


def _summed(partial_sums: Tensor) -> Tensor:
    """Adds up (blocks, shares, size) partial sums, and returns the blocks' sums as one flat tensor."""
    return (partial_sums if partial_sums.shape[1] == 1 else partial_sums.sum(1)).view(-1)


def _columns(stacked: Tensor, sizes: list[int]) -> list[Tensor]:
    return list(stacked.view(-1, sum(sizes)).split(sizes, 1))


def _through_layer_scales(run: Run, scales: Tensor, dlinears: Tensor, dvectors: Tensor) -> Tensor:
    """Returns the scales' gradient, and turns those of scale * weight and scale * bias into the parameters'."""
    weights, dweights = (Linears(*_columns(x, linear_sizes(run.geometry))) for x in (run.outputs.linears, dlinears))
    biases, dbiases = (Vectors(*_columns(x, vector_sizes(run.geometry))) for x in (run.packed.vectors, dvectors))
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
    return dscales.flatten()


def backward(run: Run, grad: Tensor) -> list[Tensor]:
    """Returns the input's gradient, and in float32 those of the parameters that the run has, in their packed order."""
    tables, scales, gate_weights = run.packed.tables, run.packed.scales, run.packed.gate_weights
    outputs, maps, tilings, kernels = run.outputs, run.maps, run.tilings, _kernels(run.geometry, run.tilings)
    new_floats, dx, last = outputs.totals.new_empty, torch.empty_like(outputs.out), run.blocks - 1
    linear_sums = new_floats((run.blocks, _shares(run, kernels)[0], kernels.linear_size))
    vector_sums = new_floats((run.blocks, run.images * run.tiles(tilings.projection_ffn_backward), kernels.vector_size))
    dmean = last_sums = earlier_sums = None
    if gate_weights is not None:
        all_dlogits, weights = torch.empty_like(outputs.logits), gate_weights.float().chunk(run.blocks)
        dlogits, dmean = all_dlogits.unbind(), new_floats((run.images, run.channels))
        last_sums, earlier_sums = (
            new_floats((run.images, run.tiles(tiling), run.channels))
            for tiling in (run.gate_tiling, tilings.norm_qkv_backward)
        )
    shared, stacked = maps.backward_tensors(tables, run.blocks, outputs.totals) if maps else ({}, {})
    shared.update(_scratch(run), grad=grad, dx=dx, dmean=dmean, last_sums=last_sums, earlier_sums=earlier_sums)
    stacked.update(dlinears=linear_sums.select(1, 0), dvectors=vector_sums.select(1, 0))
    buffers = run.buffers(shared, dict(stacked, logits=None if dmean is None else outputs.logits))

    attention, weight_kernels = maps.bind_backward(buffers, run.steps) if maps else [], _weights(run, kernels, buffers)
    if dmean is not None:
        kernels.gate.bind(buffers, run.programs(run.gate_tiling), tokens=run.tokens)(last)
    for block in reversed(range(run.blocks)):
        if block == last or (block == last - 1 and dmean is None):
            reads_grad = block == last and dmean is None
            kernel = kernels.last_projection_ffn_without_a_gate if reads_grad else kernels.projection_ffn
            second_half = kernel.bind(buffers, run.programs(tilings.projection_ffn_backward), tokens=run.tokens)
        if block in (last, 0):
            first_half = _first_half(run, kernels.norm_qkv if block else kernels.first_norm_qkv, buffers)
        if last_sums is not None and earlier_sums is not None:
            logit_sums = last_sums if block == last else earlier_sums
            torch.mm(torch.sum(logit_sums, 1, out=dlogits[block]), weights[block], out=dmean)
        for launch in (second_half, *attention, *first_half, *weight_kernels):
            launch(block)

    dlinears, dvectors = _summed(linear_sums), _summed(vector_sums)
    dgate_weights = dgate_biases = None
    if gate_weights is not None:
        dgate_weights = outputs.totals.new_empty(run.blocks, run.channels, run.channels)
        torch.bmm(all_dlogits.mT, outputs.totals / run.tokens, out=dgate_weights)
        dgate_weights, dgate_biases = dgate_weights.flatten(0, 1), all_dlogits.sum(1).view(-1)
    dtables = maps.table_grads(buffers) if maps else None
    dscales = None if scales is None else _through_layer_scales(run, scales, dlinears, dvectors)
    return [x for x in (dx, dlinears, dtables, dvectors, dscales, dgate_weights, dgate_biases) if x is not None]
