"""Which other packages are installed, and whether they work."""

from __future__ import annotations

import re
import sys
from importlib import import_module, metadata
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Callable


def installed_version(distribution: str) -> tuple[int, ...]:
    """Such as (1, 0, 32); empty if it is not installed. Nothing is imported."""
    try:
        return tuple(int(part) for part in re.findall(r'\d+', metadata.version(distribution))[:3])
    except metadata.PackageNotFoundError:
        return ()


def can_import(module: str) -> bool:
    """Imports `module`, and says whether that worked."""
    try:
        import_module(module)
    except Exception:  # a broken installation raises all kinds
        return False
    return True


class _Watcher(MetaPathFinder):
    """Lets the usual finders find one module, and calls a function when it has been run."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name: str | None = name
        self._then = then

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        self._name = None
        spec = find_spec(name)
        self._name = name
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_call(module: ModuleType) -> None:
                run(module)
                self._then(module)

            spec.loader.exec_module = run_and_call  # type: ignore[method-assign]
        return spec


def after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    """Calls `then` with the module `name`: now if it has been imported, or else when something imports it."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, then))
