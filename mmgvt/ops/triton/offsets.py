"""Where the tokens that a tile meets lie, and which entry of a bias table each pair takes, for any size of map.

kernels/patterns.py explains tiles and chunks. The tokens around a neighbourhood's tile are listed ring by ring, nearest
first, so that a tile away from the borders needs only the first chunks.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .shapes import ceil_div

BLOCK_M, BLOCK_N, SIDE = 16, 64, 4  # as in kernels/patterns.py


class Offsets(NamedTuple):
    """The constants of one pattern, for queries' tiles or for keys'."""

    positions: Tensor  # (chunks, 3, BLOCK_N): rows, columns and codes
    entries: Tensor  # (1, variants * chunks * BLOCK_M * BLOCK_N): each pair's index in a flat table, or -1 if masked
    variants: int
    chunks: int


def _neighborhood(size: int, for_keys: bool) -> tuple[list[tuple[int, int]], list[tuple[int, int, int]], int]:
    """Returns a tile's tokens, the tokens that they meet with their codes, and the number of bits in a code."""
    reach = size - 1 if for_keys else max(size // 2, size - SIDE)
    bits = 32 if SIDE + 2 * (size - 1) <= 16 else 64
    around = sorted(product(range(-reach, SIDE + reach), repeat=2), key=lambda at: max(-min(at), max(at) - SIDE + 1, 0))
    attended = [(y, x, 1 << y + size - 1 | 1 << x + size - 1 + bits // 2) for y, x in around]
    signed = [(y, x, code - (code >> bits - 1 << bits)) for y, x, code in attended]
    return list(product(range(SIDE), range(SIDE))), signed, bits


def _window(size: int) -> tuple[list[tuple[int, int]], list[tuple[int, int, int]], int]:
    tokens = list(product(range(size), range(size)))
    return tokens, [(y, x, 1) for y, x in tokens], 32


@lru_cache(maxsize=None)
def offsets(size: int, windows: bool, for_keys: bool, device: torch.device) -> Offsets:
    """Builds a pattern's constants. NAT indexes its table by key minus query, and Swin by query minus key."""
    tokens, attended, bits = _window(size) if windows else _neighborhood(size, for_keys)
    variants, chunks = ceil_div(len(tokens), BLOCK_M), ceil_div(len(attended), BLOCK_N)
    is_in_tile = torch.arange(variants * BLOCK_M, device='cpu').view(variants, 1, BLOCK_M, 1) < len(tokens)
    is_attended = torch.arange(chunks * BLOCK_N, device='cpu').view(chunks, 1, BLOCK_N) < len(attended)
    tokens += [(0, 0)] * (-len(tokens) % BLOCK_M)
    attended += [(0, 0, 0 if windows else -1)] * (-len(attended) % BLOCK_N)  # these codes mask the filling
    dtype = torch.int32 if bits == 32 else torch.int64
    listed = torch.tensor(attended, dtype=dtype, device='cpu').view(chunks, BLOCK_N, 3)
    apart = listed[None, :, None, :, :2] - torch.tensor(tokens, device='cpu').view(variants, 1, BLOCK_M, 1, 2)
    apart = (apart if windows == for_keys else -apart) + size - 1
    side = 2 * size - 1
    is_in_the_table = ((apart >= 0) & (apart < side)).all(-1) & is_in_tile & is_attended
    entries = torch.where(is_in_the_table, apart[..., 0] * side + apart[..., 1], -1).int()
    entries = entries.view(-1, 2, 8, 8, 4, 2).permute(0, 3, 2, 4, 1, 5).reshape(1, -1)  # the order of `load_bias`
    return Offsets(listed.transpose(1, 2).contiguous().to(device), entries.to(device), variants, chunks)


@lru_cache(maxsize=None)
def pairs_of_entries(size: int, windows: bool, device: torch.device) -> Tensor:
    """Returns a column for each entry of a table: the pairs in a tile of queries that take it, padded with -1."""
    entries = offsets(size, windows, False, torch.device('cpu')).entries[0]
    pairs = [torch.nonzero(entries == entry).flatten() for entry in range((2 * size - 1) ** 2)]
    return torch.nn.utils.rnn.pad_sequence(pairs, padding_value=-1).int().to(device)
