"""Reads what a checkpoint records about its run, without reading its tensors or running any code."""

from __future__ import annotations

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any


class _Placeholder(dict):
    """Stands in for every class and function that a pickle names, such as those that rebuild tensors."""

    def __init__(self, *args: object) -> None:
        super().__init__()

    def __setstate__(self, state: object) -> None:
        pass


class _MetaUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return OrderedDict if (module, name) == ('collections', 'OrderedDict') else _Placeholder

    def persistent_load(self, storage: object) -> None:
        return None


def read_meta(path: Path) -> dict[str, Any]:
    """Returns a checkpoint's `meta`, which has its `iter`, `epoch`, `seed` and `cfg`.

    The result is empty if the file records none, or is damaged. `read_checkpoint` says what is wrong with such a file.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith('/data.pkl'))
            with archive.open(name) as file:
                return dict(_MetaUnpickler(file).load()['meta'])
    except Exception:  # a damaged pickle can raise any error
        return {}
