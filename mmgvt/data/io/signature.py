"""Hashes of an image's pixels, by which its duplicates are found."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

_SIDE, FREQUENCIES = 16, 8  # of the thumbnail, and of the part of its cosine transform that is kept
_COSINES = np.cos(np.pi * np.arange(FREQUENCIES)[:, None] * (np.arange(_SIDE) + 0.5) / _SIDE).astype(np.float32)
_RANKS = np.arange(FREQUENCIES, dtype=np.float32)
_EMPHASIS = np.hypot(_RANKS[:, None], _RANKS)  # fine detail is faint, and tells photos apart best


class Signature(NamedTuple):
    """Two hashes of an image. Both are empty for an image of one flat tone, which is a duplicate of nothing."""

    digest: bytes  # of the exact pixels
    phash: bytes  # a perceptual hash, which resizing and compressing hardly change


def compute_signature(grey: Image.Image) -> Signature:
    """Hashes an image that has one channel."""
    lowest, highest = grey.getextrema()
    if lowest == highest:
        return Signature(b'', b'')
    dct = _COSINES @ np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BOX), np.float32) @ _COSINES.T * _EMPHASIS
    scaled = (dct * (127 / (np.abs(dct).max() + 1e-9))).round().astype(np.int8)
    return Signature(hashlib.blake2b(grey.tobytes(), digest_size=8).digest(), scaled.tobytes())
