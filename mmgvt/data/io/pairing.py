"""Pairing images with the masks or label files that share their names."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Callable, Dict, Hashable, List, Optional, Sequence

from .appearance import by_folder_and_type
from .names import IMAGE_WORDS, MASK_WORDS, folded, is_split_folder, stem_of

_ENDINGS = r'masks?|labels?|seg|segmentation|gt|instances?|inst|gt(?:fine|coarse)_[a-z]+'
MASK_ENDING, _ENDING_APART = re.compile(rf'[_.-]({_ENDINGS})$'), re.compile(rf'[_.-]({_ENDINGS}|l)$')
_CITYSCAPES_ENDING = '_leftimg8bit'
_MAX_CUT = 4  # words and numbers at either end of a name
_MAX_NAMESAKES = 64  # that are compared with one label file

Pairs = Dict[Path, List[Path]]  # each label file's images: none if it is missing, and several if it is in doubt
SplitOf = Callable[[Path], Optional[str]]


def _stem(path: Path) -> str:
    return stem_of(path.name).replace(_CITYSCAPES_ENDING, '')


def _stems(file: Path) -> list[str]:
    """Returns the names that a label file's image may have: its own, or that without an ending such as _mask."""
    stem = _stem(file)
    return [stem, stem[: found.start()]] if (found := _ENDING_APART.search(stem)) else [stem]


def _cores(group: Sequence[Path]) -> list[list[tuple[str, ...]]]:
    """Returns the files' names in each way of cutting off a start and an end that all share, the smallest cut first."""
    names = [tuple(re.findall(r'\d+|[^\W\d_]+', _stem(file))) for file in group]
    cuts = []
    for ends in names, [name[::-1] for name in names]:
        shared = os.path.commonprefix(ends)[:_MAX_CUT]
        is_number = [len(group) == 1 and word.isdecimal() for word in shared]  # one file shares all with itself
        cuts.append(range(1 + [*is_number, True].index(True)))
    both = sorted(((start, end) for start in cuts[0] for end in cuts[1]), key=sum)
    return [[name[start : len(name) - end] for name in names] for start, end in both]


def _folder_words(folders: tuple[str, ...]) -> list[str]:
    found = (word for name in folders for word in re.findall(r'[^\W_]+', folded(name)))
    return [word for word in found if not (word in IMAGE_WORDS or word in MASK_WORDS or is_split_folder(word))]


class _Pairing:
    """Finds a label file's image by its name, and by its place: the words that the folders of both have in common."""

    def __init__(self, images: Sequence[Path], files: Sequence[Path], split_of: SplitOf) -> None:
        self.images, self.split_of = images, split_of
        sides = [{path.parts[:-1]: path for path in side} for side in (images, files)]
        said = {key: (split_of(path), *_folder_words(key)) for side in sides for key, path in side.items()}
        shared = set.intersection(*({word for key in side for word in said[key] if word} for side in sides))
        self.places = {key: tuple(dict.fromkeys(x for x in each if x in shared)) for key, each in said.items()}
        self.by_key: dict[Hashable, list[Path]] = defaultdict(list)
        for image in images:
            self._add(image, _stem(image))

    def _add(self, image: Path, name: Hashable) -> None:
        for key in (*self._keys(image, name), name):
            self.by_key[key].append(image)

    def _keys(self, path: Path, name: Hashable) -> tuple[Hashable, Hashable]:
        return (0, path.parts[:-1], name), (1, self.places[path.parts[:-1]], name)

    def _in_split(self, file: Path, images: Sequence[Path]) -> list[Path]:
        split = self.split_of(file)
        return [image for image in images[:_MAX_NAMESAKES] if not split or self.split_of(image) in (None, split)]

    def in_place(self, file: Path, names: Sequence[Hashable]) -> list[Path]:
        """Returns the images of one of these names that lie beside a file, or else in the matching folder."""
        found = (self._in_split(file, self.by_key.get(key, ())) for name in names for key in self._keys(file, name))
        return next(filter(None, found), [])

    def anywhere(self, file: Path, names: Sequence[Hashable], taken: set[tuple[str, ...]]) -> list[Path]:
        """Returns the images of one of these names whose place is most like a file's, but none in `taken` folders."""
        found = (self._in_split(file, self.by_key.get(name, ())) for name in names)
        images = next(filter(None, found), [])
        shared = [len(set(self.places[file.parts[:-1]]) & set(self.places[image.parts[:-1]])) for image in images]
        return [x for x, count in zip(images, shared) if count == max(shared) and x.parts[:-1] not in taken]

    @cached_property
    def are_names_unique(self) -> bool:
        return len(set(map(_stem, self.images))) == len(self.images)

    def add_cores(self) -> None:
        """Lets images be found by their names without what all in their folder start or end with."""
        for group in by_folder_and_type(self.images):
            for image, *cores in zip(group, *_cores(group)):
                for core in set(filter(None, cores)):
                    self._add(image, core)


def pair_by_name(images: Sequence[Path], files: Sequence[Path], split_of: SplitOf, is_loose: bool = False) -> Pairs:
    """Returns each label file's images. A missing image is not replaced by a namesake from another folder.

    With `is_loose`, the files are known to label these images. What all the names of a folder start or end with is
    then no part of a name, so mask_1 labels img_1; and if no two images share a name, folders do not matter.
    """
    if not (images and files):
        return {file: [] for file in files}
    pairing = _Pairing(images, files, split_of)
    pairs = {file: pairing.in_place(file, _stems(file)) for file in files}
    taken = {image.parts[:-1] for found in pairs.values() for image in found}

    def unpaired_folders() -> list[list[Path]]:
        return [group for group in by_folder_and_type(files) if not any(pairs[file] for file in group)]

    for group in unpaired_folders():
        pairs.update({file: pairing.anywhere(file, _stems(file), taken) for file in group})
    if is_loose and pairing.are_names_unique:
        for file in (file for file in files if not pairs[file]):
            pairs[file] = next(filter(None, map(pairing.by_key.get, _stems(file))), [])
    if is_loose and (groups := unpaired_folders()):
        pairing.add_cores()
        by_all = [dict(zip(files, names)) for names in _cores(files)]  # for a folder of too few files to tell
        examples: dict[str, list[Path]] = {}  # of each type, two files whose names were cut with success
        for group in sorted(groups, key=len, reverse=True):
            suffix = group[0].suffix.lower()
            alike = [names[: len(group)] for names in _cores([*group, *examples[suffix]])] if suffix in examples else []
            for names in (*_cores(group), *([each[file] for file in group] for each in by_all), *alike):
                found = [pairing.in_place(x, [y]) or pairing.anywhere(x, [y], taken) for x, y in zip(group, names)]
                if 2 * sum(map(bool, found)) > len(group):
                    pairs.update(zip(group, found))
                    examples.setdefault(suffix, [group[0], group[-1]])
                    break
    return pairs
