"""A work folder stands for its model: the config that the run saved, and its best checkpoint."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

from ..errors import CheckpointError, InputError
from ..utils.files import is_output
from .manifest import Manifest, read_meta

INDEX_FOLDER = 'data'  # in a work folder, for the annotation files that --data writes
_CHECKPOINT_SUFFIXES = ('.pth', '.pt', '.safetensors')
_SAVED_CONFIG = re.compile(rb'^launcher ?=.*^work_dir ?=', re.MULTILINE | re.DOTALL)


def is_run(source: object) -> bool:
    """Whether a command's argument names a folder, which is then taken for a work folder."""
    return isinstance(source, (str, Path)) and Path(source).expanduser().is_dir()


def is_remote(source: object) -> bool:
    """Whether a source of weights is a URL or `hf-hub:OWNER/NAME`."""
    return isinstance(source, str) and source.startswith(('hf-hub:', 'hf_hub:', 'http://', 'https://'))


def is_model_file(source: object) -> bool:
    """Whether a command's argument names a file of weights, which is then taken for a published model."""
    is_path = isinstance(source, (str, Path)) and not is_run(source)
    return is_remote(source) or (is_path and Path(str(source)).suffix.lower() in _CHECKPOINT_SUFFIXES)


def config_in(folder: Path) -> Path:
    """Returns the config that the run saved.

    Without a manifest that names it, it is the saved config most like the one that the latest checkpoint records.
    """
    manifest = Manifest.read(folder)
    saved = [path for path in sorted(folder.glob('*.py')) if _SAVED_CONFIG.search(path.read_bytes())]
    if not saved:
        raise InputError(f'{folder} is not the work folder of a run: it holds no saved config')
    candidates = [path for path in saved if path.name == manifest.config or len(saved) == 1]
    candidates = candidates or list(filter(is_output, saved))
    if len(candidates) == 1:
        return candidates[0]
    recorded = (read_meta(path).get('cfg') for path in manifest.checkpoints)
    if candidates and (text := next(filter(None, recorded), None)):
        return min(candidates, key=lambda path: _differing_words(path.read_text(errors='replace'), str(text)))
    raise InputError(f'{folder} holds several configs. Name one of {", ".join(map(str, saved))}')


def _differing_words(first: str, second: str) -> int:
    counts = Counter(re.findall(r'\w+', first))
    counts.subtract(re.findall(r'\w+', second))
    return sum(map(abs, counts.values()))


def checkpoint_in(folder: Path) -> Path:
    """Returns the run's best checkpoint, or its latest if it was never validated."""
    manifest = Manifest.read(folder)
    if not manifest.checkpoints:
        raise CheckpointError(f'There is no checkpoint in the folder {folder}')
    return (manifest.best or manifest.resumable)[0]


def checkpoint_for(config: object, checkpoint: str | Path | None) -> str | Path:
    """Returns the checkpoint that was given, or else the work folder's or the published model, given as config."""
    source = checkpoint or config
    if is_run(source):
        return checkpoint_in(Path(str(source)).expanduser())
    if not (checkpoint or is_model_file(config)):
        raise InputError('Give a checkpoint after the config, or a work folder or a published model in place of both')
    return checkpoint or str(config)
