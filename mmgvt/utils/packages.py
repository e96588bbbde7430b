"""Finds out which other packages are installed and working, and reacts when one is imported."""

from __future__ import annotations

import re
import sys
from functools import partial
from importlib import import_module, metadata
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Callable, Mapping

RunModule = Callable[[ModuleType], None]


def installed_version(distribution: str) -> tuple[int, ...]:
    """Returns a version such as (1, 0, 32), or () if the distribution is not installed. Nothing is imported."""
    try:
        return tuple(int(part) for part in re.findall(r'\d+', metadata.version(distribution))[:3])
    except metadata.PackageNotFoundError:
        return ()


def can_import(module: str) -> bool:
    """Imports `module`, and returns whether that worked."""
    try:
        import_module(module)
    except Exception:  # a broken installation raises all kinds
        return False
    return True


class ImportHook(MetaPathFinder):
    """When a module named in `wrappers` is imported, calls `wrapper(run, module)`, which must call `run(module)`."""

    def __init__(self, wrappers: Mapping[str, Callable[[RunModule, ModuleType], None]]) -> None:
        self._wrappers = wrappers

    def install(self) -> ImportHook:
        """Adds the hook to `sys.meta_path`. Of two hooks for one module, the one that was installed first is used."""
        earlier = [index for index, finder in enumerate(sys.meta_path) if isinstance(finder, ImportHook)]
        sys.meta_path.insert(max(earlier, default=-1) + 1, self)
        return self

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self._wrappers else None
        if spec and spec.loader:
            spec.loader.exec_module = partial(self._wrappers[name], spec.loader.exec_module)  # type: ignore[method-assign]
        return spec


def after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    """Calls `then` with the module `name`: now if it has been imported, or else when something imports it."""

    def run_and_call(run: RunModule, module: ModuleType) -> None:
        run(module)
        then(module)

    if sys.modules.get(name) is not None:  # None marks a module that must not be imported
        then(sys.modules[name])
    else:
        ImportHook({name: run_and_call}).install()
