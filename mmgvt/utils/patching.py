"""Replaces the methods of single objects for a while."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable, Mapping


def replace_methods(target: object, methods: Mapping[str, Callable[..., Any]]) -> ExitStack:
    """Gives `target` these methods until the returned context is closed, and then those that it had. Calls may nest."""
    undo, own = ExitStack(), vars(target)
    for name, method in methods.items():
        if name in own:
            undo.callback(setattr, target, name, own[name])
        else:
            undo.callback(delattr, target, name)
        setattr(target, name, method)
    return undo
