"""Listing a data folder."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from functools import cached_property, lru_cache
from pathlib import Path

from ...errors import InputError
from ...utils.files import our_files
from .image_info import Pictures
from .names import IMAGE_WORDS, MASK_WORDS, folded, is_image, is_split_folder, split_of, words
from .pairing import Masks, find_masks

DEEPEST = 64  # folders within folders
_INDEX_FILES = {'train.json', 'val.json', 'test.json', 'all.json'}

_split_of_folders = lru_cache(maxsize=4096)(split_of)


def _is_log_folder(folder: Path) -> bool:
    """mmengine keeps each run's logs and pictures in a folder named after its time."""
    return bool(re.fullmatch(r'\d{8}_\d{6}', folder.name)) and (folder / f'{folder.name}.log').exists()


def _is_run_index(folder: Path) -> bool:
    """Returns whether this is the folder in which a run keeps its index of the annotations, which is not data.

    It is known by where it lies and what it holds, since a work folder may have no digests of its outputs.
    """
    if folder.name != 'data' or not {path.name for path in folder.glob('[!.]*')} <= _INDEX_FILES:
        return False
    return (folder.parent / 'last_checkpoint').exists() or any(map(_is_log_folder, folder.parent.iterdir()))


def list_files(root: Path) -> list[Path]:
    """Sorted paths relative to `root`. Follows links, but not in circles. Skips hidden files and our own outputs."""
    found = []

    def visit(folder: Path, above: frozenset[Path]) -> None:
        real = (root / folder).resolve()
        if real in above:
            return
        if len(above) > DEEPEST:
            raise InputError(f'{root / folder} lies more than {DEEPEST} folders deep')
        skipped = {'__MACOSX', 'work_dirs', *our_files(real)}
        try:
            entries = sorted(os.scandir(real), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f'Cannot list {root / folder}: {error.strerror}') from error
        for entry in entries:
            if entry.name.startswith('.') or entry.name in skipped:
                continue
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # a link may lead to itself
                found.append(folder / entry.name)
            elif not (_is_log_folder(real / entry.name) or _is_run_index(real / entry.name)):
                visit(folder / entry.name, above | {real})

    visit(Path(), frozenset())
    return found


class Folder:
    """A data folder's files, as paths from its `root`, and what has been read of its images."""

    def __init__(self, root: Path) -> None:
        self.root, self.files, self.pictures = root, list_files(root), Pictures(root)
        self.images = list(filter(is_image, self.files))
        self._by_suffix: dict[str, list[Path]] = defaultdict(list)
        for path in self.files:
            self._by_suffix[path.suffix.lower()].append(path)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        """The files that have one of these lower-case suffixes."""
        return [path for suffix in suffixes for path in self._by_suffix.get(suffix, [])]

    def named(self, *names: str) -> list[Path]:
        """The files that have one of these lower-case names: by the order of the names, and then the highest first."""
        files = self.with_suffix(*{Path(name).suffix for name in names})
        found = [path for path in files if folded(path.name) in names]
        return sorted(found, key=lambda path: (names.index(folded(path.name)), len(path.parts), path))

    @cached_property
    def wrappers(self) -> int:
        """How many folders hold all the images and say nothing, as the one that an archive unpacks to does."""
        shared = os.path.commonprefix(list({image.parts[:-1] for image in self.images}))
        roles = IMAGE_WORDS | MASK_WORDS
        says = [is_split_folder(name) or bool(words(name)) and set(words(name)) <= roles for name in shared]
        return says.index(True) if any(says) else len(says)

    def split_of(self, path: Path, with_name: bool = False) -> str | None:
        """The split that a file's folders name, or `with_name` also the file itself."""
        wrappers = self.wrappers if self.images and path.parts[: self.wrappers] == self._wrapper_names else 0
        return _split_of_folders(path.parts[wrappers : None if with_name else -1])

    @cached_property
    def _wrapper_names(self) -> tuple[str, ...]:
        return self.images[0].parts[: self.wrappers]

    @cached_property
    def masks(self) -> Masks:
        """The images that are labels of others."""
        return find_masks(self.images, self.wrappers)

    @cached_property
    def photos(self) -> list[Path]:
        """The images that are not masks."""
        masks = self.masks.files()
        return [image for image in self.images if image not in masks]
