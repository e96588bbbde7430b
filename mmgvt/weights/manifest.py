"""The manifest of a work folder: its format, its config, and what each checkpoint was trained and scored on.

Users copy, prune and merge work folders, and a run can die between two writes. So reading a manifest checks each entry
against its file, and reads a new or changed checkpoint's own record. Modification times are never used.
"""

from __future__ import annotations

import json
import os
import pickle
import re
import zipfile
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterable, NamedTuple

from ..errors import InputError
from ..utils.files import atomic

FORMAT = 3  # of work folders. mm/migrate.py knows the earlier ones.
MANIFEST, BEST, STOPPED = 'mmgvt-manifest.json', 'best.pth', 'stopped.pth'
PERIODIC = r'(?:epoch|iter)_(\d+)\.pth'
POINTER = 'last_checkpoint'  # mmengine writes the path of the last periodic checkpoint into this file
_CHECKPOINT_NAME = re.compile(rf'{PERIODIC}|best(_.*)?\.pth|stopped\.pth')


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


def _pickle_in(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    return next(member for member in archive.infolist() if member.filename.endswith('/data.pkl'))


def read_meta(path: Path) -> dict[str, Any]:
    """Returns a checkpoint's `meta`, without reading its tensors or running any code.

    The result is empty if the file has none, or is damaged. `read_checkpoint` says what is wrong with such a file.
    """
    try:
        with zipfile.ZipFile(path) as archive, archive.open(_pickle_in(archive)) as file:
            return dict(_MetaUnpickler(file).load()['meta'])
    except Exception:  # a damaged pickle can raise any error
        return {}


class Entry(NamedTuple):
    """What a checkpoint records of its run. A field is None if the file lacks it, or is damaged."""

    crc: int | None = None  # of the pickle inside the file, by which a replaced file is noticed
    iter: int | None = None
    epoch: int | None = None
    seed: int | None = None
    run_id: str | None = None
    best_score: float | None = None
    train_data: str | None = None  # digests of the data
    val_data: str | None = None

    @property
    def run(self) -> tuple[int | None, str | None]:
        """A value that all checkpoints of one run share, and that tells them from another run's."""
        return self.seed, self.run_id


def read_entry(path: Path, listed: Entry | None = None) -> Entry:
    """Returns the entry of a checkpoint. It is `listed` if the file has not changed since that was made."""
    try:
        with zipfile.ZipFile(path) as archive:
            crc = _pickle_in(archive).CRC
    except (OSError, zipfile.BadZipFile, StopIteration):
        return Entry()
    if listed and listed.crc == crc:
        return listed
    plain = {key: value for key, value in read_meta(path).items() if isinstance(value, (int, float, str))}
    return Entry(**{**{key: plain.get(key) for key in Entry._fields}, 'crc': crc})  # type: ignore[arg-type]


def _name_order(path: Path) -> tuple[bool, list[int], str]:
    return path.name == STOPPED, list(map(int, re.findall(r'\d+', path.name))), path.name


@dataclass
class Manifest:
    """What a work folder holds. `checkpoints` is ordered with the latest first."""

    folder: Path
    config: str | None = None  # the name of the saved config
    checkpoints: dict[Path, Entry] = field(default_factory=dict)

    @staticmethod
    def read(folder: Path, also: Iterable[Path] = ()) -> Manifest:
        """Reads a folder's manifest, or makes one from its files. `also` lists checkpoints with other names."""
        saved: dict[str, Any] = {}
        listed: dict[Path, Entry] = {}
        with suppress(OSError, ValueError, TypeError, KeyError):  # it is missing or damaged
            saved = dict(json.loads((folder / MANIFEST).read_bytes()))
            listed = {folder / name: Entry(**entry) for name, entry in saved['checkpoints'].items()}
        if saved.get('format', FORMAT) > FORMAT:
            raise InputError(f'{folder} was written by a later release of mmgvt. Upgrade mmgvt to use it.')
        paths = {*listed, *also, *(path for path in folder.glob('*.pth') if _CHECKPOINT_NAME.fullmatch(path.name))}
        if all(path.name == STOPPED or is_best(path) or not path.is_file() for path in paths):
            for pointer in folder.glob(POINTER):  # a config's `filename_tmpl` or `out_dir` may have put them anywhere
                last = Path(pointer.read_text(errors='replace').strip())
                paths.update([path for path in (folder / last.name, last) if path.is_file()][:1])
        entries = {
            path: read_entry(path, listed.get(path)) for path in sorted(paths, key=_name_order) if path.is_file()
        }
        steps: dict[Path, tuple[int, int]] = {}
        for path, entry in entries.items():  # a damaged file keeps the position that its name suggests
            steps[path] = max(steps.values(), default=(0, 0)) if entry.iter is None else (entry.iter, entry.epoch or 0)
        latest_first = sorted(steps, key=steps.__getitem__)[::-1]
        return Manifest(folder, saved.get('config'), {path: entries[path] for path in latest_first})

    @property
    def resumable(self) -> list[Path]:
        """The checkpoints that hold a training state, with the latest first."""
        return [path for path in self.checkpoints if not is_best(path)]

    @property
    def best(self) -> list[Path]:
        """best.pth, and then the checkpoints of a config's own `save_best`, with the latest first."""
        return sorted(filter(is_best, self.checkpoints), key=lambda path: path.name != BEST)

    def write(self) -> None:
        checkpoints = {
            path.name if path.parent == self.folder else os.path.abspath(path): entry._asdict()
            for path, entry in self.checkpoints.items()
        }
        with atomic(self.folder / MANIFEST) as partial:
            partial.write_text(json.dumps(dict(format=FORMAT, config=self.config, checkpoints=checkpoints), indent=1))


def is_best(path: Path) -> bool:
    """Whether a checkpoint was saved for its score, and so without the optimiser's state."""
    return path.name == BEST or path.name.startswith('best_')
