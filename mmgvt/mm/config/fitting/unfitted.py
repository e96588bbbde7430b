"""A fitted config's `unfitted` entry, which records how the model was adapted, so that other data starts afresh."""

from __future__ import annotations

import copy
import zlib
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, Iterator

from mmengine.config import Config

from ....errors import InputError
from ... import migrate
from ...config_nodes import type_name

_ABSENT = object()
_SET_BY_ANY_DATA = ('ann_file', 'data_root', 'metainfo', 'labels', 'is_smoothed', 'model_input')


def _differences(before: Any, after: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(before, dict) and isinstance(after, dict) and ('dataset' in before) == ('dataset' in after):
        for key in sorted({*before, *after}, key=str):
            yield from _differences(before.get(key, _ABSENT), after.get(key, _ABSENT), (*path, key))
    elif _text(before) != _text(after):
        yield '.'.join(path), before, after


def _text(value: Any) -> str:
    """Returns a text that stays the same when the value is saved and read again, or when its run is moved."""
    if isinstance(value, dict):
        return repr(sorted(f'{key}={_text(item)}' for key, item in value.items() if key not in _SET_BY_ANY_DATA))
    if isinstance(value, (list, tuple)):
        return repr(list(map(_text, value)))
    return '' if value is _ABSENT else ascii(value)


def record_changes(before: Config, after: Config) -> None:
    """Lists in `after` each key that differs, with any former value, and with a checksum to notice later edits."""
    after.pop('unfitted', None)
    after.unfitted = [
        dict(key=key, checksum=zlib.crc32(_text(new).encode()), **({} if old is _ABSENT else dict(former=old)))
        for key, old, new in _differences(before.to_dict(), after.to_dict())
    ]


def unfit(cfg: Config) -> Config:
    """Returns a copy of `cfg` without what adapted it to its data. The user's later edits stay."""
    cfg = copy.deepcopy(cfg)
    if 'unfitted' not in cfg:
        migrate.undo_fitting(cfg)
    for change in cfg.pop('unfitted', ()):
        *parents, name = change['key'].split('.')
        with suppress(KeyError, TypeError, AttributeError):  # the user has since removed that part
            parent = reduce(getitem, parents, cfg)
            if zlib.crc32(_text(value := parent.get(name, _ABSENT)).encode()) == change['checksum']:
                parent.pop(name, None)
                parent.update({name: change['former']} if 'former' in change else {})
            elif isinstance(value, (dict, list)):
                raise InputError(
                    f"{change['key']} was adapted to the run's data and has been edited since, so it cannot be fitted "
                    'to other data. Make the edit in the config that the run began from, or with --cfg-options.'
                )
    if type_name(cfg.model) != 'TiledDetector':
        cfg.model.pop('tiles', None)  # what an option had set in them
    return cfg
