"""Finding damage inside a JPEG. Pillow fills a damaged part with grey, and says nothing."""

from __future__ import annotations

import os
import re
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np

from ...utils.packages import can_import

_STANDARD_ERROR, _END = 2, b'\xff\xd9'
# Of libjpeg's warnings. A few bytes of padding before a marker are a habit of cameras, and no damage.
_DAMAGE = re.compile(rb'Premature end of JPEG|Corrupt JPEG data: (?!\d{1,2} extraneous).*')


@lru_cache(maxsize=None)
def can_find_damage() -> bool:
    """Returns whether OpenCV is installed, as with any OpenMMLab. Without it, only a truncated file is found."""
    return can_import('cv2')


@lru_cache(maxsize=1)
def _warnings_file(process: int) -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0)


def decode_small(path: Path) -> np.ndarray | None:
    """Decodes a JPEG in grey, at an eighth of its size. Returns None to leave it to Pillow.

    Raises OSError if the file is damaged. libjpeg says so only on standard error, which is captured during the call.
    """
    import cv2

    content, captured, original = np.fromfile(path, np.uint8), _warnings_file(os.getpid()), os.dup(_STANDARD_ERROR)
    os.dup2(captured.fileno(), _STANDARD_ERROR)
    try:
        small = cv2.imdecode(content, cv2.IMREAD_REDUCED_GRAYSCALE_8 | cv2.IMREAD_IGNORE_ORIENTATION)
    finally:
        os.dup2(original, _STANDARD_ERROR)
        os.close(original)
    if captured.tell():
        captured.seek(0)
        messages = captured.read()
        captured.truncate(captured.seek(0))
        if damage := _DAMAGE.search(messages):
            raise OSError(damage[0].decode(errors='replace'))
    return small if content[-len(_END) :].tobytes() == _END else None  # OpenCV 4.10 passes over a cut
