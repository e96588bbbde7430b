"""Detecting the format of a data folder, and reading the folder into a `DatasetIndex`."""

from __future__ import annotations

import gc
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import account, unlabelled
from .candidates import find_candidates
from .formats import CLASS_FOLDERS, FORMATS, INSTANCE_MASKS, MASK_FORMATS, UNLABELLED, instance_masks
from .formats.base import CLASSIFICATION, CROWDS, DETECTION, DISTILLATION, SEGMENTATION, ReadOptions
from .index import IMAGE, DatasetIndex
from .io.contents import READ
from .io.folder import Folder
from .io.names import TRAIN, folded
from .io.patterns import Given
from .splits.holdout import ensure_validation_split

TASKS = (DETECTION, SEGMENTATION, CLASSIFICATION, DISTILLATION)
_FORMATS = {**FORMATS, UNLABELLED: unlabelled.FORMAT}
FORMAT_NAMES = tuple(_FORMATS)
_EXPECTED = {
    DETECTION: 'COCO JSON, YOLO text files, Pascal VOC XML, labelme JSON or instance masks',
    SEGMENTATION: 'a mask for each image, as masks/train/a.png or a_mask.png is for images/train/a.jpg',
    CLASSIFICATION: 'two class folders or more, such as train/cat and train/dog',
    DISTILLATION: 'images',
}


def _formats_by_task(folder: Folder) -> dict[str, list[str]]:
    """Returns the formats whose labels the folder holds, by task, with the likeliest task first."""
    found: dict[str, list[str]] = {}
    for name, each in FORMATS.items():
        if name != CLASS_FOLDERS and not (each.task == SEGMENTATION and found) and each.recognises(folder):
            found.setdefault(each.task, []).append(name)
    if INSTANCE_MASKS in found.get(DETECTION, ()) and instance_masks.hold_instance_ids(folder):
        return {DETECTION: found[DETECTION], **found}
    return found


def _has_labels(folder: Folder, name: str) -> bool:
    """Returns whether there is anything for the format that --format names to read."""
    return bool(
        folder.label_files(name) if name in READ else folder.masks.files() if name in MASK_FORMATS else folder.images
    )


def _choose_format(index: DatasetIndex, folder: Folder, task: str | None, name: str | None) -> str | None:
    """Sets the index's task, and returns the format to read. If there is not exactly one, it records why."""
    if name or task == DISTILLATION:
        name = name if name and task != DISTILLATION else UNLABELLED
        index.task = _FORMATS[name].task
        if _has_labels(folder, name):
            return name
        index.doubt(
            f'The folder has nothing to read as {_FORMATS[name].name}.', remedy=f'That needs {_EXPECTED[index.task]}.'
        )
        return None
    found = _formats_by_task(folder)
    index.task = task or next(iter(found), '')
    index.other_tasks = {
        x: ' or '.join(FORMATS[y].name for y in names) for x, names in found.items() if x != index.task
    }
    if len(names := found.get(index.task, [])) == 1:
        return names[0]
    if names:
        index.doubt(f'The folder has labels in several formats: {", ".join(FORMATS[x].name for x in names)}.')
    elif found:
        index.doubt(f'The folder has no {task} data.', remedy=f'That needs {_EXPECTED[index.task]}.')
    else:
        account.explain_labels(index, folder, None)
        if index.problems:
            index.task = task or account.likely_task(folder)
        elif task in (None, CLASSIFICATION) and not folder.given_labels and FORMATS[CLASS_FOLDERS].recognises(folder):
            index.task = CLASSIFICATION
            return CLASS_FOLDERS
        elif task is None and folder.images and not folder.given_labels:
            index.task = DISTILLATION
            return UNLABELLED
        else:
            index.task = task or (DETECTION if folder.given_labels else DISTILLATION)
            index.doubt(f'The folder has no {index.task} data.', remedy=f'That needs {_EXPECTED[index.task]}.')
    return None


def _images_of(index: DatasetIndex) -> set[Path]:
    depth = len(index.root.parts)
    return {Path(*record.image.parts[depth:]) for records in index.splits.values() for record in records}


def _settle_splits(index: DatasetIndex, folder: Folder) -> None:
    """Makes a validation split if there is none. A class that we leave with nothing to learn from is a problem."""
    counts = index.counts(TRAIN)
    ensure_validation_split(index, folder.image_infos)
    index.assign(IMAGE, _images_of(index))  # one file may have been in two splits
    learned = {folded(name) for name, count in index.counts(TRAIN).items() if count}
    lost = {*index.lost_classes, *(name for name, count in counts.items() if count)}
    if emptied := sorted(name for name in lost if name and folded(name) not in learned):
        remedy = 'The notes say why. Mend these labels or images, or remove the classes.'
        index.problem(f'All that shows the classes {emptied[:8]} in training is left out.', remedy=remedy)


def _restore_splits(index: DatasetIndex) -> None:
    """Puts the images of a folder that has no training split back into their own splits."""
    for record in index.splits.pop(TRAIN, []):
        index.splits.setdefault(index.read_as_training[record.image.relative_to(index.root)], []).append(record)


def _read(index: DatasetIndex, folder: Folder, name: str, options: ReadOptions) -> None:
    index.format = _FORMATS[name].name
    _FORMATS[name].read(index, folder, options)
    index.assign(IMAGE, _images_of(index))
    account.explain_labels(index, folder, name)
    if index.read_as_training:
        _restore_splits(index)
    elif name != UNLABELLED and not index.problems:
        _settle_splits(index, folder)


def check_dataset(
    folder: str | Path,
    task: str | None = None,
    channels: int | None = None,
    ignore_label: int | str | None = None,
    crowds: str = 'auto',
    format: str | None = None,
    images: Given = None,
    labels: Given = None,
    is_for_training: bool = True,
) -> DatasetIndex[Any]:
    """Reads every file once, and returns the records and the problems. `api.check` describes the arguments.

    A folder that is not `is_for_training` needs no training split.
    """
    if task not in (None, *TASKS) or crowds not in CROWDS:
        raise InputError(f'task must be one of {TASKS} and crowds one of {CROWDS}; got {task!r} and {crowds!r}')
    if format not in (None, *FORMAT_NAMES):
        raise InputError(f'--format must be one of {", ".join(FORMAT_NAMES)}; got {format!r}')
    if format and task not in (None, DISTILLATION, _FORMATS[format].task):
        raise InputError(f'--format {format} is for {_FORMATS[format].task}, and this is {task}')
    format = format or (CLASS_FOLDERS if task == CLASSIFICATION and labels else None)
    with ExitStack() as restore:
        if gc.isenabled():  # the garbage collector would walk millions of new records again and again for nothing
            gc.disable()
            restore.callback(gc.enable)
        files = Folder(folder, images, labels, format in MASK_FORMATS if format else None)
        index: DatasetIndex[Any] = DatasetIndex(files.root, format='unknown', is_format_given=bool(format))
        index.requested_channels = channels
        if name := _choose_format(index, files, task, format):
            if ignore_label is not None and index.task != SEGMENTATION:
                raise InputError(f'--ignore-label applies to segmentation masks, and this is {index.task}')
            _read(index, files, name, ReadOptions(None if ignore_label is None else folded(str(ignore_label)), crowds))
        if index.has_doubts:
            index.offer(find_candidates(files, index, task))
        account.complete(index, files)
    index.splits = {name: records for name, records in index.splits.items() if records}
    if not index.problems and not (index.splits.get(TRAIN) if is_for_training else index.splits):
        scoring = f'To score a model on it, run `mmgvt test` with --data and --split {min(index.splits, default="")}.'
        index.problem('The folder has no training images.', remedy=scoring if index.splits else '')
    return index
