"""A work folder stands for its model: the config that the run saved, and its best checkpoint."""

from __future__ import annotations

import re
from pathlib import Path

from .errors import CheckpointError, InputError
from .files import is_ours

BEST, STOPPED = 'best.pth', 'stopped.pth'  # the second is written when a signal ends a run
PERIODIC = r'(?:epoch|iter)_(\d+)\.pth'
_SAVED_CONFIG = re.compile(rb'^launcher ?=.*^work_dir ?=', re.MULTILINE | re.DOTALL)


def is_run(source: object) -> bool:
    """Whether a command's argument names a folder, which is then taken for a work folder."""
    return isinstance(source, (str, Path)) and Path(source).expanduser().is_dir()


def config_in(folder: Path) -> Path:
    """The config that the run saved. It is known by its content, so that a copy of the folder serves too."""
    saved = [path for path in sorted(folder.glob('*.py')) if _SAVED_CONFIG.search(path.read_bytes())]
    if ours := list(filter(is_ours, saved)) if len(saved) > 1 else saved:
        return max(ours, key=lambda path: path.stat().st_mtime)
    if saved:
        raise InputError(f'{folder} holds several configs. Name one of {", ".join(map(str, saved))}')
    raise InputError(f'{folder} is not the work folder of a run: it holds no saved config')


def numbered_checkpoints(folder: Path, pattern: str = PERIODIC) -> list[Path]:
    """Those that a run can be resumed from, newest first. A later checkpoint removes the one of a stop."""
    steps = {path: re.fullmatch(pattern, path.name) for path in folder.glob('*')}
    numbered = sorted(((int(step[1]), path) for path, step in steps.items() if step), reverse=True)
    return [*folder.glob(STOPPED), *(path for _, path in numbered)]


def checkpoint_in(folder: Path) -> Path:
    """The best one, or the last if the run was never validated."""
    chosen = sorted(folder.glob('best_*.pth'), key=lambda path: -path.stat().st_mtime)  # by a config's own `save_best`
    found = [*folder.glob(BEST), *chosen, *numbered_checkpoints(folder)]
    for pointer in folder.glob('last_checkpoint'):  # for a config with its own `filename_tmpl` or `out_dir`
        last = Path(pointer.read_text(errors='replace').strip())
        found += filter(Path.is_file, (folder / last.name, last))
    if not found:
        raise CheckpointError(f'There is no checkpoint in the folder {folder}')
    return found[0]


def checkpoint_for(config: object, checkpoint: str | Path | None) -> str | Path:
    """The checkpoint that was given, or else that of the work folder which was given as the config."""
    source = checkpoint or config
    if is_run(source):
        return checkpoint_in(Path(str(source)).expanduser())
    if not checkpoint:
        raise InputError("Give a checkpoint after the config, or a run's work folder in place of both")
    return checkpoint
