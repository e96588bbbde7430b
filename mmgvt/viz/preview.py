"""Drawing a data set's labels, as training will see them."""

from __future__ import annotations

import os
import zlib
from pathlib import Path
from typing import Sequence

import numpy as np
from PIL import Image

from ..data.index import DatasetIndex
from ..data.records import AnnotatedImage, ClassifiedImage, MaskedImage, Record
from ..data.validate.mask_classes import MAX_CLASSES
from ..data.validate.semantic import read_class_ids
from ..utils import files
from .drawing import Mark, draw_objects, draw_regions, draw_title, encode_jpeg, palette, to_rgb_image

MAX_IMAGES = 40  # of each split
_MAX_NAME_BYTES = 220  # file systems take 255, and writing an output adds some


def _choose_records(records: Sequence[Record]) -> list[Record]:
    """Returns the records to draw: an image of each class, and then evenly spaced ones."""
    first_with = {
        label: position for position in reversed(range(len(records))) for label in records[position].usable_labels()
    }
    spaced = range(0, len(records), max(1, len(records) // MAX_IMAGES))
    return [records[position] for position in list(dict.fromkeys([*first_with.values(), *spaced]))[:MAX_IMAGES]]


def _draw_record(record: Record, index: DatasetIndex, colours: np.ndarray) -> Image.Image:
    """Draws a record's labels, but not its crowds or its ignored pixels."""
    image, names = to_rgb_image(record.image), index.classes
    if isinstance(record, ClassifiedImage):
        return draw_title(image, names[record.label], tuple(colours[record.label].tolist()))
    if isinstance(record, MaskedImage) and 0 < len(names) <= MAX_CLASSES:  # any other count is a reported problem
        return draw_regions(image, read_class_ids(record.mask, index.labels, index.is_smoothed), names, colours)
    instances = [each for each in record.instances if not each.crowd] if isinstance(record, AnnotatedImage) else []
    marks = [Mark([x, y, x + w, y + h], names[label], mask) for label, (x, y, w, h), _, _, mask in instances]
    return draw_objects(image, marks)


def _preview_path(image: Path) -> Path:
    name = os.fsencode(image.name)
    if len(name) > _MAX_NAME_BYTES:
        return image.with_name(f'{image.name[: _MAX_NAME_BYTES // 5]}-{zlib.crc32(name):08x}.jpg')
    return image.with_name(f'{image.name}.jpg')


def draw_labels(index: DatasetIndex, folder: Path) -> None:
    """Writes SPLIT/IMAGE.jpg below `folder`, for some images of each split."""
    colours = np.array(palette(len(index.classes)), np.uint8)
    targets = {
        folder.expanduser() / split / _preview_path(Path(index.relative(record.image))): record
        for split, records in index.splits.items()
        for record in _choose_records(records)
    }
    files.require_writable(targets)
    for target, record in targets.items():
        with files.output(target) as partial:
            partial.write_bytes(encode_jpeg(_draw_record(record, index, colours)))
