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
    entries: Tensor  # (variants * chunks * OWN * OTHERS,): each pair's place in a flattened table
    variants: int
    chunks: int
    counts: Tensor  # on the host, like `entries`: False for a pair that is always masked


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
    inside = apart.clamp(0, 2 * size - 2)
    entries, counts = (
        x.view(-1, 2, 8, 8, 4, 2).permute(0, 3, 2, 4, 1, 5).flatten()  # the order of `load_bias`
        for x in (inside[..., 0] * (2 * size - 1) + inside[..., 1], (apart == inside).all(-1) & is_own & is_other)
    )
    return Offsets(listed.transpose(1, 2).contiguous().to(device), entries.to(device), variants, chunks, counts)


@lru_cache(maxsize=None)
def pairs_of_entries(size: int, windows: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each entry of a table, the pairs of a queries' tile that take it; and 1 for those, 0 for the filling."""
    pattern = offsets(size, windows, False, torch.device('cpu'))
    pairs = [
        torch.nonzero(pattern.counts & (pattern.entries == entry)).flatten() for entry in range((2 * size - 1) ** 2)
    ]
    places = torch.nn.utils.rnn.pad_sequence(pairs, batch_first=True, padding_value=-1)
    return places.clamp(min=0).flatten().to(device), (places >= 0).float().to(device)
