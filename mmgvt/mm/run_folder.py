"""A run's work folder: which checkpoint it resumes from, and who may write there."""

from __future__ import annotations

import logging
import os
import re
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Iterator, NamedTuple

from filelock import BaseFileLock, FileLock, Timeout
from mmengine.config import Config
from mmengine.logging import print_log

from ..errors import CheckpointError, DamagedCheckpointError, InputError
from ..weights.manifest import PERIODIC, POINTER, STOPPED, Manifest, is_best, read_entry
from ..weights.read import Checkpoint, read_checkpoint


class LoadedCheckpoint(NamedTuple):
    path: str
    checkpoint: Checkpoint


@lru_cache(maxsize=None)
def _lock_of(work_dir: Path) -> BaseFileLock:
    """Returns one object for each folder, so that this process can take its own lock again."""
    return FileLock(work_dir / '.mmgvt.lock', timeout=0)


def is_writable(folder: str | Path) -> bool:
    """Whether this process can write into the folder, or create it."""
    nearest = next(path for path in (Path(folder).absolute(), *Path(folder).absolute().parents) if path.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK, effective_ids=True)


def require_writable(folder: str | Path) -> None:
    if not is_writable(folder):
        raise InputError(f'Cannot write in {folder}. Give another folder with --work-dir.')


class RunFolder:
    """A work folder, by default `cfg.work_dir`, whose checkpoints are named as `cfg` says.

    Attributes:
        path: Where the periodic checkpoints are on this disk. A checkpoint hook's `out_dir` moves them.
    """

    def __init__(self, cfg: Config, work_dir: str | Path | None = None) -> None:
        hook = (cfg.get('default_hooks') or {}).get('checkpoint') or {}
        out_dir, template = hook.get('out_dir'), hook.get('filename_tmpl')
        self.work_dir = Path(os.path.abspath(work_dir or cfg.work_dir))
        is_elsewhere = out_dir and '://' not in str(out_dir) and str(out_dir) != str(self.work_dir)
        self.path = Path(os.path.abspath(str(out_dir)), self.work_dir.name) if is_elsewhere else self.work_dir
        self._pattern = r'(\d+)'.join(map(re.escape, re.split('{.*}', template))) if template else PERIODIC

    def _is_resumable(self, path: Path) -> bool:
        return path.parent == self.path and (path.name == STOPPED or bool(re.fullmatch(self._pattern, path.name)))

    def manifest(self) -> Manifest:
        names = (path for path in self.path.glob('*') if self._is_resumable(path) or path.match('best_*.pth'))
        manifest = Manifest.read(self.work_dir, names)
        for path in [path for path in manifest.checkpoints if path.parent not in (self.path, self.work_dir)]:
            del manifest.checkpoints[path]  # a copied folder names the checkpoints of its original
        return manifest

    def checkpoints(self) -> list[Path]:
        """Returns the checkpoints that this config can resume from, with the latest first."""
        return list(filter(self._is_resumable, self.manifest().checkpoints))

    def continues(self, source: str) -> bool:
        """Whether the folder holds a run that was resumed from the checkpoint `source` elsewhere, and went further."""
        origin, entries = read_entry(Path(source)), self.manifest().checkpoints
        if origin.iter is None or Path(source).resolve().parent == self.path.resolve():
            return False
        return any(entry.run == origin.run and (entry.iter or 0) > origin.iter for entry in entries.values())

    def require_free(self, resume: bool, source: str | None) -> None:
        """Refuses any run that would write over checkpoints, be they another run's or later ones of its own."""
        require_writable(self.work_dir)
        entries = self.manifest().checkpoints
        resumable = list(filter(self._is_resumable, entries))
        if entries and not resumable:
            first = min(entries, key=is_best)
            raise InputError(
                f'{first.parent} holds checkpoints of an earlier run, such as {first.name}, but none that this run can '
                "resume: that needs a periodic one, with the optimiser's state. Give this run another --work-dir. "
                f'To start it from those weights, add --cfg-options load_from={first}'
            )
        if entries and not (resume and (source is None or Path(source).resolve().parent == self.path.resolve())):
            raise InputError(
                f'{self.path} holds checkpoints of an earlier run, such as {resumable[0].name}. '
                'Continue that run with --resume, or give this one another --work-dir.'
            )
        if len(by_run := {entry.run: path for path, entry in entries.items() if entry.seed is not None}) > 1:
            first, second, *_ = by_run.values()
            raise InputError(
                f'{first} and {second} are checkpoints of different runs, and resuming one could replace the other. '
                "Move one run's checkpoints to another folder."
            )
        if entries and source and Path(source).resolve() != resumable[0].resolve():
            latest = self.last_whole()
            if latest and (entries[Path(latest.path)].iter or 0) > (read_entry(Path(source)).iter or 0):
                raise InputError(
                    f'Resuming from {source} would replace later checkpoints, such as {latest.path}. '
                    'Give this run another --work-dir, or give --resume no file, to continue from the last one.'
                )
        pointer = self.work_dir / POINTER
        if pointer.is_file() and not re.fullmatch(self._pattern, Path(pointer.read_text('latin-1').strip()).name):
            raise InputError(f'Training would replace {pointer}, which mmgvt did not write. Give another --work-dir.')

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps other processes out until the block ends or this process dies."""
        self.work_dir.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(_lock_of(self.work_dir.resolve()))
            except Timeout:
                message = f'Another run is training in {self.work_dir}. Give this one another --work-dir.'
                raise InputError(message) from None
            except (OSError, NotImplementedError):
                pass  # some network file systems have no locks
            yield

    def last_whole(self) -> LoadedCheckpoint | None:
        """Reads the latest checkpoint that is not damaged. Returns None if there are no checkpoints."""
        paths = self.checkpoints()
        for path in paths:
            try:
                return LoadedCheckpoint(str(path), read_checkpoint(path))
            except DamagedCheckpointError as error:
                print_log(f'{error} Trying the one before.', 'current', logging.WARNING)
        if paths:
            raise CheckpointError(f'Every checkpoint in {self.path} is truncated or damaged')
        return None
