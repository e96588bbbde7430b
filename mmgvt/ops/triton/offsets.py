"""Where a tile's other tokens lie, and which entry of a bias table each pair takes. None of it depends on the map.

kernels/patterns.py explains tiles. A neighbourhood's others are listed ring by ring, nearest first, so that a tile away
from the borders needs only the first chunks.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .shapes import ceil_div

OWN, OTHERS, SIDE = 16, 64, 4  # as in kernels/patterns.py


class Offsets(NamedTuple):
    """The constants of one pattern, for queries' tiles or for keys'."""

    others: Tensor  # (chunks, 3, OTHERS): rows, columns and codes
    entries: Tensor  # (1, variants * chunks * OWN * OTHERS): each pair's place in a flattened table, or -1 if masked
    variants: int
    chunks: int


def _neighborhood(size: int, own_are_keys: bool) -> tuple[list[tuple[int, int]], list[tuple[int, int, int]], int]:
    """The own tokens, the others with their codes, and the bits of a code."""
    reach = size - 1 if own_are_keys else max(size // 2, size - SIDE)
    bits = 32 if SIDE + 2 * (size - 1) <= 16 else 64
    around = sorted(product(range(-reach, SIDE + reach), repeat=2), key=lambda at: max(-min(at), max(at) - SIDE + 1, 0))
    others = [(y, x, 1 << y + size - 1 | 1 << x + size - 1 + bits // 2) for y, x in around]
    signed = [(y, x, code - (code >> bits - 1 << bits)) for y, x, code in others]
    return list(product(range(SIDE), range(SIDE))), signed, bits


def _window(size: int) -> tuple[list[tuple[int, int]], list[tuple[int, int, int]], int]:
    tokens = list(product(range(size), range(size)))
    return tokens, [(y, x, 1) for y, x in tokens], 32


@lru_cache(maxsize=None)
def offsets(size: int, windows: bool, own_are_keys: bool, device: torch.device) -> Offsets:
    """NAT indexes its table by key minus query, and Swin by query minus key."""
    own, others, bits = _window(size) if windows else _neighborhood(size, own_are_keys)
    variants, chunks = ceil_div(len(own), OWN), ceil_div(len(others), OTHERS)
    is_own = torch.arange(variants * OWN, device='cpu').view(variants, 1, OWN, 1) < len(own)
    is_other = torch.arange(chunks * OTHERS, device='cpu').view(chunks, 1, OTHERS) < len(others)
    own += [(0, 0)] * (-len(own) % OWN)
    others += [(0, 0, 0 if windows else -1)] * (-len(others) % OTHERS)  # these codes mask the filling
    listed = torch.tensor(others, dtype=torch.int32 if bits == 32 else torch.int64, device='cpu').view(
        chunks, OTHERS, 3
    )
    apart = listed[None, :, None, :, :2] - torch.tensor(own, device='cpu').view(variants, 1, OWN, 1, 2)
    apart = (apart if windows == own_are_keys else -apart) + size - 1
    side = 2 * size - 1
    is_in_the_table = ((apart >= 0) & (apart < side)).all(-1) & is_own & is_other
    entries = torch.where(is_in_the_table, apart[..., 0] * side + apart[..., 1], -1).int()
    entries = entries.view(-1, 2, 8, 8, 4, 2).permute(0, 3, 2, 4, 1, 5).reshape(1, -1)  # the order of `load_bias`
    return Offsets(listed.transpose(1, 2).contiguous().to(device), entries.to(device), variants, chunks)


@lru_cache(maxsize=None)
def pairs_of_entries(size: int, windows: bool, device: torch.device) -> Tensor:
    """A column for each entry of a table: the pairs of a queries' tile that take it, filled up with -1."""
    entries = offsets(size, windows, False, torch.device('cpu')).entries[0]
    pairs = [torch.nonzero(entries == entry).flatten() for entry in range((2 * size - 1) ** 2)]
    return torch.nn.utils.rnn.pad_sequence(pairs, padding_value=-1).int().to(device)
