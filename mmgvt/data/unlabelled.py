"""The images of any folder, for pretraining. Masks, test images and validation images are never trained on."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable

from ..errors import InputError
from .formats import FORMATS, class_folders
from .formats.base import DISTILLATION, Format, ReadOptions
from .formats.coco_files import held_out_images
from .formats.data_yaml import described_splits, read_data_yamls
from .index import SPLITS, DatasetIndex
from .io.folder import Folder
from .io.names import TEST, TRAIN, VAL, words
from .records import Record
from .splits.declared import leave_out_unsplit, listed_splits
from .splits.holdout import ensure_validation_split
from .validate.images import check_images

MAX_SCORED = 1000
_MORE_TO_TRAIN_ON = {'unlabeled', 'unlabelled', 'extra'}  # folders beside the training split


def _given_splits(folder: Folder, index: DatasetIndex) -> dict[Path, str]:
    """Returns each image's split, as the names, lists and label files of any format say. It opens few images."""
    listed = {**listed_splits(folder, index), **listed_splits(folder, index, 'Segmentation')}
    listed.update(described_splits(read_data_yamls(folder, DatasetIndex(folder.root)), folder, index))
    listed.update(held_out_images(folder, index))
    by_class = class_folders.split_by_name(folder) if class_folders.FORMAT.recognises(folder) else {}
    suspected = set() if folder.given_images else set(folder.suspected_masks)
    index.assign('images that look like masks', suspected)
    by_name = {x: by_class[x] if x in by_class else folder.split_of(x) for x in folder.photos if x not in suspected}
    has_folders, splits = TRAIN in by_name.values(), {}
    for image in class_folders.readable_images(by_name, index):
        split = listed.get(image) or by_name[image]
        is_extra = not has_folders or any(_MORE_TO_TRAIN_ON & set(words(name)) for name in image.parts[:-1])
        if split or is_extra or folder.given_images:
            splits[image] = split or TRAIN
        else:
            leave_out_unsplit(image, index)
    index.test_files.update(image for image, split in splits.items() if split == TEST)
    index.assign('test images', index.test_files)
    masks = len(folder.images) - len(folder.all_photos) + len(suspected)
    for count, what in (masks, 'masks'), (len(index.test_files), 'test images'):
        if count:
            index.note(f'{count} {what} are left out.')
    return splits


def _held_out_by_labels(folder: Folder) -> set[Path]:
    """Returns the images that `--data` would hold out. It keeps an image of each class, so hashes do not tell."""
    held_out: set[Path] = set()
    first_by_task = {each.task: each for each in reversed(FORMATS.values()) if each.recognises(folder)}
    for data_format in first_by_task.values():
        labelled: DatasetIndex[Any] = DatasetIndex(folder.root)
        data_format.read(labelled, folder, ReadOptions(ignore_label='none'))
        ensure_validation_split(labelled, folder.image_infos)
        held_out.update(record.image for record in labelled.splits[VAL])
    return held_out


def _fill_splits(index: DatasetIndex[Record], folder: Folder, splits: dict[Path, str]) -> None:
    """Reads every image that is not of the test split, and sets the index's training and validation splits."""
    index.requested_channels = 3
    used = check_images((image for image, split in splits.items() if split != TEST), folder, index)
    index.splits = {name: [Record(folder.root / x) for x in used if splits[x] == name] for name in SPLITS}
    ensure_validation_split(index, folder.image_infos)
    if index.is_held_out and (more := _held_out_by_labels(folder)):
        index.splits[VAL] += [record for record in index.splits[TRAIN] if record.image in more]
        index.splits[TRAIN] = [record for record in index.splits[TRAIN] if record.image not in more]
        ensure_validation_split(index, folder.image_infos)  # their copies go too
    index.assign(
        'validation images beyond those that are scored', (x.image.relative_to(folder.root) for x in index.splits[VAL])
    )
    index.splits[VAL] = validation_subset(index.splits[VAL])


def validation_subset(held_out: list[Any]) -> list[Any]:
    """Returns the validation images that pretraining scores itself on: at most 1,000, evenly spaced."""
    return held_out[:: max(1, -(-len(held_out) // MAX_SCORED))]


def _read(index: DatasetIndex[Record], folder: Folder, options: ReadOptions) -> None:
    _fill_splits(index, folder, _given_splits(folder, index))
    if not index.is_rgb:
        index.problem('A teacher takes 8-bit colour or grey images, and these are not.')


def list_images(root: str | Path, holdout: Callable[[list[Path]], set[Path]] | None = None) -> dict[str, list[Path]]:
    """Returns the training and the validation images below a folder.

    If the folder has a validation split, only a few images are opened. If it has none, `holdout` may choose the
    validation images from the training images, instead of the usual rule.
    """
    folder = Folder(root)
    index: DatasetIndex[Record] = DatasetIndex(folder.root)
    splits = _given_splits(folder, index)
    train, val = ([folder.root / x for x, split in splits.items() if split == name] for name in SPLITS)
    if train and not val and holdout:
        chosen = holdout(train)
        train, val = [image for image in train if image not in chosen], [image for image in train if image in chosen]
    elif train and not val:
        _fill_splits(index, folder, splits)
        train, val = ([record.image for record in index.splits[name]] for name in SPLITS)
    if index.problems or not train:
        raise InputError('\n'.join(index.problems) or f'{root} has no training images')
    return {TRAIN: train, VAL: val}


FORMAT = Format('unlabelled images', DISTILLATION, lambda folder: bool(folder.images), _read)
