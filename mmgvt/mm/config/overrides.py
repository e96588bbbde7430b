"""Keeping what the user gave with --cfg-options through the steps that rewrite a config."""

from __future__ import annotations

import copy
import logging
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Optional

from mmengine.config import Config
from mmengine.logging import print_log

from ..config_nodes import is_wrapper, type_name

Overrides = Optional[Mapping[str, object]]  # by dotted key, as with --cfg-options

_MISSING = object()


class Override(NamedTuple):
    """One value that the user set."""

    key: str  # the dotted key that the user gave
    path: tuple[str, ...]  # where it is in the config now
    inner_path: tuple[str, ...]  # where it was within the option's value, if that was a dict
    value: Any


def flatten(options: Overrides) -> list[Override]:
    """Splits the options into single values. A list counts as one value."""

    def leaves(path: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
        if not isinstance(value, Mapping):
            yield path, value
        for name in value.keys() - {'_delete_'} if isinstance(value, Mapping) else ():
            yield from leaves((*path, name), value[name])

    given = (options or {}).items()
    return [Override(key, (*key.split('.'), *at), at, leaf) for key, value in given for at, leaf in leaves((), value)]


def _child(node: Any, name: str) -> Any:
    if isinstance(node, (list, tuple)):
        return node[int(name)] if str(name).isdecimal() and int(name) < len(node) else _MISSING
    return node.get(name, _MISSING) if isinstance(node, (dict, Config)) else _MISSING


def _follow(override: Override, before: Any, after: Any) -> tuple[tuple[str, ...], Any]:
    """Returns the override's path and its parent in the config `after`, where a step may have moved or wrapped it."""
    path = []
    for name, next_name in zip(override.path, override.path[1:]):
        old = _child(before, name)
        if isinstance(after, list) and isinstance(before, list) and type_name(old):
            same_type = [str(index) for index, entry in enumerate(after) if type_name(entry) == type_name(old)]
            position = [type_name(entry) for entry in before[: int(name)]].count(type_name(old))
            name = same_type[position] if position < len(same_type) else name if len(before) == len(after) else ''
        before, after = old, _child(after, name)
        path.append(name)
        if is_wrapper(after) and not is_wrapper(before) and next_name not in after:
            after = after['dataset']
            path.append('dataset')
    return (*path, override.path[-1]), after


def run_step(step: Callable[[Config], Config], cfg: Config, overrides: list[Override], removes: bool = False) -> Config:
    """Returns `step(cfg)`, with each override put back that the step changed. It updates the list of overrides.

    If the step `removes` settings that cannot apply, such as the mask head's for data without masks, an override of
    such a setting is dropped with a warning.
    """
    result, kept = step(cfg), []
    for override in overrides:
        path, parent = _follow(override, cfg, result)
        is_removed = removes and _child(parent, path[-1]) is _MISSING and not path[0].endswith('evaluator')
        if is_removed or not isinstance(parent, (dict, list, Config)):
            message = f'--cfg-options {override.key} has no effect, since this run has no such setting'
            print_log(message, 'current', logging.WARNING)
            continue
        key: Any = int(path[-1]) if isinstance(parent, list) else path[-1]
        parent[key] = copy.deepcopy(override.value)
        kept.append(override._replace(path=path))
    overrides[:] = kept
    return result
