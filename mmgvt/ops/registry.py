"""Registers operators with torch.library, so that torch.compile sees each as one node for every input size."""

from __future__ import annotations

from typing import Any, Callable

import torch

_LIBRARY = torch.library.Library('mmgvt', 'DEF')
is_compiling = getattr(torch.compiler, 'is_compiling', torch._utils.is_compiling)  # public since torch 2.3


def define(schema: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> Callable[..., Any]:
    """`allocate` returns empty outputs of the shapes, types and strides that `run` returns."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, 'CompositeExplicitAutograd')
    _LIBRARY.impl(name, allocate, 'Meta')
    return getattr(torch.ops.mmgvt, name).default
