"""Launches a block's attention on one size of map."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from . import tuning
from .buffers import MaybeTensor
from .kernels import attention as kernels
from .kernels.global_attention import TILE
from .kernels.pooling import pool_forward
from .launch import Launcher, PerBlock, bind
from .offsets import SIDE, offsets, pairs_of_entries
from .shapes import Attention, ceil_div, padded


class BiasTiles(NamedTuple):
    """The blocks' position bias, as the dense tiles that queries and keys take."""

    of_queries: PerBlock | None
    of_keys: PerBlock | None


def _by_step(steps: Sequence[int], bind_step: Callable[[int], Launcher]) -> Launcher:
    """Launches for each block the kernel that `bind_step` gives for its dilation or shift."""
    launchers = {step: bind_step(step) for step in dict.fromkeys(steps)}
    return lambda block: launchers[steps[block]](block)


class Maps:
    """Attention of one kind on (images, height, width) maps. `step` is a block's dilation, or its shift."""

    def __init__(self, attention: Attention, images: int, height: int, width: int, device: torch.device) -> None:
        self.attention, self.images, self.height, self.width, self.device = attention, images, height, width, device
        self.grid_rows, self.grid_columns = attention.cells(height, width)
        self.local_heads = attention.local_groups * attention.heads
        self.global_heads = attention.global_groups * attention.heads
        self.of_queries, self.of_keys = (
            offsets(attention.size or 1, bool(attention.windows), keys, device) for keys in (False, True)
        )
        heads_and_variants = max(1, self.local_heads * self.of_queries.variants)
        self.bias_shares = min(self._tiles(step=1), ceil_div(tuning.ATTENTION_PROGRAMS, heads_and_variants))

    def _tiles(self, step: int) -> int:
        if self.attention.windows:
            return self.images * ceil_div(self.height, self.attention.size) * ceil_div(self.width, self.attention.size)
        return self.images * ceil_div(self.height, SIDE * step) * ceil_div(self.width, SIDE * step) * step**2

    def _arguments(self, step: int, keys: bool = False) -> dict[str, object]:
        attention, own = self.attention, self.of_keys if keys else self.of_queries
        return dict(
            OFFSETS=own.others,
            images=self.images,
            height=self.height,
            width=self.width,
            HEADS=attention.heads,
            LOCAL_GROUPS=attention.local_groups,
            GLOBAL_GROUPS=attention.global_groups,
            grid_rows=self.grid_rows,
            grid_columns=self.grid_columns,
            D=attention.head_size,
            PADDED=padded(attention.head_size),
            SIZE=attention.size or 1,
            STEP=step,
            WINDOWS=bool(attention.windows),
            VARIANTS=own.variants,
            CHUNKS=own.chunks,
        )

    def _query_tiles(self) -> int:
        """The global groups' programs, when each takes a tile of queries."""
        return self.global_heads * self.images * ceil_div(self.height * self.width, TILE.value)

    def bias_tiles(self, tables: MaybeTensor, blocks: int, backward: bool) -> BiasTiles:
        """From (blocks * local heads, entries) tables."""
        if tables is None:
            return BiasTiles(None, None)
        scaled = tables.float() * self.attention.head_size**0.5  # the kernels scale the sum of it and the product

        def tiles(entries: Tensor) -> PerBlock:
            return PerBlock(scaled.index_select(1, entries).view(blocks, -1))

        return BiasTiles(tiles(self.of_queries.entries), tiles(self.of_keys.entries) if backward else None)

    def new_bias_grads(self, blocks: int, like: Tensor) -> Tensor:
        """(blocks, shares, local heads, pairs), for the launches of `bind_backward` to fill block by block."""
        pairs = len(self.of_queries.entries)
        return like.new_empty(blocks, self.bias_shares, self.local_heads, pairs, dtype=torch.float32)

    def table_grads(self, bias_grads: Tensor, out: MaybeTensor = None) -> Tensor:
        """The gradient of the tables that `bias_tiles` was given. Each entry gathers its pairs, with no atomics."""
        places, counted = pairs_of_entries(self.attention.size, bool(self.attention.windows), self.device)
        gathered = bias_grads.sum(1).flatten(0, 1).index_select(1, places)
        return torch.sum(gathered.view(-1, *counted.shape) * counted, 2, out=out)

    def _bind_pooling(self, qkv: PerBlock, pooled: PerBlock) -> Launcher:
        attention = self.attention
        width = attention.heads * attention.head_size
        arguments = dict(
            QKV=qkv,
            POOLED=pooled,
            height=self.height,
            width=self.width,
            grid_rows=self.grid_rows,
            grid_columns=self.grid_columns,
            GROUPS=attention.local_groups + attention.global_groups,
            GLOBAL_GROUPS=attention.global_groups,
            WIDTH=width,
            PADDED=padded(width),
            BLOCK=tuning.POOLING_VALUES // (2 * padded(width)),
        )
        programs = self.images * self.grid_rows * self.grid_columns * attention.global_groups
        return bind(pool_forward, programs, tuning.POOLING, arguments)

    def bind_forward(
        self,
        qkv: PerBlock,
        bias: BiasTiles,
        steps: Sequence[int],
        pooled: PerBlock | None,
        out: PerBlock,
        logsum: PerBlock | None,
    ) -> list[Launcher]:
        """The launches that fill a block's `pooled`, `out` and `logsum`."""

        def attend(step: int) -> Launcher:
            local = self.local_heads * self.of_queries.variants * self._tiles(step)
            own = dict(QKV=qkv, BIAS=bias.of_queries, POOLED=pooled, OUT=out, LOGSUM=logsum, first_kind=local)
            programs = local + self._query_tiles()
            return bind(kernels.attention_forward, programs, tuning.ATTENTION, {**own, **self._arguments(step)})

        pooling = [] if pooled is None else [self._bind_pooling(qkv, pooled)]
        return [*pooling, _by_step(steps, attend)]

    def bind_backward(
        self,
        qkv: PerBlock,
        bias: BiasTiles,
        steps: Sequence[int],
        pooled: PerBlock | None,
        out: PerBlock,
        logsum: PerBlock,
        dout: Tensor,
        dqkv: Tensor,
        bias_grads: MaybeTensor,
    ) -> tuple[list[Launcher], MaybeTensor]:
        """The launches that fill a block's `bias_grads`, and `dqkv` but for the global keys and values.

        Also returns the tensor in which they leave the gradient of the global groups' cells, per token.
        """
        tokens, delta = self.height * self.width, logsum.stacked.new_empty(logsum.stacked.shape[1:])
        shared = dict(QKV=qkv, POOLED=pooled, DOUT=dout, LOGSUM=logsum, DELTA=delta, DQKV=dqkv)
        key_tiles = self.global_heads * self.images * ceil_div(self.grid_rows * self.grid_columns, TILE.value)
        most_shares = ceil_div(tuning.ATTENTION_PROGRAMS, max(1, key_tiles))
        queries_per_share = ceil_div(tokens, most_shares * TILE.value) * TILE.value
        shares = ceil_div(tokens, queries_per_share)
        dpooled = None if pooled is None else delta.new_empty(shares, *pooled.stacked.shape[1:])

        def query_grads(step: int) -> Launcher:
            local = self.local_heads * self.of_queries.variants * self.bias_shares
            arguments = dict(
                self._arguments(step),
                BIAS=bias.of_queries,
                OUT=out,
                DBIAS=None if bias_grads is None else PerBlock(bias_grads),
                first_kind=local,
                tiles=self._tiles(step),
                shares=self.bias_shares,
                **shared,
            )
            return bind(kernels.attention_query_grads, local + self._query_tiles(), tuning.ATTENTION, arguments)

        def key_grads(step: int) -> Launcher:
            arguments = dict(
                self._arguments(step, keys=True),
                BIAS=bias.of_keys,
                DPOOLED=dpooled,
                first_kind=shares * key_tiles,
                queries_per_share=queries_per_share,
                **shared,
            )
            programs = shares * key_tiles + self.local_heads * self.of_keys.variants * self._tiles(step)
            return bind(kernels.attention_key_grads, programs, tuning.ATTENTION, arguments)

        launchers = [_by_step(steps, query_grads), _by_step(steps, key_grads)]
        if dpooled is None or shares == 1:
            return launchers, dpooled
        total = delta.new_empty(dpooled.shape[1:])

        def add_shares(block: int) -> None:
            torch.sum(dpooled, 0, out=total)

        return [*launchers, add_shares], total
