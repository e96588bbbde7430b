"""Telling what the values of masks are: indices or colours, smoothed or exact, classes or instance ids."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Iterable, Mapping, NamedTuple

import numpy as np

from ..findings import Defect
from ..index import DatasetIndex
from ..io.images import COLOUR, open_image, pack_colours, read_label_map
from ..records import Size
from .class_lists import ClassList

IGNORE_INDEX = 255  # the usual void label
VOC_VOID = int(pack_colours((224, 224, 192)))  # its colour in VOC's palette
_MAX_VALUES = 4096
_MIN_BLENDS = 3  # values that lie only on edges, in smoothed masks
MAX_EDGE = 0.3  # the share of the pixels that those have
_GREY_MARGIN = 32  # JPEG's noise stays this near to black and to white
_MIN_NUMBERED, _MIN_COUNTS, _MIN_OBJECTS = 6, 3, 4
SMOOTHED = Defect(
    'Masks were smoothed or compressed, so their edges hold blends of labels',
    remedy='Export them again as PNG, and resize them only by nearest neighbour.',
)


class MaskValues(NamedTuple):
    size: Size
    counts: dict[int, int]  # pixels by value, as `read_label_map` gives them
    palette: dict[int, int] | None  # the colour of each of those values
    is_lossy: bool

    def by_colour(self) -> dict[int, int]:
        counts: Counter[int] = Counter()
        for value, count in self.counts.items():
            colour = value if value >= COLOUR else int(pack_colours([value & 255] * 3))
            counts[self.palette[value] if self.palette else colour] += count
        return counts


def read_mask_values(path: Path) -> MaskValues:
    labels = read_label_map(path)
    flat = labels.ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))  # a mask has far fewer runs than pixels
    values, runs = np.unique(flat[starts], return_inverse=True)
    if len(values) > _MAX_VALUES:
        raise SMOOTHED
    counts = dict(zip(values.tolist(), np.bincount(runs, np.diff(starts, append=len(flat))).astype(int).tolist()))
    palette, is_lossy = None, False
    if path.suffix.lower() not in ('.npy', '.tif', '.tiff'):
        with open_image(path) as image:
            is_lossy = image.format == 'JPEG'
            if image.mode == 'P':
                colours = pack_colours(np.reshape(((image.getpalette() or []) + [0] * 768)[:768], (256, 3)))
                palette = {value: int(colours[value]) for value in counts}
    return MaskValues((labels.shape[1], labels.shape[0]), counts, palette, is_lossy)


def labels_are_colours(masks: Mapping[Path, MaskValues], listed: ClassList | None, index: DatasetIndex) -> bool:
    """Returns whether a pixel's colour is its label. If not, its grey value or its index in the palette is."""
    if any(max(mask.counts) >= COLOUR for mask in masks.values()):
        for path, mask in masks.items():
            if not mask.palette and any(0 < value < _GREY_MARGIN for value in mask.counts) and not mask.is_lossy:
                index.problem('Masks hold class numbers, though others hold colours', path, remedy='Use one kind.')
        return True
    if listed and listed.colours:
        known = {*listed.colours, VOC_VOID}
        is_indexed = all(x < len(listed.names) or x == IGNORE_INDEX for mask in masks.values() for x in mask.counts)
        has_palettes = any(mask.palette for mask in masks.values())
        if all(mask.by_colour().keys() <= known for mask in masks.values()) and (has_palettes or not is_indexed):
            return True
    if listed and not listed.colours:
        return False
    first_with: dict[int, tuple[int, Path]] = {}
    for path, mask in masks.items():
        for value, colour in (mask.palette or {}).items():
            if first_with.setdefault(value, (colour, path))[0] != colour:
                detail = f'index {value} has another colour in {first_with[value][1].name}'
                remedy = 'Add a labelmap.txt if the colours are the classes, or a classes.txt if the indices are.'
                index.problem("Masks' palettes disagree", path, detail, remedy)
                break
    return False


def _solid_values(labels: np.ndarray) -> set[int]:
    """Returns the values that fill a square of 3 x 3 pixels somewhere."""
    across = (labels[:, :-2] == labels[:, 1:-1]) & (labels[:, 2:] == labels[:, 1:-1])
    centre = labels[1:-1, 1:-1]
    is_solid = across[:-2] & across[1:-1] & across[2:] & (labels[:-2, 1:-1] == centre) & (labels[2:, 1:-1] == centre)
    return set(np.unique(centre[is_solid]).tolist())


def read_solid_values(path: Path, by_colour: bool) -> set[int]:
    """Returns the values that fill an area of a mask, as a blend on an edge does not."""
    return _solid_values(read_label_map(path, by_colour))


def find_smoothing(masks: Mapping[Path, MaskValues], root: Path) -> tuple[Path, bool] | None:
    """Returns a mask that was smoothed, and whether it is plainly black and white. Returns None if none was."""
    if masks:
        path = max(masks, key=lambda path: len(masks[path].counts))
        counts, total = masks[path].counts, sum(masks[path].counts.values())
        solid = _solid_values(read_label_map(root / path))
        blends = {value for value in counts if value not in solid}
        greys = {value for value in counts if _GREY_MARGIN <= value <= IGNORE_INDEX - _GREY_MARGIN}
        is_thin = sum(counts[value] for value in blends) <= MAX_EDGE * total
        is_blended = len(blends) >= max(_MIN_BLENDS, len(solid) + 1) and len(solid) > 1 and is_thin
        if is_blended and not masks[path].palette or masks[path].is_lossy:
            is_grey = all(max(mask.counts) <= IGNORE_INDEX for mask in masks.values())
            ends = min(counts) < _GREY_MARGIN and max(counts) > IGNORE_INDEX - _GREY_MARGIN
            return path, is_grey and ends and not greys & solid and bool(greys or masks[path].is_lossy)
    return next(((path, False) for path, mask in masks.items() if mask.is_lossy), None)


def are_instance_ids(masks: Iterable[MaskValues], is_proof_needed: bool = True) -> bool:
    """Returns whether the values are instance ids: each mask counts from 1 without a gap, to numbers that vary.

    Without `is_proof_needed`, it returns whether they may be.
    """
    ids = [mask.counts.keys() - {0, IGNORE_INDEX} for mask in masks]
    if any(max(each, default=0) != len(each) for each in ids):
        return False
    counts = set(map(len, ids))
    if not is_proof_needed:
        return len(counts) > 1 and max(counts) > 1
    return len(ids) >= _MIN_NUMBERED and len(counts) >= _MIN_COUNTS and max(counts) >= _MIN_OBJECTS
