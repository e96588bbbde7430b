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
    """Both are empty for an image of one flat tone, which is no photo of anything."""

    pixels: bytes  # a digest
    look: bytes  # that resizing and compressing hardly change


def signature_of(grey: Image.Image) -> Signature:
    """Of an image with one channel."""
    lowest, highest = grey.getextrema()
    if lowest == highest:
        return Signature(b'', b'')
    look = _COSINES @ np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BOX), np.float32) @ _COSINES.T * _EMPHASIS
    scaled = (look * (127 / (np.abs(look).max() + 1e-9))).round().astype(np.int8)
    return Signature(hashlib.blake2b(grey.tobytes(), digest_size=8).digest(), scaled.tobytes())
