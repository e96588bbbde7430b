"""The splits that a folder's names and list files give."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Callable, Iterable, Mapping

from ..findings import Defect
from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.image_finder import AMBIGUOUS, ImageFinder
from ..io.names import TEST, TRAIN, VAL, folded, is_split_folder, split_of, stem_of, words
from ..io.text import read_lines

_LIST_WORDS = {'list', 'files', 'ids', 'split', 'images', 'set'}  # as in train_list.txt
_IMAGE_THEN_MORE = re.compile(r'(.+?\.(?:jpe?g|png|bmp|tiff?|webp))[\s,;].*', re.IGNORECASE)  # a label, or a mask


def _is_list(path: Path) -> bool:
    name_words = [word for word in words(path.stem) if word not in _LIST_WORDS]
    return len(name_words) == 1 and is_split_folder(name_words[0]) and not re.search(r'[_-]\d+$', path.stem)


def find_list_files(folder: Folder, image_set: str = 'Main') -> list[Path]:
    """Returns the list files, such as val.txt. Of the folders in VOC's ImageSets, `image_set` is preferred."""
    lists = list(filter(_is_list, folder.with_suffix('.txt')))
    if lists:
        stems = {stem_of(image.name) for image in folder.images}  # train.txt may be the labels of train.jpg
        lists = [path for path in lists if stem_of(path.name) not in stems]
    sets = {path: folded(path.parent.name) for path in lists if 'imagesets' in map(folded, path.parts[:-2])}
    chosen = next((name for name in (folded(image_set), 'main', 'segmentation') if name in sets.values()), None)
    return [path for path in lists if sets.get(path, chosen) == chosen]


def images_listed_in(path: Path, split: str, folder: Folder, find: ImageFinder, index: DatasetIndex) -> list[Path]:
    """Returns the images that a list file names, one on each line, with or without their folders and suffixes."""
    lines = []
    with index.reading(path) as full_path:
        lines = read_lines(full_path)
    names = [(match[1] if (match := _IMAGE_THEN_MORE.fullmatch(line)) else line).strip('"') for line in lines]
    found = find(names, path, split)
    for defect in (entry for entry in found if isinstance(entry, Defect)):
        if split != TEST and defect.what == AMBIGUOUS:
            index.add_defect(defect, path)
        else:
            index.note('Lines of list files name no image that is here', path, defect.detail)
    return [entry for entry in found if isinstance(entry, Path)]


def listed_splits(folder: Folder, index: DatasetIndex, image_set: str = 'Main') -> dict[Path, str]:
    """Returns the split of each image that a list file names. An image in two lists is not trained on."""
    lists = {path: split_of([path.stem]) or TRAIN for path in find_list_files(folder, image_set)}
    find, listed = ImageFinder(folder), {}
    for split in TRAIN, TEST, VAL:
        paths = [path for path in lists if lists[path] == split]
        for path in [path for path in paths if 'trainval' not in words(path.stem)] or paths:
            listed.update(dict.fromkeys(images_listed_in(path, split, folder, find, index), split))
    return listed


def assign_unknown_splits(named: Mapping[Path, str | None], index: DatasetIndex) -> dict[Path, str]:
    """Decides on the files of no known split: they are left out if there is a training split, and else form it."""
    has_training = TRAIN in named.values()
    for path in (path for path, split in named.items() if split is None and has_training):
        remedy = 'To use them, move them into a split or add them to its list.'
        index.note('Files belong to no known split, and are left out', path, remedy=remedy)
    splits = {path: split or TRAIN for path, split in named.items() if split or not has_training}
    index.test_files.update(path for path, split in splits.items() if split == TEST)
    return splits


def given_splits(
    images: Iterable[Path],
    folder: Folder,
    index: DatasetIndex,
    listed: Mapping[Path, str] | None = None,
    by_name: Callable[[Path], str | None] | None = None,
) -> dict[Path, str]:
    """Returns each image's split: by the list files, or where a split has no list, by the names of its folders."""
    listed = listed_splits(folder, index) if listed is None else listed
    have_lists, by_name = set(listed.values()), by_name or folder.split_of
    named = {image: listed.get(image) or (None if by_name(image) in have_lists else by_name(image)) for image in images}
    return assign_unknown_splits(named, index)
