"""One folder of images for each class, in the data folder or in one folder for each split."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable

from ..findings import Findings
from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.images import CONVERT, UNREADABLE, is_unreadable
from ..io.names import IMAGE_WORDS, TEST, TRAIN, VAL, clean_name, folded, match_classes, split_of, words
from ..records import ClassifiedImage
from ..splits.declared import given_splits
from ..validate.images import check_images
from .base import CLASSIFICATION, Format, ReadOptions

_NO_CLASSES = IMAGE_WORDS | {'jpeg', 'png', 'left', 'bit', 'labels', 'masks', 'annotations'}  # names made only of these


def _has_split_folders(folder: Folder) -> bool:
    """Returns whether the top folders are splits. One named `train` that holds images is the class of trains."""
    paths = {image.parts[folder.wrapper_depth : -1] for image in folder.images}
    return any(len(parts) > 1 and split_of(parts[:1]) for parts in paths)


def _class_names(folder: Folder) -> dict[Path, str | None]:
    depth = folder.wrapper_depth + _has_split_folders(folder)
    shared = {image.parts[depth] for image in folder.images if len(image.parts) > depth + 1}
    if len(shared) == 1:  # as in train/images/cat
        depth += 1
    return {image: clean_name(image.parts[depth]) if len(image.parts) > depth + 1 else None for image in folder.images}


def _name_splits(names: list[str]) -> bool:
    """Returns whether these folders are splits: two splits' names, `val` or `test`. `valid` alone may be a class."""
    splits = {split_of([name]) for name in names} - {None}
    return len(splits) > 1 or any(folded(name) in (VAL, 'validation', TEST) for name in names)


def _recognises(folder: Folder) -> bool:
    names = set(_class_names(folder).values()) - {None}
    are_splits = not _has_split_folders(folder) and _name_splits(list(map(str, names)))
    has_roles = any(words(str(name)) and set(words(str(name))) <= _NO_CLASSES for name in names)
    return len(names) > 1 and not are_splits and not has_roles and not folder.masks.files()


def readable_images(images: Iterable[Path], index: DatasetIndex) -> list[Path]:
    """Returns the images whose file format can be read. A few others are left out with a note."""
    images, dropped = list(images), Findings()
    for image in filter(is_unreadable, images):
        dropped.add(UNREADABLE, image.as_posix(), remedy=CONVERT)
    index.add_dropped(dropped, len(images), 'images')
    return [image for image in images if not is_unreadable(image)]


def split_by_name(folder: Folder) -> dict[Path, str | None]:
    """Returns each image's split by its top folder alone, since a class may be named like a split."""
    has_splits = _has_split_folders(folder)
    return {x: split_of(x.parts[folder.wrapper_depth : -1][:1]) if has_splits else None for x in folder.images}


def _read(index: DatasetIndex[ClassifiedImage], folder: Folder, options: ReadOptions) -> None:
    names, by_name = _class_names(folder), split_by_name(folder)
    splits = given_splits(readable_images(folder.images, index), folder, index, by_name=by_name.get)
    index.classes = sorted({str(names[x]) for x, split in splits.items() if split == TRAIN and names[x]})
    if len(index.classes) < 2:
        index.problem('The training split has fewer than two class folders, such as train/cat and train/dog.')
        return
    matched = match_classes(set(filter(None, names.values())), index.classes)
    labels, strays = {}, Findings()
    for image, split in splits.items():
        name = names[image]
        if name is None:
            if split != TEST:
                strays.add('Images are in no class folder', image.as_posix())
        elif name in matched:
            labels[image] = matched[name]
        else:
            index.problem('Images are of a class that has no training folder', image, repr(name), 'Use its name.')
    index.add_dropped(strays, len(splits), 'images')
    for image in check_images(labels, folder, index):
        index.splits.setdefault(splits[image], []).append(ClassifiedImage(folder.root / image, labels[image]))


FORMAT = Format('class folders', CLASSIFICATION, _recognises, _read)
