"""Pictures of a data set's labels, as training will see them."""

from __future__ import annotations

import os
import zlib
from pathlib import Path
from typing import Sequence

import numpy as np

from ..data.index import DatasetIndex
from ..data.records import AnnotatedImage, ClassifiedImage, MaskedImage, Record
from ..data.validate.mask_classes import MAX_CLASSES
from ..data.validate.semantic import read_classes
from ..utils import files
from .drawing import Mark, Picture, encode_jpeg, palette, picture_of, with_objects, with_regions, with_title

MOST_PICTURES = 40  # of each split
_MAX_NAME_BYTES = 220  # file systems take 255, and writing an output adds some


def _chosen(records: Sequence[Record]) -> list[Record]:
    """First an image of each class, and then evenly spaced ones."""
    first_with = {label: place for place in reversed(range(len(records))) for label in records[place].usable_labels()}
    spaced = range(0, len(records), max(1, len(records) // MOST_PICTURES))
    return [records[place] for place in list(dict.fromkeys([*first_with.values(), *spaced]))[:MOST_PICTURES]]


def _drawn(record: Record, index: DatasetIndex, colours: np.ndarray) -> Picture:
    """What is ignored is left as it is."""
    picture, names = picture_of(record.image), index.classes
    if isinstance(record, ClassifiedImage):
        return with_title(picture, names[record.label], tuple(colours[record.label].tolist()))
    if isinstance(record, MaskedImage) and 0 < len(names) <= MAX_CLASSES:  # any other count is a reported problem
        return with_regions(picture, read_classes(record.mask, index.labels, index.is_smoothed), names, colours)
    instances = [each for each in record.instances if not each.crowd] if isinstance(record, AnnotatedImage) else []
    marks = [Mark([x, y, x + w, y + h], names[label], mask) for label, (x, y, w, h), _, _, mask in instances]
    return with_objects(picture, marks)


def _preview_path(image: Path) -> Path:
    name = os.fsencode(image.name)
    if len(name) > _MAX_NAME_BYTES:
        return image.with_name(f'{image.name[: _MAX_NAME_BYTES // 5]}-{zlib.crc32(name):08x}.jpg')
    return image.with_name(f'{image.name}.jpg')


def draw_labels(index: DatasetIndex, folder: Path) -> None:
    """Writes SPLIT/IMAGE.jpg below `folder`, for some images of each split."""
    colours = np.array(palette(len(index.classes)), np.uint8)
    targets = {
        folder / split / _preview_path(Path(index.relative(record.image))): record
        for split, records in index.splits.items()
        for record in _chosen(records)
    }
    files.require_writable(targets)
    for target, record in targets.items():
        with files.output(target) as partial:
            partial.write_bytes(encode_jpeg(_drawn(record, index, colours)))
