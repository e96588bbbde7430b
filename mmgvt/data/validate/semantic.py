"""Reading the pairs of images and masks that a segmentation format finds, and deciding on their classes."""

from __future__ import annotations

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np

from ..findings import Defect
from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.image_info import map_files
from ..io.images import COLOUR, read_label_map
from ..io.masks import without_copies
from ..io.names import TRAIN
from ..records import MaskedImage
from . import mask_values
from .class_lists import ClassList
from .images import has_size
from .label_files import one_for_each, read_labelled_images
from .mask_classes import MaskConvention, assign_classes, label_name
from .mask_values import IGNORE_INDEX, VOC_VOID, MaskValues, are_instance_ids, labels_are_colours, read_mask_values

BLACK_AND_WHITE, MID_GREY = [0, 255], 128
_SHARES_SHOWN = 40
_MIN_GREY_STEP = 32  # between classes, for their blends to be no classes
_LIST_COLOURS = ' Or list the classes in labelmap.txt, as in `road:128,64,128::`, and the blends are ignored.'
_LIST_GREYS = (
    f' Or if the values of the classes are {_MIN_GREY_STEP} apart, list them in _classes.csv, as in `128,road`.'
)


def pair_with_masks(wanted: str, folder: Folder, index: DatasetIndex) -> dict[Path, Path]:
    """Returns each image's one mask of the `wanted` kind, or if no mask is named so, of the kind that there is."""
    kind = folder.masks.kind_for(wanted)
    masks_of = {image: without_copies(masks) for image, masks in folder.masks.by_image[kind].items()}
    return one_for_each(masks_of, folder.masks.orphans[kind], folder, index, 'masks')


def read_semantic(
    pairs: Mapping[Path, Path],
    folder: Folder,
    index: DatasetIndex[MaskedImage],
    convention: MaskConvention,
    listed_splits: Mapping[Path, str] | None = None,
) -> None:
    """Fills the index from a mapping of images to masks."""
    found = list(read_labelled_images(pairs, folder, index, listed_splits))
    masks: dict[Path, MaskValues] = {}
    splits: dict[Path, str] = {}
    read = map_files(read_mask_values, [folder.root / pairs[image] for image, _, _ in found], 'masks')
    for (image, info, split), values in zip(found, read):
        if isinstance(values, Defect):
            index.add_defect(values, pairs[image])
        elif has_size(image, info, values.size, pairs[image], index):
            masks[pairs[image]], splits[image] = values, split
    used = {path: mask for path, mask in masks.items() if path not in index.test_files}
    if not used:
        return
    by_colour = labels_are_colours(used, convention.listed, index)
    counts = {path: mask.by_colour() if by_colour else mask.counts for path, mask in masks.items()}
    smoothing = None if convention.ignores_unlisted else mask_values.find_smoothing(used, folder.root)
    if smoothing and smoothing[1]:
        index.is_smoothed, convention = True, convention._replace(void='none')
        index.note('The masks are black and white with smoothed edges. Each pixel is read as the nearer of the two.')
        for path, mask_counts in counts.items():
            counts[path] = Counter()
            for value, count in mask_counts.items():
                counts[path][BLACK_AND_WHITE[value >= MID_GREY]] += count
    elif smoothing and not _are_all_listed(counts[smoothing[0]], convention.listed, used[smoothing[0]]):
        is_exact = not any(mask.is_lossy for mask in used.values())
        if not (is_exact and (known := _distinct_labels(convention.listed, by_colour))):
            remedy = mask_values.SMOOTHED.remedy + (_LIST_COLOURS if by_colour else _LIST_GREYS) * is_exact
            index.problem(mask_values.SMOOTHED.what, smoothing[0], remedy=remedy)
            return
        _ignore_blends(counts, known, folder, index)
    if not (convention.listed or index.is_format_given) and are_instance_ids(used.values()):
        remedy = 'To learn the objects, use a detection config. If the values are classes, name them in classes.txt.'
        index.doubt('Each mask counts 1, 2, 3 and on, as instance masks number their objects.', remedy=remedy)
    assign_classes(index, counts, convention, by_colour)

    classes = {value: label for label, value in enumerate(index.labels)}
    pixels: Counter[int] = Counter()
    for image, split in splits.items():
        mask_counts = counts[pairs[image]]
        class_ids = [classes[value] for value in mask_counts if value in classes]
        record = MaskedImage(folder.root / image, folder.root / pairs[image], class_ids)
        index.splits.setdefault(split, []).append(record)
        pixels.update(mask_counts if split == TRAIN else {})
    _note_shares(index, pixels)


def _distinct_labels(listed: ClassList | None, by_colour: bool) -> set[int]:
    """Returns the listed colours or grey levels, or nothing if a blend of two of them would often be a third."""
    if by_colour:
        return {*listed.colours, VOC_VOID} if listed and listed.colours else set()
    greys = sorted(listed.values or ()) if listed else []
    return {*greys, IGNORE_INDEX} if greys and (np.diff(greys) >= _MIN_GREY_STEP).all() else set()


def _ignore_blends(counts: dict[Path, dict[int, int]], known: set[int], folder: Folder, index: DatasetIndex) -> None:
    """Takes the values that are no class, and lie only on edges, out of the counts. They are then read as void."""
    blended = [path for path in counts if not counts[path].keys() <= known]
    read = partial(mask_values.read_solid_values, by_colour=max(known) >= COLOUR)
    found = map_files(read, [folder.root / path for path in blended], 'smoothed masks')
    for path, solid in zip(blended, found):
        if not isinstance(solid, Defect):
            kept = {value: count for value, count in counts[path].items() if value in known or value in solid}
            if sum(kept.values()) >= (1 - mask_values.MAX_EDGE) * sum(counts[path].values()):
                counts[path] = kept
                index.note('Masks were smoothed, and the blends on their edges are ignored', path)


def _are_all_listed(counts: Mapping[int, int], listed: ClassList | None, mask: MaskValues) -> bool:
    """Returns whether the list of classes has all of a mask's values, which are then thin classes and not blends."""
    known = set(listed.colours or ()) | set(listed.values or range(len(listed.names) + 1)) if listed else set()
    return not mask.is_lossy and counts.keys() <= known | {IGNORE_INDEX, VOC_VOID}


def _note_shares(index: DatasetIndex, pixels: Mapping[int, int]) -> None:
    total = sum(pixels.values())
    if total and index.labels:
        shown = sorted(sorted(pixels, key=lambda value: -pixels[value])[:_SHARES_SHOWN])
        shares = (f'{label_name(x)}: {pixels[x] / total:.1%}' + ' (ignored)' * (x not in index.labels) for x in shown)
        index.note(f'Training pixels by label: {", ".join(shares)}')
        index.note_unseen_classes('are in no training mask')


def read_class_ids(path: Path, labels: Sequence[int], is_smoothed: bool = False) -> np.ndarray:
    """Reads a mask as (H, W) uint8 class ids: the index in `labels` of each pixel's value, or `IGNORE_INDEX`."""
    values = read_label_map(path, by_colour=max(labels, default=0) >= COLOUR)
    if is_smoothed:
        return (values >= MID_GREY).astype(np.uint8)
    table = np.full(COLOUR if max(labels, default=0) >= COLOUR else 1 << 16, IGNORE_INDEX, np.uint8)
    table[[label % COLOUR for label in labels]] = range(len(labels))
    return table[values % len(table)]
