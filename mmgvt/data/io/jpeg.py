"""Decoding a JPEG with simplejpeg, which reports damage. Pillow fills a damaged part with grey, and says nothing."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

# Of libjpeg's warnings. A few bytes of padding before a marker are a habit of cameras, and no damage.
_DAMAGE = re.compile(r'Premature end of JPEG|Corrupt JPEG data: (?!\d{1,2} extraneous).*')


def decode_jpeg(path: Path, is_grey: bool, min_side: int = 0) -> np.ndarray | None:
    """Decodes a JPEG as (H, W, 1 or 3), as it is stored. Raises OSError if the file is damaged.

    With `min_side`, it shrinks the image while decoding, by 2, 4 or 8, as long as both sides keep that many pixels.
    The result is None for a sound file that bends the standard, which Pillow can read.
    """
    import simplejpeg

    content = path.read_bytes()
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(content)
        factor = next((each for each in (8, 4, 2) if min_side and min(height, width) >= each * min_side), 1)
        size = dict(min_height=-(-height // factor), min_width=-(-width // factor)) if factor > 1 else {}
        return simplejpeg.decode_jpeg(content, 'GRAY' if is_grey else 'RGB', strict=True, **size)
    except ValueError as error:
        if damage := _DAMAGE.search(str(error)):
            raise OSError(damage[0]) from error
        return None
