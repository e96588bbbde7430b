"""Writes output files safely: never over a user's file or an output of another kind, and never half of a file.

Each output's digest and kind are recorded in a hidden folder beside it. A file counts as an output only while it still
has that digest, so an output that the user has edited becomes the user's file.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Iterable, Iterator, Sequence

from ..errors import InputError

# A kind is stored, and shown in messages. An output whose whole name the user chooses needs a separate kind.
GENERAL = "a run's record, a prediction or a figure"

_DIGESTS_FOLDER = '.mmgvt-written'
_READ_SIZE = 1 << 20
_TAG_LENGTH = 8  # digits of the digest that is appended to a name which is taken


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, 'rb') as file:
        while chunk := file.read(_READ_SIZE):
            digest.update(chunk)
    return digest.hexdigest()


def _record_path(path: Path) -> Path:
    return path.parent / _DIGESTS_FOLDER / f'{path.name}.sha256'


def kind_of(path: Path) -> str | None:
    """Returns the kind of an output: '' if its release recorded no kinds, and None if the file is no output."""
    record = _record_path(path)
    if not record.is_file() or not path.is_file() or path.is_symlink():
        return None
    records = (line.partition(' ') for line in record.read_text().splitlines())
    return {digest: kind for digest, _, kind in records}.get(_digest(path))


def is_output(path: Path) -> bool:
    """Returns whether mmgvt wrote this file, and nobody has changed it since."""
    return kind_of(path) is not None


def outputs_in(folder: Path) -> set[str]:
    """Returns the names of the outputs that lie directly in `folder`."""
    return {record.stem for record in (folder / _DIGESTS_FOLDER).glob('*') if is_output(folder / record.stem)}


def require_kind(path: Path, found: str | None, kind: str) -> None:
    """Raises if `path`, which holds an output of the kind `found`, would be replaced with one of another `kind`."""
    if found and found != kind:
        raise InputError(
            f'{path} holds {found}, and would be replaced with {kind}. '
            'It was left as it is: move it, or choose another place for the output.'
        )


def require_writable(paths: Iterable[Path], kind: str = GENERAL) -> None:
    """Raises if writing `paths` would replace a user's file or another kind of output. Call it before the work."""
    for path in paths:
        found = kind_of(path)
        if os.path.lexists(path) and found is None:
            raise InputError(
                f'{path} exists, and mmgvt did not write it or it was changed since. '
                'It was left as it is: move it, or choose another place for the output.'
            )
        require_kind(path, found, kind)
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        if not nearest.is_dir():
            raise InputError(f'Cannot write {path}: {nearest} is a file, not a folder')


@contextmanager
def atomic(path: Path, suffix: str = '') -> Iterator[Path]:
    """Yields a temporary path that ends in `suffix`, and moves that file to `path` once it is whole and on the disk.

    It replaces any file at `path`. To write an output, use `output`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f'.{path.name}.partial{suffix}')
    try:
        yield partial
        with open(partial, 'r+b') as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def output(path: Path, kind: str = GENERAL) -> Iterator[Path]:
    """Works as `atomic` does, but replaces only an output of the same kind, and records the new file as one."""
    require_writable([path], kind)
    with atomic(path, path.suffix) as partial:  # libraries tell the format by the suffix
        yield partial
        require_writable([path], kind)  # the work may have taken hours
        record = _record_path(path)
        record.parent.mkdir(exist_ok=True)
        with open(record, 'a') as file:  # the old digest stays, in case the process dies before the file is replaced
            print(_digest(partial), kind, file=file)


def write_text(path: Path, text: str, kind: str = GENERAL) -> None:
    """Writes an output in UTF-8."""
    with output(path, kind) as partial:
        partial.write_bytes(text.encode())


def free_path_for(path: Path, text: str) -> Path:
    """Returns `path` if it is free or already holds `text`, and otherwise a name beside it that ends in a digest."""
    content = text.encode()
    if not os.path.lexists(path) or (path.is_file() and path.read_bytes() == content):
        return path
    tag = hashlib.sha256(content).hexdigest()[:_TAG_LENGTH]
    return free_path_for(path.with_name(f'{path.stem}-{tag}{path.suffix}'), text)


def rewritable_path(path: Path) -> Path:
    """Returns the first of `path`, NAME-2, NAME-3... that is free, or holds a general output that may be rewritten."""
    names = chain([path], (path.with_name(f'{path.stem}-{number}{path.suffix}') for number in count(2)))
    return next(name for name in names if not os.path.lexists(name) or kind_of(name) in ('', GENERAL))


def keep_copy(path: Path) -> None:
    """Copies a text output to a name beside it, such as report-earlier.html, before it is replaced."""
    if is_output(path):
        text = path.read_bytes().decode()
        if not (copy := free_path_for(path.with_name(f'{path.stem}-earlier{path.suffix}'), text)).exists():
            write_text(copy, text)


def remove_output(path: Path) -> None:
    """Deletes an output, and its folder if nothing else is in it."""
    if is_output(path):
        path.unlink()
        _record_path(path).unlink()
        with suppress(OSError):  # not empty
            _record_path(path).parent.rmdir()
            path.parent.rmdir()


def relative_to_common_folder(images: Sequence[Path]) -> list[Path]:
    """Returns each image's path relative to the deepest folder that holds them all."""
    root = os.path.commonpath([image.parent for image in images])
    return [image.relative_to(root) for image in images]
