"""The ADE20K challenge's folder. Its 150 classes are labelled from 1, and 0 is void."""

from __future__ import annotations

import re
from pathlib import Path

from ..index import LIST, DatasetIndex
from ..io.folder import Folder
from ..io.masks import CLASSES
from ..io.text import read_lines
from ..records import MaskedImage
from ..validate.class_lists import ClassList
from ..validate.list_scopes import find_class_list
from ..validate.mask_classes import MaskConvention
from ..validate.semantic import pair_with_masks, read_semantic
from .base import SEGMENTATION, Format, ReadOptions

CLASS_COUNT = 150
_TABLE = 'objectinfo150.txt'
_OFFICIAL_NAME = re.compile(r'ade_(train|val)_\d{8}', re.IGNORECASE)
_ROW = re.compile(r'(\d+)\s+[\d.]+\s+\d+\s+\d+\s+(.+)')  # its label, three statistics, and its names


def _recognises(folder: Folder) -> bool:
    images = folder.masks.by_image.get(CLASSES, {})
    return bool(images and (folder.named(_TABLE) or all(_OFFICIAL_NAME.fullmatch(image.stem) for image in images)))


def _classes(folder: Folder, index: DatasetIndex) -> ClassList:
    """Returns the 150 classes. Each has the first of its names, or all of them if another class has that one too."""
    names = {label: f'label {label}' for label in range(1, CLASS_COUNT + 1)}
    for file in folder.named(_TABLE)[:1]:
        index.assign(LIST, [file])
        with index.reading(file) as path:
            rows = [row for row in map(_ROW.fullmatch, read_lines(path)) if row]
            firsts = [row[2].split(',')[0] for row in rows]
            names = {int(row[1]): row[2] if firsts.count(x) > 1 else x for row, x in zip(rows, firsts)} or names
    return ClassList(Path("ADE20K's classes"), list(names.values()), list(names))


def _read(index: DatasetIndex[MaskedImage], folder: Folder, options: ReadOptions) -> None:
    pairs = pair_with_masks(CLASSES, folder, index)
    listed = find_class_list(pairs, folder, index) or _classes(folder, index)
    read_semantic(pairs, folder, index, MaskConvention(listed, options.ignore_label or '0'))


FORMAT = Format('ADE20K', SEGMENTATION, _recognises, _read)
