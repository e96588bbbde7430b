"""Pictures of a data set's labels, as training will see them."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

import numpy as np

from ..data.index import DatasetIndex
from ..data.records import AnnotatedImage, ClassifiedImage, MaskedImage, Record
from ..data.validate.semantic import read_classes
from ..utils import files
from .drawing import JPEG_QUALITY, Mark, Picture, palette, picture_of, with_objects, with_regions, with_title

MOST_PICTURES = 40  # of each split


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
    if isinstance(record, MaskedImage):
        return with_regions(picture, read_classes(record.mask, index.labels, index.is_smoothed), names, colours)
    instances = [each for each in record.instances if not each.crowd] if isinstance(record, AnnotatedImage) else []
    marks = [Mark([x, y, x + w, y + h], names[label], mask) for label, (x, y, w, h), _, _, mask in instances]
    return with_objects(picture, marks)


def draw_labels(index: DatasetIndex, folder: Path) -> None:
    """Writes SPLIT/IMAGE.jpg below `folder`, for some images of each split."""
    colours = np.array(palette(len(index.classes)), np.uint8)
    targets = {
        folder / split / f'{index.relative(record.image)}.jpg': record
        for split, records in index.splits.items()
        for record in _chosen(records)
    }
    files.require_writable(targets)
    for target, record in targets.items():
        with files.output(target) as partial:
            _drawn(record, index, colours).save(partial, quality=JPEG_QUALITY)
