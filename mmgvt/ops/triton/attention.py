"""Launches the attention of a run of blocks on one size of map.

Its kernels take these tensors from the pass's buffers, beside those that `Maps` adds: 'qkv', 'pooled', 'mixed' and
'logsum', which are stacked, and in the backward pass 'dmixed' and 'dqkv'.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from ..parameters import MaybeTensor
from . import tuning
from .kernels import attention as kernels
from .kernels.gather import gather_sums
from .kernels.global_attention import TILE
from .kernels.pooling import pool_forward
from .launch import Buffers, Kernel, Launcher, Pointer, Tensors
from .offsets import SIDE, Offsets, offsets, pairs_of_entries
from .shapes import Attention, ceil_div, padded


class _StepKernels(NamedTuple):
    """The kernels for one dilation or shift."""

    forward: Kernel
    query_grads: Kernel
    key_grads: Kernel


def _patterns(attention: Attention, device: torch.device) -> list[Offsets]:
    """Returns the offsets for the tiles of queries, and those for the tiles of keys."""
    return [offsets(attention.size or 1, bool(attention.windows), keys, device) for keys in (False, True)]


@lru_cache(maxsize=None)
def _step_kernels(attention: Attention, step: int) -> _StepKernels:
    of_queries, of_keys = (
        dict(
            OFFSETS=Pointer(f'{role}_offsets'), BIAS=Pointer(f'{role}_bias'), VARIANTS=each.variants, CHUNKS=each.chunks
        )
        for role, each in zip(('query', 'key'), _patterns(attention, torch.device('cpu')))
    )
    shared = dict(
        QKV=Pointer('qkv'),
        POOLED=Pointer('pooled'),
        LOGSUM=Pointer('logsum'),
        HEADS=attention.heads,
        LOCAL_GROUPS=attention.local_groups,
        GLOBAL_GROUPS=attention.global_groups,
        D=attention.head_size,
        PADDED=padded(attention.head_size),
        SIZE=attention.size or 1,
        STEP=step,
        WINDOWS=bool(attention.windows),
    )
    grads = dict(shared, DOUT=Pointer('dmixed'), DELTA=Pointer('delta'), DQKV=Pointer('dqkv'))
    of_queries['OUT'] = Pointer('mixed')
    return _StepKernels(
        Kernel(kernels.attention_forward, tuning.ATTENTION, **shared, **of_queries),
        Kernel(kernels.attention_query_grads, tuning.ATTENTION, DBIAS=Pointer('bias_grads'), **grads, **of_queries),
        Kernel(kernels.attention_key_grads, tuning.ATTENTION, DPOOLED=Pointer('pooled_grads'), **grads, **of_keys),
    )


@lru_cache(maxsize=None)
def _pooling_kernel(attention: Attention) -> Kernel:
    width = attention.heads * attention.head_size
    return Kernel(
        pool_forward,
        tuning.POOLING,
        QKV=Pointer('qkv'),
        POOLED=Pointer('pooled'),
        GROUPS=attention.local_groups + attention.global_groups,
        GLOBAL_GROUPS=attention.global_groups,
        WIDTH=width,
        PADDED=padded(width),
        BLOCK=tuning.POOLING_VALUES // (2 * padded(width)),
    )


@lru_cache(maxsize=None)
def _gather_kernel(source: str, indices: str, target: str, inputs: int, terms: int, outputs: int) -> tuple[Kernel, int]:
    """Returns the kernel that gathers `source` into `target`, and its number of programs for each row."""
    block = min(tuning.GATHERED_VALUES, padded(outputs))
    pointers = dict(X=Pointer(source), INDICES=Pointer(indices), OUT=Pointer(target))
    sizes = dict(INPUTS=inputs, OUTPUTS=outputs, TERMS=terms, BLOCK=block)
    return Kernel(gather_sums, tuning.GATHER, **pointers, **sizes), ceil_div(outputs, block)


def _gather(buffers: Buffers, source: str, indices: str, target: str, scale: float) -> None:
    """Fills `target` from the rows of `source`, if there is one. Each value sums its column of `indices`."""
    x, columns = buffers.shared[source], buffers.shared[indices]
    if x is not None and columns is not None:
        rows = x.shape[0]
        kernel, programs = _gather_kernel(source, indices, target, x.numel() // rows, *columns.shape)
        kernel.bind(buffers, rows * programs, scale=scale)(0)


def _by_step(steps: Sequence[int], bind_step: Callable[[int], Launcher]) -> Launcher:
    """Returns a launcher that gives each block the kernel which `bind_step` binds for its dilation or shift."""
    launchers = {step: bind_step(step) for step in set(steps)}
    return launchers[steps[0]] if len(launchers) == 1 else lambda block: launchers[steps[block]](block)


class Maps:
    """Attention of one kind on (images, height, width) maps. A block's step is its dilation, or its shift."""

    def __init__(self, attention: Attention, images: int, height: int, width: int, device: torch.device) -> None:
        self.attention, self.images, self.height, self.width, self.device = attention, images, height, width, device
        self.grid_rows, self.grid_columns = attention.cells(height, width)
        self.sizes = dict(height=height, width=width, grid_rows=self.grid_rows, grid_columns=self.grid_columns)
        self.local_heads = attention.local_groups * attention.heads
        self.of_queries, self.of_keys = _patterns(attention, device)
        self.bias_scale = attention.head_size**0.5  # the kernels scale the sum of the bias and the product
        # The global groups' programs, when each takes a tile of queries and when each takes a tile of keys.
        global_maps = attention.global_groups * attention.heads * images
        self.query_tiles = global_maps * ceil_div(height * width, TILE.value)
        self.key_tiles = global_maps * ceil_div(self.grid_rows * self.grid_columns, TILE.value)

    def _tiles(self, step: int) -> int:
        if self.attention.windows:
            return self.images * ceil_div(self.height, self.attention.size) * ceil_div(self.width, self.attention.size)
        return self.images * ceil_div(self.height, SIDE * step) * ceil_div(self.width, SIDE * step) * step**2

    def _bias_shares(self) -> int:
        """Returns the number of partial sums of the bias's gradient."""
        heads_and_variants = max(1, self.local_heads * self.of_queries.variants)
        return min(self._tiles(step=1), ceil_div(tuning.ATTENTION_PROGRAMS, heads_and_variants))

    def _query_shares(self) -> tuple[int, int]:
        """Returns the number of partial sums of the pooled keys' and values' gradient, and the queries in each."""
        tokens, max_shares = self.height * self.width, ceil_div(tuning.ATTENTION_PROGRAMS, max(1, self.key_tiles))
        queries_per_share = ceil_div(tokens, max_shares * TILE.value) * TILE.value
        return ceil_div(tokens, queries_per_share), queries_per_share

    def _new_bias(self, tables: MaybeTensor, blocks: int, pattern: Offsets) -> MaybeTensor:
        return None if tables is None else tables.new_empty((blocks, self.local_heads * pattern.entries.shape[1]))

    def forward_tensors(self, tables: MaybeTensor, blocks: int) -> tuple[Tensors, Tensors]:
        """Allocates the shared and stacked tensors of `bind_forward`. `tables` is (blocks * local heads, ...)."""
        tables = None if tables is None else tables.float().contiguous()
        bias = self._new_bias(tables, blocks, self.of_queries)
        pattern = dict(query_offsets=self.of_queries.positions, query_entries=self.of_queries.entries)
        return dict(pattern, tables=tables, all_query_bias=bias), dict(query_bias=bias)

    def backward_tensors(self, tables: MaybeTensor, blocks: int, like: Tensor) -> tuple[Tensors, Tensors]:
        """Allocates the shared and stacked tensors of `bind_backward`. `like` is any float32 tensor of this device."""
        attention, (shared, stacked) = self.attention, self.forward_tensors(tables, blocks)
        slots = (attention.local_groups + attention.global_groups) * attention.heads
        shared.update(dict.fromkeys(('pooled_grads', 'dpooled', 'pair_grads', 'pairs', 'dtables')))
        shared.update(key_offsets=self.of_keys.positions, key_entries=self.of_keys.entries)
        shared['delta'] = like.new_empty((self.images * self.height * self.width, slots))
        shared['all_key_bias'] = self._new_bias(shared['tables'], blocks, self.of_keys)
        stacked.update(key_bias=shared['all_key_bias'], bias_grads=None)
        if attention.global_groups:
            shares, width = self._query_shares()[0], attention.heads * attention.head_size
            cells = self.images, self.grid_rows * self.grid_columns, attention.global_groups, 2 * width
            shared['pooled_grads'] = like.new_empty((shares, *cells))
            shared['dpooled'] = like.new_empty(cells) if shares > 1 else shared['pooled_grads']
        if tables is not None:
            pairs = self.of_queries.entries.shape[1]
            stacked['bias_grads'] = like.new_empty((blocks, self._bias_shares(), self.local_heads, pairs))
            shared['pair_grads'] = like.new_empty((blocks * self.local_heads, pairs))
            shared['pairs'] = pairs_of_entries(attention.size, bool(attention.windows), self.device)
            shared['dtables'] = like.new_empty(tables.shape)
        return shared, stacked

    def bind_forward(self, buffers: Buffers, steps: Sequence[int]) -> list[Launcher]:
        """Spreads the tables into tiles. Returns the launches that fill a block's 'pooled', 'mixed' and 'logsum'."""

        def attend(step: int) -> Launcher:
            local = self.local_heads * self.of_queries.variants * self._tiles(step)
            kernel, programs = _step_kernels(self.attention, step).forward, local + self.query_tiles
            return kernel.bind(buffers, programs, images=self.images, first_kind=local, **self.sizes)

        _gather(buffers, 'tables', 'query_entries', 'all_query_bias', self.bias_scale)
        if not self.attention.global_groups:
            return [_by_step(steps, attend)]
        cells = self.images * self.grid_rows * self.grid_columns * self.attention.global_groups
        return [_pooling_kernel(self.attention).bind(buffers, cells, **self.sizes), _by_step(steps, attend)]

    def bind_backward(self, buffers: Buffers, steps: Sequence[int]) -> list[Launcher]:
        """Spreads the tables into tiles, and returns the launches that fill a block's 'bias_grads' and 'dqkv'.

        They leave the gradient of the global groups' keys and values out of 'dqkv', and in 'dpooled', per token.
        """
        bias_shares, (shares, queries_per_share) = self._bias_shares(), self._query_shares()
        sizes = dict(self.sizes, images=self.images)

        def query_grads(step: int) -> Launcher:
            local = self.local_heads * self.of_queries.variants * bias_shares
            kernel, programs = _step_kernels(self.attention, step).query_grads, local + self.query_tiles
            return kernel.bind(
                buffers, programs, first_kind=local, tiles=self._tiles(step), shares=bias_shares, **sizes
            )

        def key_grads(step: int) -> Launcher:
            kernel, first_kind = _step_kernels(self.attention, step).key_grads, shares * self.key_tiles
            programs = first_kind + self.local_heads * self.of_keys.variants * self._tiles(step)
            return kernel.bind(buffers, programs, first_kind=first_kind, queries_per_share=queries_per_share, **sizes)

        _gather(buffers, 'tables', 'query_entries', 'all_query_bias', self.bias_scale)
        _gather(buffers, 'tables', 'key_entries', 'all_key_bias', self.bias_scale)
        launchers = [_by_step(steps, query_grads), _by_step(steps, key_grads)]
        partial_sums, dpooled = buffers.shared['pooled_grads'], buffers.shared['dpooled']
        if partial_sums is None or partial_sums is dpooled:
            return launchers

        def add_shares(block: int) -> None:
            torch.sum(partial_sums, 0, out=dpooled)

        return [*launchers, add_shares]

    def table_grads(self, buffers: Buffers) -> MaybeTensor:
        """Returns the tables' gradient, once every block has run. Each entry gathers its pairs, with no atomics."""
        bias_grads, pair_grads = buffers.stacked['bias_grads'], buffers.shared['pair_grads']
        if bias_grads is not None and pair_grads is not None:
            torch.sum(bias_grads, 1, out=pair_grads.view(bias_grads.shape[0], self.local_heads, -1))
        _gather(buffers, 'pair_grads', 'pairs', 'dtables', 1.0)
        return buffers.shared['dtables']
