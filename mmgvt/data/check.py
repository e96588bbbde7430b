"""Detecting the format of a data folder, and reading the folder into a `DatasetIndex`."""

from __future__ import annotations

import gc
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Sequence

from ..errors import InputError
from . import unlabelled
from .formats import FORMATS, instance_masks
from .formats.base import CLASSIFICATION, CROWDS, DETECTION, DISTILLATION, SEGMENTATION, Format, ReadOptions
from .formats.unsupported import find_unsupported_labels
from .index import DatasetIndex
from .io.folder import Folder
from .io.names import TRAIN, folded
from .splits.holdout import ensure_validation_split

TASKS = (DETECTION, SEGMENTATION, CLASSIFICATION, DISTILLATION)
FORMAT_NAMES = (*FORMATS, 'unlabelled')
_EXPECTED = {
    DETECTION: 'COCO JSON, YOLO text files, Pascal VOC XML, labelme JSON or instance masks',
    SEGMENTATION: 'a mask for each image, as masks/train/a.png or a_mask.png is for images/train/a.jpg',
    CLASSIFICATION: 'two class folders or more, such as train/cat and train/dog',
    DISTILLATION: 'images',
}


def _formats_by_task(folder: Folder) -> dict[str, Format]:
    """Returns the first labelled format of each task that recognises the folder, the likeliest task first."""
    found: dict[str, Format] = {}
    for data_format in FORMATS.values():
        if data_format.task not in found and data_format.recognises(folder):
            found[data_format.task] = data_format
    if found.get(DETECTION) is instance_masks.FORMAT and instance_masks.hold_instance_ids(folder):
        return {DETECTION: found[DETECTION], **found}
    return found


def _report_missing_labels(index: DatasetIndex, folder: Folder) -> None:
    if unsupported := find_unsupported_labels(folder):
        remedy = f'Export them as {_EXPECTED[DETECTION]}, or as semantic masks.'
        index.problem(f'The labels are in {unsupported[1]}, which is not read', unsupported[0], remedy=remedy)
    else:
        index.problem(f'The folder has no {index.task} data.', remedy=f'That needs {_EXPECTED[index.task]}.')


def check_dataset(
    folder: str | Path,
    task: str | None = None,
    channels: int | None = None,
    ignore_label: int | str | None = None,
    crowds: str = 'auto',
    format: str | None = None,
    images: str | Sequence[str] | None = None,
    labels: str | Sequence[str] | None = None,
) -> DatasetIndex[Any]:
    """Reads every file once, and returns the records and the problems. `api.check` describes the arguments."""
    if task not in (None, *TASKS) or crowds not in CROWDS:
        raise InputError(f'task must be one of {TASKS} and crowds one of {CROWDS}; got {task!r} and {crowds!r}')
    if format not in (None, *FORMAT_NAMES):
        raise InputError(f'--format must be one of {", ".join(FORMAT_NAMES)}; got {format!r}')
    with ExitStack() as restore:
        if gc.isenabled():  # the garbage collector would walk millions of new records again and again for nothing
            gc.disable()
            restore.callback(gc.enable)
        files = Folder(folder, images, labels)
        named = FORMATS.get(format, unlabelled.FORMAT) if format else None
        formats = {named.task: named} if named else _formats_by_task(files)
        is_unsupported = task is None and set(formats) <= {CLASSIFICATION} and bool(find_unsupported_labels(files))
        is_unsupported &= not formats or not files.with_suffix('.csv')  # a table beside class folders is only a summary
        task = task or (DETECTION if is_unsupported else next(iter(formats), DISTILLATION))
        if ignore_label is not None and task != SEGMENTATION:
            raise InputError(f'--ignore-label applies to segmentation masks, and this is {task}')
        data_format = unlabelled.FORMAT if task == DISTILLATION and files.images else formats.get(task)
        index: DatasetIndex[Any] = DatasetIndex(files.root, task, data_format.name if data_format else 'unknown')
        index.requested_channels = channels
        if not is_unsupported:
            index.other_tasks = {other: each.name for other, each in formats.items() if other != task}
        if data_format is None:
            _report_missing_labels(index, files)
            return index
        void = None if ignore_label is None else folded(str(ignore_label))
        data_format.read(index, files, ReadOptions(void, crowds))
        if task != DISTILLATION and not index.problems:
            ensure_validation_split(index, files.image_infos)
    index.splits = {name: records for name, records in index.splits.items() if records}
    if not index.splits.get(TRAIN) and not index.problems:
        index.problem('The folder has no training images.')
    return index
