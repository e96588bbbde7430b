"""COCO's run-length encoding of a mask: the lengths of its runs of 0 and of 1, down the columns, from a run of 0."""

from __future__ import annotations

import numpy as np

from ..findings import Defect
from ..records import RLE, Box, Size

BROKEN = 'RLE masks are broken'
# A character of compressed counts: its offset, its digit's bits, a last digit's sign, and the mark that more follow.
_FIRST_CHARACTER, _DIGIT_BITS, _SIGN, _MORE = 48, 5, 16, 32
_MAX_DIGITS = 7  # enough for any image, and few enough for no sum to overflow


def _decompress(text: str) -> np.ndarray:
    """Decodes compressed counts: signed base-32 digits, each number after the third relative to two before it."""
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - _FIRST_CHARACTER
    if not len(codes) or codes.min() < 0 or codes.max() >= 2 * _MORE or codes[-1] & _MORE:
        raise Defect(BROKEN, 'the counts are malformed')
    ends = np.flatnonzero(codes < _MORE)
    starts = np.concatenate([[0], ends[:-1] + 1])
    digit_index = np.arange(len(codes)) - np.repeat(starts, ends - starts + 1)
    if digit_index.max() >= _MAX_DIGITS:
        raise Defect(BROKEN, 'a count is too large')
    runs = np.add.reduceat((codes % _MORE) << _DIGIT_BITS * digit_index, starts)
    runs -= (codes[ends] & _SIGN) << _DIGIT_BITS * digit_index[ends] + 1
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def runs_of(counts: object, pixels: int) -> np.ndarray:
    """Returns the run lengths of compressed or plain counts. Raises a `Defect` unless they sum to `pixels`."""
    try:
        runs = _decompress(counts) if isinstance(counts, str) else np.array(counts, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise Defect(BROKEN, getattr(error, 'detail', 'the counts are not numbers')) from error
    if runs.ndim != 1 or not len(runs) or not (0 <= runs.min() <= runs.max() <= pixels) or (runs % 1).any():
        raise Defect(BROKEN, 'a count is out of range')
    if runs.sum() != pixels:
        raise Defect(BROKEN, f'it covers {runs.sum():.0f} pixels, and the image has {pixels}')
    return runs.astype(np.int64)


def box_of_runs(runs: np.ndarray, height: int) -> Box:
    """Returns the box around a mask as [x, y, width, height], or zeros if the mask is empty."""
    ends = runs.cumsum()
    filled = runs[1::2] > 0
    first, last = ends[:-1:2][filled], ends[1::2][filled] - 1
    if not len(first):
        return [0, 0, 0, 0]
    wraps = (first // height != last // height).any()
    top, bottom = (0, height) if wraps else (int((first % height).min()), int((last % height).max()) + 1)
    left, right = int(first[0] // height), int(last[-1] // height) + 1
    return [left, top, right - left, bottom - top]


def from_spans(starts: np.ndarray, ends: np.ndarray, size: Size) -> RLE:
    """Encodes a mask that is 1 from each start up to its end, counted down the columns."""
    apart = starts[1:] > ends[:-1]
    edges = np.stack([starts[np.append(True, apart)], ends[np.append(apart, True)]], 1) if len(starts) else starts
    counts = np.diff(np.concatenate([[0], np.ravel(edges), [size[0] * size[1]]]).astype(np.int64)).tolist()
    return RLE(size=[size[1], size[0]], counts=counts if counts[-1] else counts[:-1])


def encode(patch: np.ndarray, left: int, top: int, size: Size) -> RLE:
    """Encodes the mask of an image of `size` that is empty but for a boolean `patch` at (`left`, `top`)."""
    columns, rows = np.nonzero(np.diff(patch.T, axis=1, prepend=False, append=False))
    edges = (columns + left) * size[1] + rows + top
    return from_spans(edges[::2], edges[1::2], size)


def decode(mask: RLE) -> np.ndarray:
    """Decodes a mask to (H, W) booleans."""
    height, width = mask['size']
    runs = runs_of(mask['counts'], height * width)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T
