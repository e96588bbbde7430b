"""A config as the text of a Python file, and back."""

from __future__ import annotations

import ast
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.config.config import RESERVED_KEYS

from ...errors import InputError
from ...utils.files import write_text
from ...utils.plain_data import to_plain

_NOT_FINITE = dict(nan=math.nan, inf=math.inf)


class _NotFinite(float):
    """NaN or an infinity, written so that Python reads it back."""

    def __repr__(self) -> str:
        return f"float('{float.__repr__(self)}')"


def _plain_value(value: Any, key: str) -> Any:
    if isinstance(value, torch.Tensor):
        return to_plain(value.tolist(), _plain_value, key=key)
    if isinstance(value, float) and not math.isfinite(value):
        return _NotFinite(value)
    if isinstance(value, (os.PathLike, torch.dtype)):
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value).replace('torch.', '')
    if isinstance(value, type):  # which mmengine's registries find by its whole name
        return f'{value.__module__}.{value.__qualname__}'
    if value is None or isinstance(value, (str, bytes, int, float)):
        return value
    raise InputError(f"The config's {key} is a {type(value).__name__}, which cannot be saved with the run")


def plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a config's settings that has only Python's own types, or raises an error that names the key."""
    return to_plain(settings, _plain_value)


def config_text(cfg: Config) -> str:
    """Returns the config as one Python file that loads again."""
    # mmengine fills in {{ templates }} even inside strings, such as a class name.
    return Config(plain_settings(cfg.to_dict())).pretty_text.replace('{{', r'{\x7b')


def save_config(cfg: Config, path: Path) -> None:
    write_text(path, config_text(cfg))


def _literal(node: ast.expr) -> Any:
    if isinstance(node, (ast.List, ast.Tuple)):
        return (list if isinstance(node, ast.List) else tuple)(map(_literal, node.elts))
    if isinstance(node, ast.Dict):
        return {ast.literal_eval(key or node): _literal(value) for key, value in zip(node.keys, node.values)}
    if isinstance(node, ast.Name) and node.id in _NOT_FINITE:
        return _NOT_FINITE[node.id]
    if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'float':
        return float(*map(_literal, node.args))
    if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'dict':
        return dict(*map(_literal, node.args), **_literals({each.arg: each.value for each in node.keywords}))
    return ast.literal_eval(node)


def _literals(nodes: dict[Any, ast.expr]) -> dict[str, Any]:
    values = {}
    for name, node in nodes.items():
        with suppress(ValueError, TypeError):
            values.update({name: _literal(node)} if name and name not in RESERVED_KEYS else {})
    return values


def settings_in(text: str) -> Config:
    """Reads the plain values in the text of a saved config, without running it. Anything else is left out."""
    try:
        assignments = [node for node in ast.parse(text).body if isinstance(node, ast.Assign)]
    except (SyntaxError, ValueError):
        return Config()
    return Config(_literals({getattr(node.targets[0], 'id', None): node.value for node in assignments}))
