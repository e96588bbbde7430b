"""Listing a data folder."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Sequence

from ...errors import InputError
from ...utils.files import outputs_in
from .image_info import ImageInfoCache
from .names import IMAGE_WORDS, MASK_WORDS, folded, is_image, is_split_folder, split_of, words
from .pairing import Masks, find_masks

DEEPEST = 64  # folders within folders
_INDEX_FILES = {'train.json', 'val.json', 'test.json', 'all.json'}

_split_of_folders = lru_cache(maxsize=4096)(split_of)


def _is_log_folder(folder: Path) -> bool:
    """Returns whether this is the folder, named after its time, in which mmengine keeps a run's logs and images."""
    return bool(re.fullmatch(r'\d{8}_\d{6}', folder.name)) and (folder / f'{folder.name}.log').exists()


def _is_run_index(folder: Path) -> bool:
    """Returns whether this is the folder in which a run keeps its index of the annotations, which is not data.

    It is known by where it lies and what it holds, since a work folder may have no digests of its outputs.
    """
    if folder.name != 'data' or not {path.name for path in folder.glob('[!.]*')} <= _INDEX_FILES:
        return False
    return (folder.parent / 'last_checkpoint').exists() or any(map(_is_log_folder, folder.parent.iterdir()))


def list_files(root: Path) -> list[Path]:
    """Returns the sorted relative paths below `root`, following links, without hidden files and mmgvt's outputs."""
    found = []

    def visit(folder: Path, above: frozenset[Path]) -> None:
        real = (root / folder).resolve()
        if real in above:
            return
        if len(above) > DEEPEST:
            raise InputError(f'{root / folder} lies more than {DEEPEST} folders deep')
        skipped = {'__MACOSX', 'work_dirs', *outputs_in(real)}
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
    """A data folder's files, as paths from its `root`, and a cache of its images' properties."""

    def __init__(
        self, location: str | Path, images: str | Sequence[str] | None = None, labels: str | Sequence[str] | None = None
    ) -> None:
        if not (root := Path(location).expanduser().absolute()).is_dir():
            raise InputError(f'There is no data folder at {location}')
        self.root, self.files, self.image_infos = root, list_files(root), ImageInfoCache(root)
        given = [x for each in (images, labels) for x in ([each] if isinstance(each, str) else each or ())]
        if images and labels:
            chosen = {path.relative_to(root) for pattern in given for path in root.glob(pattern)}
            self.files = [x for x in self.files if len(x.parts) == 1 or not chosen.isdisjoint((x, *x.parents))]
        self.images = list(filter(is_image, self.files))
        self._by_suffix: dict[str, list[Path]] = defaultdict(list)
        for path in self.files:
            self._by_suffix[path.suffix.lower()].append(path)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        """Returns the files that have one of these lower-case suffixes."""
        return [path for suffix in suffixes for path in self._by_suffix.get(suffix, [])]

    def named(self, *names: str) -> list[Path]:
        """Returns the files that have one of these lower-case names, in the names' order and then shallowest first."""
        files = self.with_suffix(*{Path(name).suffix for name in names})
        found = [path for path in files if folded(path.name) in names]
        return sorted(found, key=lambda path: (names.index(folded(path.name)), len(path.parts), path))

    @cached_property
    def wrapper_depth(self) -> int:
        """The number of leading folders that hold all the images and mean nothing, as an unpacked archive's does."""
        shared = os.path.commonprefix(list({image.parts[:-1] for image in self.images}))
        roles = IMAGE_WORDS | MASK_WORDS
        says = [is_split_folder(name) or bool(words(name)) and set(words(name)) <= roles for name in shared]
        return says.index(True) if any(says) else len(says)

    def split_of(self, path: Path, with_name: bool = False) -> str | None:
        """Returns the split that a file's folders name. `with_name` lets the file's name count too."""
        depth = self.wrapper_depth
        is_wrapped = self.images and path.parts[:depth] == self.images[0].parts[:depth]
        return _split_of_folders(path.parts[depth if is_wrapped else 0 : None if with_name else -1])

    @cached_property
    def masks(self) -> Masks:
        return find_masks(self.images, self.wrapper_depth)

    @cached_property
    def photos(self) -> list[Path]:
        masks = self.masks.files()
        return [image for image in self.images if image not in masks]
