"""Takes stock of a data folder of any layout."""

from __future__ import annotations

import gc
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

from ..errors import InputError
from . import unlabelled
from .formats import LAYOUTS, instance_masks
from .formats.base import CLASSIFICATION, CROWDS, DETECTION, DISTILLATION, SEGMENTATION, Layout, ReadOptions
from .formats.unsupported import foreign_labels
from .index import DatasetIndex
from .io.folder import Folder
from .io.names import TRAIN, folded
from .splits.holdout import settle_validation

TASKS = (DETECTION, SEGMENTATION, CLASSIFICATION, DISTILLATION)
_EXPECTED = {
    DETECTION: 'COCO JSON, YOLO text files, Pascal VOC XML, labelme JSON or instance masks',
    SEGMENTATION: 'a mask for each image, as masks/train/a.png or a_mask.png is for images/train/a.jpg',
    CLASSIFICATION: 'two class folders or more, such as train/cat and train/dog',
    DISTILLATION: 'images',
}


@contextmanager
def _without_collection() -> Iterator[None]:
    """Python's collector would walk millions of new records again and again, and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _layouts_by_task(folder: Folder) -> dict[str, Layout]:
    """The labelled layouts that recognise the folder, the likeliest task first."""
    found: dict[str, Layout] = {}
    for layout in LAYOUTS:
        if layout.task not in found and layout.recognises(folder):
            found[layout.task] = layout
    if found.get(DETECTION) is instance_masks.LAYOUT and instance_masks.hold_numbered_objects(folder):
        return {DETECTION: found[DETECTION], **found}
    return found


def _say_what_is_missing(index: DatasetIndex, folder: Folder) -> None:
    if foreign := foreign_labels(folder):
        remedy = f'Export them as {_EXPECTED[DETECTION]}, or as semantic masks.'
        index.problem(f'The labels are in {foreign[1]}, which is not read', foreign[0], remedy=remedy)
    else:
        index.problem(f'The folder has no {index.task} data.', remedy=f'That needs {_EXPECTED[index.task]}.')


def check_dataset(
    folder: str | Path,
    task: str | None = None,
    channels: int | None = None,
    ignore_label: int | str | None = None,
    crowds: str = 'auto',
) -> DatasetIndex[Any]:
    """Reads every file once, and returns the records and the problems. `api.check` describes the arguments."""
    root = Path(folder).expanduser().absolute()
    if not root.is_dir():
        raise InputError(f'There is no data folder at {folder}')
    if task not in (None, *TASKS) or crowds not in CROWDS:
        raise InputError(f'task must be one of {TASKS} and crowds one of {CROWDS}; got {task!r} and {crowds!r}')
    with _without_collection():
        files = Folder(root)
        layouts = _layouts_by_task(files)
        is_foreign = task is None and set(layouts) <= {CLASSIFICATION} and foreign_labels(files) is not None
        is_foreign &= not layouts or not files.with_suffix('.csv')  # a table beside class folders is only a summary
        task = task or (DETECTION if is_foreign else next(iter(layouts), DISTILLATION))
        if ignore_label is not None and task != SEGMENTATION:
            raise InputError(f'--ignore-label applies to segmentation masks, and this is {task}')
        layout = unlabelled.LAYOUT if task == DISTILLATION and files.images else layouts.get(task)
        index: DatasetIndex[Any] = DatasetIndex(root, task, layout.name if layout else 'unknown')
        index.other_tasks = {other: each.name for other, each in layouts.items() if other != task and not is_foreign}
        if layout is None:
            _say_what_is_missing(index, files)
            return index
        void = None if ignore_label is None else folded(str(ignore_label))
        layout.read(index, files, ReadOptions(channels, void, crowds))
        if task != DISTILLATION and not index.problems:
            settle_validation(index, files.pictures)
    index.splits = {name: records for name, records in index.splits.items() if records}
    if not index.splits.get(TRAIN) and not index.problems:
        index.problem('The folder has no training images.')
    return index
