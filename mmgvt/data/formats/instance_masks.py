"""PNGs in which each object has a value or a colour of its own.

A semantic mask beside each gives the objects' classes, as in VOC's SegmentationObject. Cityscapes' instanceIds hold the
class in the value. With neither, all objects are of one class.
"""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from ..findings import Defect
from ..index import DatasetIndex
from ..io import rle
from ..io.folder import Folder
from ..io.image_info import examine
from ..io.images import COLOUR, read_labels
from ..io.names import folded
from ..io.pairing import CLASSES, INSTANCES
from ..records import AnnotatedImage, RunLengths
from ..splits.declared import listed_splits
from ..validate.class_lists import ClassList, find_class_list, listed_class_names
from ..validate.images import has_size
from ..validate.label_files import labelled_pictures, sample_of
from ..validate.mask_classes import name_of
from ..validate.mask_values import (
    IGNORED,
    SMOOTHED,
    VOC_VOID,
    MaskValues,
    are_numbered_objects,
    find_smoothing,
    values_of,
)
from ..validate.objects import Objects
from ..validate.semantic import one_mask_each
from . import cityscapes, voc_masks
from .base import DETECTION, Layout, ReadOptions

_PER_CLASS = 1000  # Cityscapes' value is the class times this, plus the object's number
_BACKGROUND = (0, COLOUR)
_NO_CLASS = ('background', '_background_', '__background__', 'void', 'ignored')


class _Found(NamedTuple):
    value: int
    mask: RunLengths
    area: int
    label: int | None  # the commonest value of the semantic mask under it


class _Read(NamedTuple):
    values: MaskValues
    objects: list[_Found]
    class_palette: dict[int, int] | None


def _objects_in(paths: tuple[Path, Path | None]) -> _Read:
    """One pass over the runs of the map serves all of its objects."""
    values, flat = values_of(paths[0]), read_labels(paths[0]).T.ravel()
    classes = None if paths[1] is None else read_labels(paths[1]).T.ravel()
    if classes is not None and classes.shape != flat.shape:
        raise Defect('Instance masks have another size than their class masks')
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    ends, order = np.append(starts[1:], len(flat)), np.argsort(flat[starts], kind='stable')
    numbers, firsts = np.unique(flat[starts][order], return_index=True)
    found = []
    for value, runs in zip(numbers.tolist(), np.split(order, firsts[1:])):
        if value not in _BACKGROUND and VOC_VOID not in (value, (values.palette or {}).get(value)):
            lengths, label = ends[runs] - starts[runs], None
            if classes is not None:
                labels, inverse = np.unique(classes[starts[runs] + lengths // 2], return_inverse=True)
                label = int(labels[np.bincount(inverse, lengths).argmax()])
            found.append(
                _Found(value, rle.from_spans(starts[runs], ends[runs], values.size), int(lengths.sum()), label)
            )
    return _Read(values, found, values_of(paths[1]).palette if paths[1] else None)


def hold_numbered_objects(folder: Folder) -> bool:
    """Whether masks that are not named as instance masks plainly are. Class names speak against it."""
    masks = [own[0] for own in folder.masks.of.get(CLASSES, {}).values()]
    if not masks or folder.masks.of.get(INSTANCES) or listed_class_names(folder):
        return False
    try:
        return are_numbered_objects(values_of(folder.root / mask) for mask in sample_of(masks))
    except Exception:  # whichever layout reads the mask will say what is wrong with it
        return False


def _class_name(found: _Found, read: _Read, listed: ClassList | None) -> str | None:
    """None for what is no object."""
    if found.label is None:
        names = [name for name in (listed.names if listed else ()) if folded(name) not in _NO_CLASS]
        if len(names) > 1:
            raise Defect('Objects have no class', remedy='Put a semantic mask of each image in a folder beside them.')
        return names[0] if names else 'object'
    colour = (read.class_palette or {}).get(found.label, found.label)
    if found.label == IGNORED or colour == VOC_VOID:
        return None
    if listed is None:
        return None if found.label in _BACKGROUND else f'label {name_of(found.label)}'
    by_value = dict(zip(listed.values or range(len(listed.names)), listed.names))
    name = dict(zip(listed.colours or (), listed.names)).get(colour) or by_value.get(found.label)
    if name is None:
        raise Defect(f'Objects have a label that is not in {listed.file.name}', name_of(found.label))
    return None if folded(name) in _NO_CLASS else name


def _first_pictures(masks_of: Mapping[Path, Sequence[Path]]) -> dict[Path, Path]:
    return {image: min(masks, key=lambda mask: mask.suffix.lower() == '.npy') for image, masks in masks_of.items()}


def _read(index: DatasetIndex[AnnotatedImage], folder: Folder, options: ReadOptions) -> None:
    kind = INSTANCES if folder.masks.of.get(INSTANCES) else CLASSES
    pairs = one_mask_each(folder.masks.of[kind], folder.masks.orphans[kind], folder, index)
    is_cityscapes = cityscapes.LAYOUT.recognises(folder)
    class_masks = _first_pictures(folder.masks.of.get(CLASSES, {})) if kind == INSTANCES and not is_cityscapes else {}
    listed = None if is_cityscapes else find_class_list(folder, index) or voc_masks.own_classes(folder)
    splits = listed_splits(folder, index, voc_masks.IMAGE_SET)
    found, objects = (list(labelled_pictures(pairs, folder, index, options.channels, splits)), Objects(index))
    jobs = [(folder.root / pairs[x], folder.root / class_masks[x] if x in class_masks else None) for x, _, _ in found]
    values = {}
    for (image, picture, split), read in zip(found, examine(_objects_in, jobs, 'instance masks')):
        if isinstance(read, Defect):
            index.refuse(read, pairs[image])
        elif class_masks and image not in class_masks:
            index.problem('Instance masks have no class mask, though others do', pairs[image])
        elif has_size(image, picture, read.values.size, pairs[image], index):
            record, values[pairs[image]] = objects.image(image, picture.size, split), read.values
            for each in read.objects:
                is_crowd = is_cityscapes and each.value < _PER_CLASS
                try:
                    if is_cityscapes:
                        name = cityscapes.THINGS.get(each.value if is_crowd else each.value // _PER_CLASS)
                    else:
                        name = _class_name(each, read, listed)
                    if name:
                        objects.add(record, objects.label_for(name), mask=each.mask, crowd=is_crowd, area=each.area)
                except Defect as defect:
                    objects.drop(defect, pairs[image], f'value {name_of(each.value)}')
    if not is_cityscapes and (smoothing := find_smoothing(values, folder.root)):
        index.refuse(SMOOTHED, smoothing[0])
    objects.finish(list(cityscapes.THINGS.values()) if is_cityscapes else listed.names if listed else ())


def _recognises(folder: Folder) -> bool:
    return bool(folder.masks.of.get(INSTANCES)) or hold_numbered_objects(folder)


LAYOUT = Layout('instance masks', DETECTION, _recognises, _read)
