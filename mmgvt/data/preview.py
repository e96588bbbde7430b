"""Pictures of a data set's labels, as training will see them."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

import numpy as np

from .. import files
from .drawing import JPEG_QUALITY, Caption, palette, tint, visible_pixels, with_captions
from .geometry import pixels_of
from .inventory import Inventory
from .records import AnnotatedImage, ClassifiedImage, MaskedImage, Record
from .semantic import IGNORED, read_classes

MOST_PICTURES = 40  # of each split
_CAPTION_HEIGHT = 12


def _chosen(records: Sequence[Record]) -> list[Record]:
    """First an image of each class, and then evenly spaced ones."""
    first_with = {label: place for place in reversed(range(len(records))) for label in records[place].usable_labels()}
    spaced = range(0, len(records), max(1, len(records) // MOST_PICTURES))
    return [records[place] for place in list(dict.fromkeys([*first_with.values(), *spaced]))[:MOST_PICTURES]]


def _paint(record: Record, pixels: np.ndarray, inventory: Inventory, colours: np.ndarray) -> list[Caption]:
    """Tints `pixels` in place, and returns what is to be written on them. What is ignored is left as it is."""
    if isinstance(record, ClassifiedImage):
        return [Caption([0, 0, 0, 0], record.label)]
    if isinstance(record, MaskedImage):
        classes = read_classes(record.mask, inventory.labels, inventory.is_smoothed)
        tint(pixels, classes != IGNORED, colours[classes[classes != IGNORED]])
        legend = enumerate(record.shown)
        return [
            Caption([0, row * _CAPTION_HEIGHT, 10, (row + 1) * _CAPTION_HEIGHT - 2], label) for row, label in legend
        ]
    instances = [each for each in record.instances if not each.crowd] if isinstance(record, AnnotatedImage) else []
    for instance in instances:
        if instance.mask is not None:
            tint(pixels, pixels_of(instance.mask, (pixels.shape[1], pixels.shape[0])), colours[instance.label])
    return [Caption([x, y, x + width, y + height], label) for label, (x, y, width, height), *_ in instances]


def draw_labels(inventory: Inventory, folder: Path) -> None:
    """Writes SPLIT/IMAGE.jpg below `folder`, for some images of each split."""
    colours = np.array(palette(len(inventory.classes)), np.uint8)
    targets = {
        folder / split / f'{inventory.relative(record.image)}.jpg': record
        for split, records in inventory.splits.items()
        for record in _chosen(records)
    }
    files.require_writable(targets)
    for target, record in targets.items():
        pixels = visible_pixels(record.image)
        captions = _paint(record, pixels, inventory, colours)
        with files.output(target) as partial:
            with_captions(pixels, captions, inventory.classes, colours).save(partial, quality=JPEG_QUALITY)
