"""Reading the small text files of a data set, and preparing values for JSON."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, Callable

from ..findings import Defect
from .names import printable

MAX_TEXT_BYTES = 1 << 28  # bytes, of any label file or list but COCO's


def read_bytes(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Reads a whole file. Raises a `Defect` if it is unreadable or larger than `max_bytes`."""
    try:
        if path.stat().st_size > max_bytes:
            raise Defect(f'Label files are larger than {max_bytes:,} bytes', remedy='Divide them into several.')
        return path.read_bytes()
    except OSError as error:
        raise Defect('Files are damaged or unreadable', error.strerror) from error


def read_lines(path: Path, keep_blank: bool = False, max_bytes: int = MAX_TEXT_BYTES) -> list[str]:
    """Returns the lines of a UTF-8 file without the spaces around them, and by default without blank ones."""
    try:
        text = read_bytes(path, max_bytes).decode('utf-8-sig')
        if '\0' in text:
            raise UnicodeError
    except UnicodeError as error:
        raise Defect('Text files are not in UTF-8', remedy='Save them as UTF-8.') from error
    return [line.strip() for line in text.splitlines() if keep_blank or line.strip()]


def read_json(path: Path, max_bytes: int = MAX_TEXT_BYTES, object_hook: Callable[[dict], Any] | None = None) -> dict:
    """Returns the object that a JSON file holds, or an empty one if the file holds another kind of value."""
    content = read_bytes(path, max_bytes)
    try:
        document = json.loads(content, object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        raise Defect('Files are not valid JSON in UTF-8', error, 'Export them again.') from error
    return document if isinstance(document, dict) else {}


def to_strict_json(value: Any) -> Any:
    """Returns a copy that any JSON parser reads: NaN and infinity become null, and undecodable names escapes."""
    if isinstance(value, dict):
        return {printable(key): to_strict_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(to_strict_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return printable(value) if isinstance(value, str) else value
