"""A work folder stands for its model: the config that the run saved, and its best checkpoint.

What the checkpoints record decides which is the latest. Modification times never do, since copying changes them.
"""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Iterable

from ..errors import CheckpointError, InputError
from ..utils.files import is_ours
from .checkpoint_meta import read_meta

BEST, STOPPED = 'best.pth', 'stopped.pth'  # the second is written when a signal ends a run
PERIODIC = r'(?:epoch|iter)_(\d+)\.pth'
_SAVED_CONFIG = re.compile(rb'^launcher ?=.*^work_dir ?=', re.MULTILINE | re.DOTALL)


def is_run(source: object) -> bool:
    """Whether a command's argument names a folder, which is then taken for a work folder."""
    return isinstance(source, (str, Path)) and Path(source).expanduser().is_dir()


def config_in(folder: Path) -> Path:
    """Returns the config that the run saved. It is known by its content, so that a copy of the folder serves too.

    Of several that mmgvt saved, it is the one most like the config that the latest checkpoint records.
    """
    saved = [path for path in sorted(folder.glob('*.py')) if _SAVED_CONFIG.search(path.read_bytes())]
    if not saved:
        raise InputError(f'{folder} is not the work folder of a run: it holds no saved config')
    candidates = list(filter(is_ours, saved)) if len(saved) > 1 else saved
    if len(candidates) == 1:
        return candidates[0]
    recorded = (read_meta(path).get('cfg') for path in [*_last_checkpoints(folder), *best_checkpoints(folder)])
    if candidates and (text := next(filter(None, recorded), None)):
        return min(candidates, key=lambda path: _differing_words(path.read_text(errors='replace'), str(text)))
    raise InputError(f'{folder} holds several configs. Name one of {", ".join(map(str, saved))}')


def _differing_words(first: str, second: str) -> int:
    counts = Counter(re.findall(r'\w+', first))
    counts.subtract(re.findall(r'\w+', second))
    return sum(map(abs, counts.values()))


def _latest_first(paths: Iterable[Path]) -> list[Path]:
    """Sorts checkpoints by the step that each records.

    `paths` is the order that their names suggest, earliest first. It breaks ties, and places a file that is damaged.
    """
    steps: dict[Path, tuple[int, int]] = {}
    for path in paths:
        meta = read_meta(path)
        step = meta.get('iter'), meta.get('epoch', 0)
        is_recorded = all(isinstance(count, int) for count in step)
        steps[path] = (meta['iter'], step[1]) if is_recorded else max(steps.values(), default=(0, 0))
    return sorted(steps, key=steps.__getitem__)[::-1]


def numbered_checkpoints(folder: Path, pattern: str = PERIODIC) -> list[Path]:
    """Returns the checkpoints that a run can be resumed from, the one of a stop included, latest first."""
    matches = {path: re.fullmatch(pattern, path.name) for path in folder.glob('*')}
    numbered = sorted((int(match[1]), path) for path, match in matches.items() if match)
    return _latest_first([*(path for _, path in numbered), *folder.glob(STOPPED)])


def best_checkpoints(folder: Path) -> list[Path]:
    """Returns best.pth, and then those of a config's own `save_best`, latest first."""
    return [*folder.glob(BEST), *_latest_first(sorted(folder.glob('best_*.pth')))]


def _last_checkpoints(folder: Path) -> list[Path]:
    """As `numbered_checkpoints`, with the one that mmengine points to under a config's `filename_tmpl` or `out_dir`."""
    found = numbered_checkpoints(folder)
    has_periodic = any(path.name != STOPPED for path in found)
    for pointer in () if has_periodic else folder.glob('last_checkpoint'):
        last = Path(pointer.read_text(errors='replace').strip())
        found = _latest_first([*[path for path in (folder / last.name, last) if path.is_file()][:1], *found])
    return found


def checkpoint_in(folder: Path) -> Path:
    """Returns the run's best checkpoint, or its latest if it was never validated."""
    found = best_checkpoints(folder) or _last_checkpoints(folder)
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
