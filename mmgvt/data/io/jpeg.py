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
    """OpenCV comes with every OpenMMLab. Without it, only a file that was cut short is found."""
    return can_import('cv2')


@lru_cache(maxsize=1)
def _warnings_file(process: int) -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0)


def decode_small(path: Path) -> np.ndarray | None:
    """The image in grey, at an eighth of its size; None if Pillow is to decide. Raises OSError if it is damaged.

    libjpeg reports damage only on standard error, so that is listened to for the length of the call.
    """
    import cv2

    content, heard, original = np.fromfile(path, np.uint8), _warnings_file(os.getpid()), os.dup(_STANDARD_ERROR)
    os.dup2(heard.fileno(), _STANDARD_ERROR)
    try:
        small = cv2.imdecode(content, cv2.IMREAD_REDUCED_GRAYSCALE_8 | cv2.IMREAD_IGNORE_ORIENTATION)
    finally:
        os.dup2(original, _STANDARD_ERROR)
        os.close(original)
    if heard.tell():
        heard.seek(0)
        said = heard.read()
        heard.truncate(heard.seek(0))
        if damage := _DAMAGE.search(said):
            raise OSError(damage[0].decode(errors='replace'))
    return small if content[-len(_END) :].tobytes() == _END else None  # OpenCV 4.10 passes over a cut
