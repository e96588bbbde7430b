"""Listing a data folder."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Sequence

from ...errors import InputError
from ...utils.files import outputs_in
from .appearance import PHOTO, by_folder_and_type, read_appearances
from .contents import READ, Contents, read_contents
from .image_info import ImageInfoCache
from .masks import Masks, find_named_masks, find_suspected_masks, sort_masks
from .names import IMAGE_WORDS, MASK_WORDS, folded, is_image, is_split_folder, split_of, words
from .outlines import find_outlining_masks
from .pairing import Pairs, pair_by_name
from .patterns import Given, Patterns

DEEPEST = 64  # folders within folders
_INDEX_FILES = {'train.json', 'val.json', 'test.json', 'all.json'}


@lru_cache(maxsize=4096)
def _split_below(wrapper: tuple[str, ...], parts: tuple[str, ...]) -> str | None:
    return split_of(parts[len(os.path.commonprefix([wrapper, parts])) :])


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


def list_files(root: Path, passed_over: list[Path] | None = None) -> list[Path]:
    """Returns the sorted relative paths below `root`, following links, without hidden files and mmgvt's outputs.

    The files and folders that it leaves out are added to `passed_over`.
    """
    found, passed_over = [], [] if passed_over is None else passed_over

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
                passed_over.append(folder / entry.name)
            elif not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # a link may lead to itself
                found.append(folder / entry.name)
            elif _is_log_folder(real / entry.name) or _is_run_index(real / entry.name):
                passed_over.append(folder / entry.name)
            else:
                visit(folder / entry.name, above | {real})

    visit(Path(), frozenset())
    return found


class Folder:
    """A data folder's files, as paths from its `root`, and a cache of its images' properties.

    Args:
        location: The folder.
        images: The patterns of --images.
        labels: The patterns of --labels.
        labels_are_masks: Whether the image files under --labels are masks; by default, if no other labels are there.
    """

    def __init__(
        self, location: str | Path, images: Given = None, labels: Given = None, labels_are_masks: bool | None = None
    ) -> None:
        if not (root := Path(location).expanduser().absolute()).is_dir():
            raise InputError(f'There is no data folder at {location}')
        self.skipped: list[Path] = []
        self.root, self.files, self.image_infos = root, list_files(root, self.skipped), ImageInfoCache(root)
        self.images = list(filter(is_image, self.files))  # photos and masks, whatever the flags say
        self.given_images, self.given_labels = Patterns(images, root), Patterns(labels, root)
        self.given_images.require_matches('--images', self.images)
        self.given_labels.require_matches('--labels', self.files)
        self._labels_are_masks = labels_are_masks
        self.outside = {x for x in self.images if self.given_images and self.given_images.depth(x) < 0}

    @cached_property
    def _by_suffix(self) -> dict[str, list[Path]]:
        """The files that may be lists, by suffix. Those in folders of which the flags chose nothing are left out."""
        others, given = [x for x in self.files if not is_image(x)], self.given_labels
        if given or self.given_images:
            labels = [file for files in self.contents.labels.values() for file in files]
            chosen = {*self.photos, *self.masks.files(), *(x for x in labels if not given or given.depth(x) >= 0)}
            homes = {folder for file in chosen for folder in file.parents}
            foreign = {folder for file in {*self.images, *labels} - chosen for folder in file.parents} - homes
            others = [x for x in others if given.depth(x) >= 0 or foreign.isdisjoint(x.parents)]
        by_suffix = defaultdict(list)
        for path in others:
            by_suffix[path.suffix.lower()].append(path)
        return by_suffix

    def with_suffix(self, *suffixes: str) -> list[Path]:
        """Returns the files, other than images, that have one of these lower-case suffixes."""
        return [path for suffix in suffixes for path in self._by_suffix.get(suffix, [])]

    def named(self, *names: str) -> list[Path]:
        """Returns the files that have one of these lower-case names, in the names' order and then shallowest first."""
        files = self.with_suffix(*{Path(name).suffix for name in names})
        found = [path for path in files if folded(path.name) in names]
        return sorted(found, key=lambda path: (names.index(folded(path.name)), len(path.parts), path))

    @cached_property
    def data_folders(self) -> set[tuple[str, ...]]:
        """The folders that have images or labels in or below them."""
        homes = {file.parts[:-1] for files in (self.images, *self.contents.labels.values()) for file in files}
        return {home[:depth] for home in homes for depth in range(len(home) + 1)}

    @cached_property
    def _wrapper(self) -> tuple[str, ...]:
        folders = {image.parts[:-1] for image in self.images if image not in self.outside}
        shared = tuple(os.path.commonprefix(list(folders)))
        holds_splits = len({split_of(parts[len(shared) :]) for parts in folders} - {None}) > 1
        roles = IMAGE_WORDS | MASK_WORDS
        says = [is_split_folder(name) or bool(words(name)) and set(words(name)) <= roles for name in shared]
        return shared[: says.index(True)] if any(says) and not holds_splits else shared

    @property
    def wrapper_depth(self) -> int:
        """The number of leading folders that hold all the images and mean nothing, as an unpacked archive's does."""
        return len(self._wrapper)

    def split_of(self, path: Path, with_name: bool = False) -> str | None:
        """Returns the split that a file's folders name. `with_name` lets the file's name count too."""
        return _split_below(self._wrapper, path.parts if with_name else path.parts[:-1])

    def pair(self, images: Sequence[Path], files: Sequence[Path], are_labels: bool = True) -> Pairs:
        """Returns each label file's images. Names may differ more if --labels has said that these are labels."""
        inside = [image for image in images if image not in self.outside]
        pairs = pair_by_name(inside, files, self.split_of, are_labels and bool(self.given_labels))
        if self.outside:
            lost = [file for file in files if not pairs[file]]
            pairs.update(pair_by_name([x for x in images if x in self.outside], lost, self.split_of))
        return pairs

    def pair_loosely(self, images: Sequence[Path], files: Sequence[Path]) -> Pairs:
        """Returns the images that each file would label, if --labels named it."""
        pairs = pair_by_name(images, files, self.split_of, is_loose=True)
        lost = [file for group in by_folder_and_type(files) if not any(map(pairs.get, group)) for file in group]
        if len(lost) < len(files):  # they may fit once the other labels are out of the way
            pairs.update(pair_by_name(images, lost, self.split_of, is_loose=True))
        return pairs

    @cached_property
    def contents(self) -> Contents:
        return read_contents(self.root, [x for x in self.files if not is_image(x)], self.images, self.pair_loosely)

    def label_files(self, format_name: str) -> list[Path]:
        """Returns the label files of a format, without those outside --labels."""
        files = self.contents.labels[format_name]
        return [file for file in files if self.given_labels.depth(file) >= 0] if self.given_labels else files

    @cached_property
    def _looks(self) -> dict[Path, str]:
        return read_appearances(self.root, self.images)

    def _given_masks(self) -> list[Path]:
        """Returns the image files that --labels says are masks. Where both flags match, the longer match decides."""
        are_masks = self._labels_are_masks
        if not self.given_labels or not (are_masks or are_masks is None and not any(map(self.label_files, READ))):
            return []
        found = [x for x in self.images if self.given_labels.depth(x) >= max(0, self.given_images.depth(x))]
        return found if set(self.images) - self.outside - set(found) else []  # or both lie in the same folders

    @cached_property
    def _mask_pairs(self) -> tuple[Pairs, set[Path]]:
        """The masks to read, each with its images; and all masks, with those outside --labels."""
        given = self._given_masks()
        chosen = set(given)
        if given and self.given_images:
            return self.pair(sorted(set(self.images) - chosen), given), chosen
        named = find_named_masks(self.images, self.wrapper_depth, self._looks, partial(self.pair, are_labels=False))
        if given:  # a photo that is named as a mask of one of these is a photo
            others = {
                mask for mask, images in named.items() if self._looks[mask] != PHOTO or not chosen.issuperset(images)
            }
            return self.pair(sorted(set(self.images) - chosen - others), given), {*given, *others}
        return {x: y for x, y in named.items() if not self.given_labels or self.given_labels.depth(x) >= 0}, set(named)

    @cached_property
    def masks(self) -> Masks:
        """The masks, by their names or by --labels, without those of images outside --images."""
        pairs = {mask: found for mask, found in self._mask_pairs[0].items() if self.outside.isdisjoint(found)}
        return sort_masks(pairs, self.wrapper_depth)

    @cached_property
    def all_photos(self) -> list[Path]:
        """The images that are no masks, with those outside --images."""
        return [image for image in self.images if image not in self._mask_pairs[1]]

    @cached_property
    def photos(self) -> list[Path]:
        """The images that are no masks."""
        return [image for image in self.all_photos if image not in self.outside]

    @cached_property
    def suspected_masks(self) -> list[Path]:
        """The images that look like masks, though no name and no flag says so."""
        if PHOTO not in self._looks.values():
            return find_outlining_masks(self.root, self.all_photos, self._looks)
        return find_suspected_masks(self.all_photos, self._looks, self.pair_loosely)
