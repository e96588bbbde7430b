"""A fitted config's `unfitted` entry, which records what fitting changed, so that other data can be fitted afresh."""

from __future__ import annotations

import copy
from functools import reduce
from operator import getitem
from typing import Any, Iterator

from mmengine.config import Config

_ABSENT = object()


def _differences(before: Any, after: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(before, dict) and isinstance(after, dict) and path[-1:] != ('dataset',):
        for key in sorted({*before, *after}, key=str):
            yield from _differences(before.get(key, _ABSENT), after.get(key, _ABSENT), (*path, key))
    elif repr(before) != repr(after):  # NaN differs from itself
        yield '.'.join(path), before


def record_changes(unfitted: Config, fitted: Config) -> None:
    """Writes into `fitted` the keys that fitting added, and the former value of each that it changed."""
    differences = dict(_differences(unfitted.to_dict(), fitted.to_dict()))
    fitted.unfitted = dict(
        added=[key for key, value in differences.items() if value is _ABSENT],
        changed={key: value for key, value in differences.items() if value is not _ABSENT},
    )


def unfit(cfg: Config) -> Config:
    """Returns a copy of `cfg` as it was before --data fitted it. Later edits of other settings stay."""
    cfg = copy.deepcopy(cfg)
    record = cfg.pop('unfitted', None) or dict(added=[], changed={})
    for key in (*record['added'], *record['changed']):
        *parents, name = key.split('.')
        try:
            parent = reduce(getitem, parents, cfg)
            parent.pop(name, None)
        except (KeyError, TypeError, AttributeError):  # the user has since removed that part
            continue
        parent.update({name: record['changed'][key]} if key in record['changed'] else {})
    return cfg
