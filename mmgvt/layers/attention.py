"""ViT attention for the global groups."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.cpu.dense_attention import dense_attention
from ..ops.pooling import pool_to_grid
from .grouped import GroupedLinear


class GlobalAttention(nn.Module):
    """Every token is a query. Keys and values come from the map averaged down to `grid` x `grid`, unless None."""

    def __init__(
        self,
        groups: int,
        width: int,
        heads: int,
        grid: int | None,
        head_size: int | None = None,
        qkv_bias: bool = True,
        proj_bias: bool = True,
    ) -> None:
        super().__init__()
        self.groups, self.heads, self.grid, self.head_size = groups, heads, grid, head_size or width // heads
        inner = heads * self.head_size
        self.q = GroupedLinear(groups, width, inner, qkv_bias)
        self.kv = GroupedLinear(groups, width, 2 * inner, qkv_bias)
        self.proj = GroupedLinear(groups, inner, width, proj_bias)

    def attend(self, x: Tensor) -> Tensor:
        k, v = self.kv(pool_to_grid(x, self.grid)).split(self.heads * self.head_size, 4)
        if self.q.infers_natively(x):
            parts = (part.flatten(1, 2).unflatten(3, (self.heads, -1)) for part in (self.q(x), k, v))
            return dense_attention(*parts, None).view(*x.shape[:4], -1)
        by_head = (x.shape[0], -1, self.groups * self.heads, self.head_size)
        q, k, v = (part.reshape(by_head).transpose(1, 2) for part in (self.q(x), k, v))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(*x.shape[:4], -1)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.attend(x))

    def extra_macs(self, x: Tensor) -> int:
        keys = min(x.shape[1], self.grid or x.shape[1]) * min(x.shape[2], self.grid or x.shape[2])
        return 2 * x.shape[:4].numel() * keys * self.heads * self.head_size
