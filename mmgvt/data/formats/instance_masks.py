"""PNGs in which each object has a value or a colour of its own.

A semantic mask beside each gives the objects' classes, as in VOC's SegmentationObject. Cityscapes' instanceIds hold the
class in the value. With neither, all objects are of one class.
"""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, NamedTuple

import numpy as np

from ..findings import Defect
from ..index import DatasetIndex
from ..io import rle
from ..io.folder import Folder
from ..io.image_info import map_files
from ..io.images import COLOUR, read_label_map
from ..io.masks import CLASSES, INSTANCES
from ..io.names import folded
from ..records import RLE, AnnotatedImage
from ..splits.declared import listed_splits
from ..validate import mask_values
from ..validate.class_lists import ClassList, listed_class_names
from ..validate.images import has_size
from ..validate.label_files import read_labelled_images, sample_of
from ..validate.list_scopes import distinct, lists_of_masks
from ..validate.mask_classes import label_name
from ..validate.mask_values import IGNORE_INDEX, VOC_VOID, MaskValues, are_instance_ids, read_mask_values
from ..validate.objects import ObjectCollector
from ..validate.semantic import pair_with_masks
from . import cityscapes, voc_masks
from .base import DETECTION, Format, ReadOptions

_PER_CLASS = 1000  # Cityscapes' value is the class times this, plus the object's number
_CLASS_FACTORS, _MAX_NUMBER = (_PER_CLASS, 256), 100  # as in MOTS, and as in KITTI and Mapillary
_BACKGROUND = (0, COLOUR)
_NO_CLASS = ('background', '_background_', '__background__', 'void', 'ignored')


class _Object(NamedTuple):
    value: int
    mask: RLE
    area: int
    label: int | None  # the commonest value of the semantic mask under it


class _ParsedMask(NamedTuple):
    values: MaskValues
    objects: list[_Object]
    class_palette: dict[int, int] | None


def _parse_mask(paths: tuple[Path, Path | None]) -> _ParsedMask:
    """Reads the objects of an instance mask, with their classes from the semantic mask, in one pass over its runs."""
    values, flat = read_mask_values(paths[0]), read_label_map(paths[0]).T.ravel()
    classes = None if paths[1] is None else read_label_map(paths[1]).T.ravel()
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
            mask = rle.from_spans(starts[runs], ends[runs], values.size)
            found.append(_Object(value, mask, int(lengths.sum()), label))
    return _ParsedMask(values, found, read_mask_values(paths[1]).palette if paths[1] else None)


def hold_instance_ids(folder: Folder, is_proof_needed: bool = True) -> bool:
    """Returns whether masks that are named as semantic ones number objects. A list of classes says they do not."""
    masks = [candidates[0] for candidates in folder.masks.by_image[CLASSES].values()]
    if not masks or folder.masks.by_image[INSTANCES]:
        return False
    try:
        values = [read_mask_values(folder.root / mask) for mask in sample_of(masks)]
    except Exception:  # whichever format reads the mask will say what is wrong with it
        return False
    names = [name for name in listed_class_names(folder) if folded(name) not in _NO_CLASS]
    return len(names) < 2 and are_instance_ids(values, is_proof_needed)


def _require_plain_numbers(masks: Mapping[Path, MaskValues], has_classes: bool, index: DatasetIndex) -> None:
    """Records a problem if the masks' values say more than which pixels are one object, or if 0 is no background."""
    values = {value for mask in masks.values() for value in mask.counts} - set(_BACKGROUND)
    remedy = 'Leave 0 where there is no object, number the objects, and give their classes in semantic masks.'
    for base in _CLASS_FACTORS if values and 2 * len(values) < max(values) < COLOUR else ():
        numbers = {value % base for value in values if value >= base}
        holds_classes = len({value // base for value in values}) > 1 and 1 in numbers and max(numbers) < _MAX_NUMBER
        has_areas = 0 in numbers or min(values) < base  # such as the road, which would become objects
        if holds_classes and (has_areas or not has_classes):
            return index.problem(f'Instance masks hold a class times {base}, plus a number', min(masks), remedy=remedy)
    if masks and not has_classes and all(mask.counts.keys().isdisjoint(_BACKGROUND) for mask in masks.values()):
        index.problem('Instance masks have no background of 0', min(masks), remedy=remedy)


def _class_name(found: _Object, parsed: _ParsedMask, listed: ClassList | None) -> str | None:
    """Returns an object's class, or None if it is background or void."""
    if found.label is None:
        names = [name for name in (listed.names if listed else ()) if folded(name) not in _NO_CLASS]
        if len(names) > 1:
            raise Defect('Objects have no class', remedy='Put a semantic mask of each image in a folder beside them.')
        return names[0] if names else 'object'
    colour = (parsed.class_palette or {}).get(found.label, found.label)
    if found.label == IGNORE_INDEX or colour == VOC_VOID:
        return None
    if listed is None:
        return None if found.label in _BACKGROUND else f'label {label_name(found.label)}'
    name = dict(zip(listed.colours or (), listed.names)).get(colour) or listed.by_number().get(found.label)
    if name is None:
        raise Defect(f'Objects have a label that is not in {listed.file.name}', label_name(found.label))
    return None if folded(name) in _NO_CLASS else name


def _read(index: DatasetIndex[AnnotatedImage], folder: Folder, options: ReadOptions) -> None:
    pairs = pair_with_masks(INSTANCES, folder, index)
    is_cityscapes = bool(pairs) and all(folded(mask.stem).endswith('_instanceids') for mask in pairs.values())
    has_classes = folder.masks.files(INSTANCES) and folder.masks.files(CLASSES) and not is_cityscapes
    class_masks = pair_with_masks(CLASSES, folder, index) if has_classes else {}
    index.labelled = set(pairs)
    splits = listed_splits(folder, index, voc_masks.IMAGE_SET)
    found, objects = list(read_labelled_images(pairs, folder, index, splits)), ObjectCollector(index)
    lists = {} if is_cityscapes else lists_of_masks(class_masks or pairs, folder, index)
    if not lists and (official := voc_masks.official_classes(folder)):
        lists = dict.fromkeys(pairs, official)
    if pairs and not (lists or class_masks or is_cityscapes or index.problems):
        index.note('All objects are of one class, `object`. To name it, add a classes.txt that holds the name.')
    jobs = [(folder.root / pairs[x], folder.root / class_masks[x] if x in class_masks else None) for x, _, _ in found]
    values = {}
    for (image, info, split), parsed in zip(found, map_files(_parse_mask, jobs, 'instance masks')):
        if isinstance(parsed, Defect):
            index.add_defect(parsed, pairs[image])
        elif class_masks and image not in class_masks:
            index.problem('Instance masks have no class mask, though others do', pairs[image])
        elif has_size(image, info, parsed.values.size, pairs[image], index):
            record, values[pairs[image]] = objects.add_image(image, info.size, split), parsed.values
            for each in parsed.objects:
                is_crowd = is_cityscapes and each.value < _PER_CLASS
                with objects.dropping(pairs[image], f'value {label_name(each.value)}'):
                    if is_cityscapes:
                        name = cityscapes.THINGS.get(each.value if is_crowd else each.value // _PER_CLASS)
                    else:
                        name = _class_name(each, parsed, lists.get(image))
                    if name:
                        objects.add(record, objects.label_for(name), mask=each.mask, crowd=is_crowd, area=each.area)
    used = {} if is_cityscapes else {path: mask for path, mask in values.items() if path not in index.test_files}
    if smoothing := mask_values.find_smoothing(used, folder.root):
        index.add_defect(mask_values.SMOOTHED, smoothing[0])
    _require_plain_numbers(used, bool(class_masks), index)
    order = dict.fromkeys(name for listed in distinct(lists.values()) for name in listed.names)
    objects.finish(list(cityscapes.THINGS.values() if is_cityscapes else order))


def _recognises(folder: Folder) -> bool:
    return bool(folder.masks.by_image.get(INSTANCES)) or hold_instance_ids(folder)


FORMAT = Format('instance masks', DETECTION, _recognises, _read)
