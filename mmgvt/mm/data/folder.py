"""Listing a data folder, and reading the conventions in its names."""

from __future__ import annotations

import os
import re
import unicodedata
from pathlib import Path
from typing import Iterable

IMAGE_SUFFIXES = ('.jpg', '.jpeg', '.jfif', '.png', '.bmp', '.tif', '.tiff', '.webp', '.ppm', '.pgm', '.npy')
_SPLIT_WORDS = {
    **dict.fromkeys(('train', 'training'), 'train'),
    **dict.fromkeys(('val', 'valid', 'validation'), 'val'),
    **dict.fromkeys(('test', 'testing'), 'test'),
}


def folded(name: str) -> str:
    """Equal for names that differ only as Windows, macOS and Linux spell them."""
    return unicodedata.normalize('NFC', name).strip().casefold()


def words(name: str) -> list[str]:
    return re.findall('(?:train|val|test)(?=annot)|[a-z]+', name.lower())  # SegNet's CamVid has `valannot`


def split_of(parts: Iterable[str]) -> str | None:
    """'train', 'val' or 'test', by the first name that says so, such as `val2017` or `instances_train.json`."""
    return next((_SPLIT_WORDS[word] for part in parts for word in words(part) if word in _SPLIT_WORDS), None)


def is_split_folder(name: str) -> bool:
    return len(words(name)) == 1 and split_of([name]) is not None


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def list_files(root: Path) -> list[Path]:
    """Sorted paths relative to `root`. Follows links, but not in circles, and skips hidden files."""
    found = []

    def visit(folder: Path, above: frozenset[str]) -> None:
        real = os.path.realpath(root / folder)
        if real in above:
            return
        for entry in sorted(os.scandir(real), key=lambda entry: entry.name):
            if entry.name.startswith('.') or entry.name in ('__MACOSX', 'work_dirs'):
                continue
            if entry.is_dir():
                visit(folder / entry.name, above | {real})
            else:
                found.append(folder / entry.name)

    visit(Path(), frozenset())
    return found
