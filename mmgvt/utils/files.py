"""The one rule for writing: replace only a file of ours, only with one of its kind, and never leave half of one.

Each output's digest and kind are kept in a hidden folder beside it. A file is ours only while it still has that digest,
so an output that the user has edited is theirs.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Iterable, Iterator, Sequence

from ..errors import InputError

# A kind is stored, and shown in messages. An output whose whole name the user chooses needs a kind of its own.
GENERAL = "a run's record, a prediction or a figure"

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


def kind_of(path: Path) -> str | None:
    """Returns the kind of an output: None if the file is not ours, and '' if its release recorded no kinds."""
    digests = _digests_of(path)
    if not digests.is_file() or not path.is_file() or path.is_symlink():
        return None
    records = (line.partition(' ') for line in digests.read_text().splitlines())
    return {digest: kind for digest, _, kind in records}.get(_digest(path))


def is_ours(path: Path) -> bool:
    """Whether we wrote this file, and nobody has changed it since."""
    return kind_of(path) is not None


def our_files(folder: Path) -> set[str]:
    """The names of the files directly in `folder` that are ours."""
    return {digests.stem for digests in (folder / _DIGESTS_FOLDER).glob('*') if is_ours(folder / digests.stem)}


def require_kind(path: Path, found: str | None, kind: str) -> None:
    """Raises if `path`, which holds an output of the kind `found`, would be replaced with one of another `kind`."""
    if found and found != kind:
        raise InputError(
            f'{path} holds {found}, and would be replaced with {kind}. '
            'It was left as it is: move it, or choose another place for the output.'
        )


def require_writable(paths: Iterable[Path], kind: str = GENERAL) -> None:
    """Raises if writing any of `paths` would replace somebody's file, or an output of another kind.

    Call it before the work, not after.
    """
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
def output(path: Path, kind: str = GENERAL) -> Iterator[Path]:
    """As `atomic`, but it replaces only a file of ours of the same kind, and records the new one as ours."""
    require_writable([path], kind)
    with atomic(path, path.suffix) as partial:  # libraries tell the format by the suffix
        yield partial
        require_writable([path], kind)  # the work may have taken hours
        digests = _digests_of(path)
        digests.parent.mkdir(exist_ok=True)
        with open(digests, 'a') as file:  # the old digest stays, in case we die before the file is replaced
            print(_digest(partial), kind, file=file)


def write_text(path: Path, text: str, kind: str = GENERAL) -> None:
    """Writes an output in UTF-8."""
    with output(path, kind) as partial:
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
    return next(name for name in names if not os.path.lexists(name) or kind_of(name) in ('', GENERAL))


def keep_copy(path: Path) -> None:
    """Copies a text output to a name beside it, such as report-earlier.html, before it is replaced."""
    if is_ours(path):
        text = path.read_bytes().decode()
        if not (copy := place_for(path.with_name(f'{path.stem}-earlier{path.suffix}'), text)).exists():
            write_text(copy, text)


def remove_output(path: Path) -> None:
    """Takes back an output, and its folder if nothing else is in it."""
    if is_ours(path):
        path.unlink()
        _digests_of(path).unlink()
        with suppress(OSError):  # not empty
            _digests_of(path).parent.rmdir()
            path.parent.rmdir()


def below_common_folder(images: Sequence[Path]) -> list[Path]:
    """Each image's path from the deepest folder that holds them all."""
    root = os.path.commonpath([image.parent for image in images])
    return [image.relative_to(root) for image in images]
