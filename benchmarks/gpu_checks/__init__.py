"""The parts of benchmarks/gpu_check.py."""

from __future__ import annotations

import traceback
from typing import Callable


def attempt(title: str, work: Callable[[], bool]) -> bool:
    """Returns what `work` does. If it raises, prints the whole error and returns False, so that the rest can go on."""
    try:
        return work()
    except Exception:
        print(f'FAIL {title}\n{traceback.format_exc()}', flush=True)
        return False
