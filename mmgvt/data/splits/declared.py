"""The splits that a folder's names and list files give."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Callable, Iterable, Mapping

from ..findings import Defect
from ..index import LIST, DatasetIndex
from ..io.folder import Folder
from ..io.image_finder import AMBIGUOUS, ImageFinder
from ..io.names import TEST, TRAIN, VAL, folded, is_split_list, split_of, words
from ..io.text import read_lines

_IMAGE_THEN_MORE = re.compile(r'(.+?\.(?:jpe?g|png|bmp|tiff?|webp))[\s,;].*', re.IGNORECASE)  # a label, or a mask


def find_list_files(folder: Folder, image_set: str = 'Main') -> list[Path]:
    """Returns the list files, such as val.txt. Of the folders in VOC's ImageSets, `image_set` is preferred."""
    lists = [path for path in folder.with_suffix('.txt') if is_split_list(path) and path in folder.contents.lists]
    sets = {path: folded(path.parent.name) for path in lists if 'imagesets' in map(folded, path.parts[:-2])}
    chosen = next((name for name in (folded(image_set), 'main', 'segmentation') if name in sets.values()), None)
    return [path for path in lists if sets.get(path, chosen) == chosen]


def images_listed_in(path: Path, split: str, folder: Folder, find: ImageFinder, index: DatasetIndex) -> list[Path]:
    """Returns the images that a list file names, one on each line, with or without their folders and suffixes."""
    lines = []
    index.assign(LIST, [path])
    with index.reading(path) as full_path:
        lines = read_lines(full_path)
    names = [(match[1] if (match := _IMAGE_THEN_MORE.fullmatch(line)) else line).strip('"') for line in lines]
    found = find(names, path, split)
    for defect in (entry for entry in found if isinstance(entry, Defect)):
        if split != TEST and defect.what == AMBIGUOUS:
            index.doubt(defect.what, path, defect.detail, defect.remedy)
        else:
            index.note('Lines of list files name no image that is here', path, defect.detail)
    images = [entry for entry in found if isinstance(entry, Path)]
    if names and not images and split != TRAIN:
        index.unmatched_lists.add(path)
    return images


def held_out_by_place(list_file: Path, images: Iterable[Path], folder: Folder) -> dict[Path, str]:
    """Returns the split of the images of an export that lies whole in val/ or test/, beside a folder for training.

    Such an export's own list calls them training images.
    """
    home = folder.split_of(list_file)
    if home in (None, TRAIN) or TRAIN not in map(folder.split_of, folder.all_photos):
        return {}
    return {image: str(home) for image in images if folder.split_of(image) == home}


def listed_splits(folder: Folder, index: DatasetIndex, image_set: str = 'Main') -> dict[Path, str]:
    """Returns the split of each image that a list file names. An image in two lists is not trained on."""
    lists = {path: split_of([path.stem]) or TRAIN for path in find_list_files(folder, image_set)}
    find, listed = ImageFinder(folder), {}
    for split in TRAIN, TEST, VAL:
        paths = [path for path in lists if lists[path] == split]
        for path in [path for path in paths if 'trainval' not in words(path.stem)] or paths:
            images = images_listed_in(path, split, folder, find, index)
            listed.update(dict.fromkeys(images, split))
            listed.update(held_out_by_place(path, images, folder) if split == TRAIN else {})
    return listed


def leave_out_unsplit(path: Path, index: DatasetIndex) -> None:
    """Records that a file is left out since it belongs to no split."""
    index.assign('in no split', [path])
    remedy = 'To use them, move them into a split or add them to its list.'
    index.note('Files belong to no known split, and are left out', path, remedy=remedy)


def assign_unknown_splits(named: Mapping[Path, str | None], index: DatasetIndex, are_chosen: bool) -> dict[Path, str]:
    """Decides on the labelled files of no known split. If there is no training split, they form it.

    Beside a training split they are in doubt, unless flags say that they `are_chosen`. If all files are of other
    splits, they are read as training files would be, and `index.read_as_training` keeps their splits.
    """
    if not {TRAIN, None} & set(named.values()):
        index.read_as_training.update({path: str(split) for path, split in named.items()})
        return dict.fromkeys(named, TRAIN)
    has_training = TRAIN in named.values()
    for path in (path for path, split in named.items() if split is None and has_training):
        if are_chosen:
            index.note('Files of no known split are trained on, since the flags name them', path)
        else:
            index.doubt(
                'Labelled files belong to no known split', path, remedy='Name their folder as a split, such as val.'
            )
    splits = {path: split or TRAIN for path, split in named.items() if split or are_chosen or not has_training}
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
    named = {image: listed.get(image) or by_name(image) for image in images}
    homes = {image.parts[:-1] for image in listed} if TRAIN in have_lists else set()
    for image in [image for image in named if image not in listed]:
        if named[image] in have_lists or (named[image] is None and image.parts[:-1] in homes):
            if named.pop(image) == TEST or index.is_format_given:
                leave_out_unsplit(image, index)
            else:
                index.doubt(
                    "Labelled images are in no split's list",
                    image,
                    remedy='Add them to one, or --format leaves them out.',
                )
    if None in named.values() and not index.is_format_given:
        for path in sorted(index.unmatched_lists):
            what = 'Lists of held-out images match no image, so theirs may be trained on'
            index.doubt(what, path, remedy="Write the images' names in them, or --format passes over them.")
    return assign_unknown_splits(named, index, bool(folder.given_images))
