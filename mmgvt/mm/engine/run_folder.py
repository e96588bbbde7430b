"""A run's folder: its checkpoints, and who may write there."""

from __future__ import annotations

import logging
import re
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Iterator, NamedTuple

from filelock import BaseFileLock, FileLock, Timeout
from mmengine.config import Config
from mmengine.logging import print_log

from ...errors import CheckpointError, DamagedCheckpointError, InputError
from ...weights.checkpoint_meta import read_meta
from ...weights.read import Checkpoint, read_checkpoint
from ...weights.work_dir import PERIODIC, best_checkpoints, numbered_checkpoints


class Saved(NamedTuple):
    """A checkpoint, and where it was read."""

    path: str
    checkpoint: Checkpoint


@lru_cache(maxsize=None)
def _lock_of(work_dir: Path) -> BaseFileLock:
    """One object for each folder, so that this process can take its own lock again."""
    return FileLock(work_dir / '.mmgvt.lock', timeout=0)


def _require_one_run(checkpoints: list[Path]) -> None:
    """Refuses checkpoints of several runs, as when one folder was copied over another. A run never changes its seed."""
    by_seed = {seed: path for path in checkpoints if isinstance(seed := read_meta(path).get('seed'), int)}
    if len(by_seed) > 1:
        first, second, *_ = by_seed.values()
        raise InputError(
            f'{first} and {second} are checkpoints of different runs, and resuming one could replace the other. '
            "Move one run's checkpoints to another folder."
        )


class RunFolder:
    """Where a config's periodic checkpoints go."""

    def __init__(self, work_dir: str, hook: dict | None) -> None:
        hook = hook or {}
        self.path = Path(hook['out_dir'], Path(work_dir).name) if hook.get('out_dir') else Path(work_dir)
        template = hook.get('filename_tmpl')
        self._name = r'(\d+)'.join(map(re.escape, re.split('{.*}', template))) if template else PERIODIC
        self._work_dir = Path(work_dir)
        self.local_path = self._work_dir if '://' in str(hook.get('out_dir')) else self.path

    @staticmethod
    def of(cfg: Config, work_dir: str | None = None) -> RunFolder:
        """The folder of a run of `cfg`, in its own `work_dir` unless another is given."""
        return RunFolder(work_dir or cfg.work_dir, (cfg.get('default_hooks') or {}).get('checkpoint'))

    def checkpoints(self) -> list[Path]:
        """Returns the checkpoints that the run can be resumed from, latest first."""
        return numbered_checkpoints(self.local_path, self._name)

    def configs_to_resume(self, cfg: Config) -> list[Path]:
        """The files on this disk that may be the saved config of the run which `cfg` resumes, the likeliest first."""
        places = [self._work_dir] if self.checkpoints() else []
        places += [Path(cfg.load_from).parent] if cfg.get('load_from') else []
        paths = (place / Path(cfg.filename or 'config.py').with_suffix('.py').name for place in places)
        return [path for path in paths if path.is_file()]

    def require_free(self, resume: bool, source: str | None) -> None:
        """Refuses any run that would write over checkpoints, be they another run's or later ones of its own."""
        resumable = self.checkpoints()
        earlier = [*resumable, *best_checkpoints(self.path)]
        if self.path != self._work_dir or self._name != PERIODIC:  # an earlier run may have had the default names
            earlier += [*numbered_checkpoints(self._work_dir), *best_checkpoints(self._work_dir)]
        if earlier and not resumable:
            raise InputError(
                f'{earlier[0].parent} holds checkpoints of an earlier run, such as {earlier[0].name}, but none that '
                "this run can resume: that needs a periodic one, with the optimiser's state. Give this run another "
                '--work-dir. To start it from those weights, leave out --resume and add '
                f'--cfg-options load_from={earlier[0]}'
            )
        if earlier and not (resume and (source is None or Path(source).resolve().parent == self.path.resolve())):
            raise InputError(
                f'{self.path} holds checkpoints of an earlier run, such as {earlier[0].name}. '
                'Continue that run with --resume, or give this one another --work-dir.'
            )
        _require_one_run(earlier)
        if earlier and source and Path(source).resolve() != earlier[0].resolve():
            self._require_latest(source)
        pointer = self._work_dir / 'last_checkpoint'  # mmengine rewrites it at each save
        if pointer.is_file() and not re.fullmatch(self._name, Path(pointer.read_text(errors='replace').strip()).name):
            raise InputError(f'Training would replace {pointer}, which is not ours. Give this run another --work-dir.')

    def _require_latest(self, source: str) -> None:
        def iteration(checkpoint: Checkpoint) -> int:
            return checkpoint.get('meta', {}).get('iter', 0)

        latest = self.last_whole()
        if latest and iteration(latest.checkpoint) > iteration(read_checkpoint(source)):
            raise InputError(
                f'Resuming from {source} would replace later checkpoints, such as {latest.path}. '
                'Give this run another --work-dir, or leave out the file to continue from the last one.'
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps other processes out until the block ends or this one dies."""
        self._work_dir.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(_lock_of(self._work_dir.resolve()))
            except Timeout:
                raise InputError(
                    f'Another run is training in {self._work_dir}. Give this one another --work-dir.'
                ) from None
            except (OSError, NotImplementedError):
                pass  # some network file systems have no locks
            yield

    def last_whole(self) -> Saved | None:
        """The newest checkpoint that is not damaged, or None if there are no checkpoints."""
        paths = self.checkpoints()
        for path in paths:
            try:
                return Saved(str(path), read_checkpoint(path))
            except DamagedCheckpointError as error:
                print_log(f'{error} Trying the one before.', 'current', logging.WARNING)
        if paths:
            raise CheckpointError(f'Every checkpoint in {self.path} is truncated or damaged')
        return None
