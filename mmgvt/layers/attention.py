"""ViT attention for the global groups."""

from __future__ import annotations

from torch import Tensor, nn

from .. import ops
from .backend import HasBackend
from .grouped import GroupedLinear


class GlobalAttention(HasBackend, nn.Module):
    """ViT attention whose keys and values come from the map averaged down to `grid` x `grid`, unless that is None."""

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
        """Returns the attention's output, before the output projection."""
        k, v = self.kv(ops.pool_to_grid(x, self.grid)).split(self.heads * self.head_size, 4)
        q, k, v = (
            part.reshape(x.shape[0], part.shape[1] * part.shape[2], self.groups, self.heads, self.head_size)
            for part in (self.q(x), k, v)
        )
        mixed = ops.dense_attention(q, k, v, backend=self.backend)
        return mixed.reshape(*x.shape[:4], self.heads * self.head_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.attend(x))

    def extra_macs(self, x: Tensor) -> int:
        """Returns the multiply-accumulates of a call on `x`, without those of this module's children."""
        keys = min(x.shape[1], self.grid or x.shape[1]) * min(x.shape[2], self.grid or x.shape[2])
        return 2 * x.shape[:4].numel() * keys * self.heads * self.head_size
