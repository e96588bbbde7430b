"""What a data set format consists of."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from ..index import DatasetIndex
from ..io.folder import Folder

DETECTION, SEGMENTATION, CLASSIFICATION, DISTILLATION = 'detection', 'segmentation', 'classification', 'distillation'
CROWDS = ('auto', 'ignore', 'train')


class ReadOptions(NamedTuple):
    """What the user says about their data."""

    ignore_label: str | None = None  # the masks' void label, or 'none'
    crowds: str = 'auto'  # what COCO's iscrowd means: one of CROWDS


class Format(NamedTuple):
    """A way to store a data set in a folder. It `recognises` a folder only by positive evidence."""

    name: str
    task: str
    recognises: Callable[[Folder], bool]
    read: Callable[[DatasetIndex[Any], Folder, ReadOptions], None]  # fills the index with its kind of record
