"""Neighbourhood attention by NATTEN 0.20 or later, which has no position bias."""

from __future__ import annotations

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.packages import installed_version

_SMALLEST_HEAD = 8

MISSING = None if installed_version('natten') >= (0, 20) else 'natten 0.20 or later is not installed'


def has_kernels() -> bool:
    """Returns whether NATTEN has its compiled kernels. Without them it needs memory quadratic in the tokens."""
    import natten

    return natten.HAS_LIBNATTEN


def attend(q: Tensor, k: Tensor, v: Tensor, kernel: int, dilation: int) -> Tensor:
    """Computes neighbourhood attention on (B, H, W, heads, d) tensors."""
    if kernel == 1:
        return v + 0 * (q + k)  # NATTEN refuses it; the zeros keep q and k in the graph
    if min(q.shape[1:3]) >= kernel * dilation:
        return _na2d(q, k, v, kernel, dilation)
    # NATTEN refuses a short axis, so each dilation class goes alone, with a window that fits it.
    out = torch.empty_like(v)
    for top, left in product(range(min(dilation, q.shape[1])), range(min(dilation, q.shape[2]))):
        part = (slice(None), slice(top, None, dilation), slice(left, None, dilation))
        out[part] = _na2d(q[part], k[part], v[part], kernel, 1)
    return out


def _na2d(q: Tensor, k: Tensor, v: Tensor, kernel: int, dilation: int) -> Tensor:
    from natten import na2d

    _, height, width, _, d = q.shape
    # It needs two positions per axis and a power-of-two head size. Twin keys and zero channels change nothing.
    size = max(height, 2), max(width, 2)
    padding = max(_SMALLEST_HEAD, 1 << (d - 1).bit_length()) - d
    q, k, v = (F.pad(x.expand(-1, *size, -1, -1), (0, padding)).contiguous() for x in (q, k, v))
    window = tuple(min(kernel, length) for length in size)
    return na2d(q, k, v, kernel_size=window, dilation=dilation, scale=d**-0.5)[:, :height, :width, :, :d]
