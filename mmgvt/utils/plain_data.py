"""Turns nested values into Python's own containers and numbers, as saved configs and checkpoints need."""

from __future__ import annotations

from collections import deque
from typing import Any, Callable

import numpy as np


def to_plain(
    value: Any, convert: Callable[[Any, str], Any], omit: Callable[[Any], bool] = lambda _: False, key: str = ''
) -> Any:
    """Returns a copy of `value` whose containers are plain dicts, lists, tuples and sets, and that holds no NumPy.

    Args:
        value: Anything.
        convert: Returns what to keep for a value that is no container. It gets the value and its dotted key.
        omit: Whether to leave a value of a dict out, with its key.
        key: The dotted key of `value`.
    """

    def inner(item: Any, name: object) -> Any:
        return to_plain(item, convert, omit, f'{key}.{name}'.lstrip('.'))

    if isinstance(value, (np.generic, np.ndarray)):
        return to_plain(value.tolist(), convert, omit, key)
    if isinstance(value, dict):
        return {inner(name, name): inner(item, name) for name, item in value.items() if not omit(item)}
    if isinstance(value, (list, tuple, set, frozenset, range, deque)):
        kind = tuple if isinstance(value, tuple) else set if isinstance(value, (set, frozenset)) else list
        return kind(inner(item, index) for index, item in enumerate(value))
    return convert(value, key)
