"""Versions of other packages, read without importing them."""

from __future__ import annotations

import re
from importlib import metadata


def installed_version(distribution: str) -> tuple[int, ...]:
    """Such as (1, 0, 32); empty if it is not installed."""
    try:
        return tuple(int(part) for part in re.findall(r'\d+', metadata.version(distribution))[:3])
    except metadata.PackageNotFoundError:
        return ()
