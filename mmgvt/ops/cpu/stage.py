"""A whole stage of grouped NAT blocks as one CPU operator, for inference.

Each block makes three passes over memory: norm + qkv; attention; projection + shortcut + norm + FFN + shortcut +
the gate's sum. A block's gate is applied as the next block reads its input. All blocks share one workspace.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..pooling import pool_to_grid
from ..registry import define
from . import library

_STRIP_TOKENS = 64  # kStripTokens in strip.h


class Weights(NamedTuple):
    """One block's parameters. Those of a part that the block lacks are None."""

    norm1_weight: Any
    norm1_bias: Any
    gamma1: Any
    gamma2: Any
    norm2_weight: Any
    norm2_bias: Any
    fc1_weight: Any
    fc1_bias: Any
    fc2_weight: Any
    fc2_bias: Any
    qkv_weight: Any = None
    qkv_bias: Any = None
    table: Any = None
    local_weight: Any = None
    local_bias: Any = None
    q_weight: Any = None
    q_bias: Any = None
    kv_weight: Any = None
    kv_bias: Any = None
    global_weight: Any = None
    global_bias: Any = None
    gate_weight: Any = None
    gate_bias: Any = None


class _Stage:
    def __init__(self, x: Tensor, groups: int, global_groups: int, heads: int, grid: int | None, eps: float) -> None:
        self.size, self.groups, self.heads, self.grid, self.eps = x.shape[:3], groups, heads, grid, eps
        self.call, empty = library.current.call, library.current.empty
        tokens, width, local = self.size.numel(), x.shape[3] // groups, groups - global_groups
        self.local, self.far = slice(0, local), slice(local, groups)
        self.x = x.contiguous().view(tokens, groups, 1, width)
        self.out = empty(groups, tokens, 1, width).transpose(0, 1)  # each group is one stream through memory
        # Head-major, so that attention reads each head's keys from consecutive memory. The global groups'
        # turn comes after the local groups', in the same memory.
        scratch = empty(max(3 * local, 2 * global_groups), heads, tokens, width // heads)
        self.qkv = scratch[: 3 * local].view(local, 3 * heads, *scratch.shape[2:]).permute(2, 0, 1, 3)
        self.q = scratch[:global_groups].permute(2, 0, 1, 3)
        self.normed = scratch[global_groups : 2 * global_groups].view(tokens, global_groups, 1, width)
        self.sums = empty(-(-tokens // _STRIP_TOKENS) + self.size[0], groups, width)
        self.mean = empty(self.size[0], groups, width)
        self.gate: Tensor | None = None

    def _share(self, groups: slice, *parameters: Tensor | None) -> list[Tensor | None]:
        """These groups' part of each stacked parameter. A kernel needs only where the part starts."""
        if not groups.start:
            return list(parameters)
        return [None if p is None else p[p.shape[0] // self.groups * groups.start :] for p in parameters]

    def _input(self, groups: slice) -> tuple[Tensor, Tensor | None]:
        return self.x[:, groups], None if self.gate is None else self.gate[:, groups]

    def _project(self, groups: slice, w: Weights, *rest: Tensor | None) -> None:
        self.call('project', *self._input(groups), *self._share(groups, w.norm1_weight, w.norm1_bias), self.eps, *rest)

    def _finish(self, groups: slice, w: Weights, mixed: Tensor, weight: Tensor, bias: Tensor) -> None:
        gamma1, gamma2 = self._share(groups, w.gamma1, w.gamma2)
        ffn = self._share(groups, w.norm2_weight, w.norm2_bias, w.fc1_weight, w.fc1_bias, w.fc2_weight, w.fc2_bias)
        results = self.out[:, groups], self.sums[:, groups], self.mean[:, groups]
        self.call('finish', *self._input(groups), mixed, weight, bias, gamma1, (*ffn, self.eps), gamma2, *results)

    def _local_groups(self, w: Weights, dilation: int) -> None:
        self._project(self.local, w, None, w.qkv_weight, w.qkv_bias, self.qkv)
        q, k, v = self.qkv.unflatten(0, self.size).chunk(3, 4)
        self.call('neighborhood_forward', q, k, v, w.table, q, (w.table.shape[1] + 1) // 2, dilation)
        self._finish(self.local, w, self.qkv[:, :, : self.heads], w.local_weight, w.local_bias)

    def _global_groups(self, w: Weights) -> None:
        self._project(self.far, w, self.normed, w.q_weight, w.q_bias, self.q)
        cells = pool_to_grid(self.normed.squeeze(2).unflatten(0, self.size), self.grid).flatten(0, 2).unsqueeze(2)
        kv = cells.new_empty(cells.shape[1], 2 * self.heads, len(cells), self.q.shape[3]).permute(2, 0, 1, 3)
        self.call('project', cells, None, None, None, self.eps, None, w.kv_weight, w.kv_bias, kv)
        q = self.q.unflatten(0, (self.size[0], -1))
        self.call('dense_attention', q, *kv.unflatten(0, (self.size[0], -1)).chunk(2, 3), None, q)
        self._finish(self.far, w, self.q, w.global_weight, w.global_bias)

    def block(self, w: Weights, dilation: int, gate_offset: float) -> None:
        self.mean.zero_()
        if w.qkv_weight is not None:
            self._local_groups(w, dilation)
        if w.q_weight is not None:
            self._global_groups(w)
        self.x = self.out
        if w.gate_weight is not None:
            logits = F.linear(self.mean.flatten(1), w.gate_weight, w.gate_bias) + gate_offset
            self.gate = logits.sigmoid().view_as(self.mean)

    def result(self) -> Tensor:
        del self.qkv, self.q, self.normed
        x = self.out.squeeze(2).unflatten(0, self.size)
        out = library.current.empty(*x.shape)
        return torch.mul(x, 1 if self.gate is None else self.gate[:, None, None], out=out).flatten(3)


def _run(
    x: Tensor,
    weights: list[Tensor | None],
    dilations: list[int],
    groups: int,
    global_groups: int,
    heads: int,
    grid: int | None,
    eps: float,
    gate_offset: float,
) -> Tensor:
    with torch.no_grad():
        stage, count = _Stage(x, groups, global_groups, heads, grid, eps), len(Weights._fields)
        for index, dilation in enumerate(dilations):
            own = weights[index * count : (index + 1) * count]
            stage.block(Weights(*(w if w is None else w.contiguous() for w in own)), dilation, gate_offset)
        return stage.result()


nat_stage = define(
    'nat_stage(Tensor x, Tensor?[] weights, int[] dilations, int groups, int global_groups, int heads, int? grid, '
    'float eps, float gate_offset) -> Tensor',
    _run,
    lambda x, *_: x.new_empty(x.shape),
)
