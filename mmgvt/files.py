"""The one rule for writing: never replace a file that we did not write, and never leave half of one.

Each output's digest is kept in a hidden folder beside it. A file is ours only while it still has that digest, so an
output that the user has edited is theirs.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Iterable, Iterator

from .errors import InputError

_DIGESTS_FOLDER = '.mmgvt-written'
_READ_SIZE = 1 << 20
_TAG_LENGTH = 8  # digits of a digest, in the name of a file that had to take another name


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, 'rb') as file:
        while piece := file.read(_READ_SIZE):
            digest.update(piece)
    return digest.hexdigest()


def _digests_of(path: Path) -> Path:
    return path.parent / _DIGESTS_FOLDER / f'{path.name}.sha256'


def is_ours(path: Path) -> bool:
    """Whether we wrote this file, and nobody has changed it since."""
    digests = _digests_of(path)
    if not digests.is_file() or not path.is_file() or path.is_symlink():
        return False
    return _digest(path) in digests.read_text().split()


def our_files(folder: Path) -> set[str]:
    """The names of the files directly in `folder` that are ours."""
    return {digests.stem for digests in (folder / _DIGESTS_FOLDER).glob('*') if is_ours(folder / digests.stem)}


def require_writable(paths: Iterable[Path]) -> None:
    """Raises if writing any of `paths` would replace somebody's file. Call it before the work, not after."""
    for path in paths:
        if os.path.lexists(path) and not is_ours(path):
            raise InputError(
                f'{path} exists, and mmgvt did not write it or it was changed since. '
                'It was left as it is: move it, or choose another place for the output.'
            )
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        if not nearest.is_dir():
            raise InputError(f'Cannot write {path}: {nearest} is a file, not a folder')


@contextmanager
def atomic(path: Path, suffix: str = '') -> Iterator[Path]:
    """Yields a scratch path that ends in `suffix`. It replaces `path` once it is whole and on the disk.

    It asks nothing about the file that is there. Outputs go through `output`.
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
def output(path: Path) -> Iterator[Path]:
    """As `atomic`, but it replaces only a file of ours, and records the new one as ours."""
    require_writable([path])
    with atomic(path, path.suffix) as partial:  # libraries tell the format by the suffix
        yield partial
        require_writable([path])  # the work may have taken hours
        digests = _digests_of(path)
        digests.parent.mkdir(exist_ok=True)
        with open(digests, 'a') as file:  # the old digest stays, in case we die before the file is replaced
            print(_digest(partial), file=file)


def write_text(path: Path, text: str) -> None:
    """Writes an output in UTF-8."""
    with output(path) as partial:
        partial.write_bytes(text.encode())


def place_for(path: Path, text: str) -> Path:
    """Where `text` can go without replacing anything: `path` if it is free or holds that text, else a name beside."""
    content = text.encode()
    if not os.path.lexists(path) or (path.is_file() and path.read_bytes() == content):
        return path
    tag = hashlib.sha256(content).hexdigest()[:_TAG_LENGTH]
    return place_for(path.with_name(f'{path.stem}-{tag}{path.suffix}'), text)


def own_place(path: Path) -> Path:
    """For an output that is rewritten: `path`, or if somebody's file is there, the first numbered name that is not."""
    names = chain([path], (path.with_name(f'{path.stem}-{number}{path.suffix}') for number in count(2)))
    return next(name for name in names if not os.path.lexists(name) or is_ours(name))


def remove_output(path: Path) -> None:
    """Takes back an output, and its folder if nothing else is in it."""
    if is_ours(path):
        path.unlink()
        _digests_of(path).unlink()
        with suppress(OSError):  # not empty
            _digests_of(path).parent.rmdir()
            path.parent.rmdir()
