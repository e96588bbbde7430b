"""Pascal VOC's SegmentationClass, as CVAT, Datumaro and labelme also write it, with the lists in ImageSets."""

from __future__ import annotations

import re
from pathlib import Path

from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.names import folded
from ..io.pairing import CLASSES
from ..records import MaskedImage
from ..splits.declared import listed_splits
from ..validate.class_lists import ClassList, find_class_list
from ..validate.mask_classes import Convention
from ..validate.semantic import one_mask_each, read_semantic
from .base import SEGMENTATION, Layout, ReadOptions

IMAGE_SET = 'Segmentation'
_FOLDER = 'segmentationclass'
_OWN_NAME = re.compile(r'20(0[7-9]|1[0-2])_\d{6}')  # of an image of the challenge itself
_OWN_CLASSES = (
    'background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person '
    'pottedplant sheep sofa train tvmonitor'
)


def own_classes(folder: Folder) -> ClassList | None:
    """The challenge's classes, if these are its images. It ships no list of them."""
    if folder.photos and all(_OWN_NAME.fullmatch(image.stem) for image in folder.photos):
        return ClassList(Path("VOC's classes"), _OWN_CLASSES.split())
    return None


def _rank(mask: Path) -> tuple[int, bool]:
    """Least for the folder SegmentationClass itself, beside which there may be a SegmentationClassAug."""
    names = [len(part) for part in mask.parts[:-1] if folded(part).startswith(_FOLDER)]
    return (min(names), False) if names and mask.suffix.lower() != '.npy' else (1 << 16, not names)


def _recognises(folder: Folder) -> bool:
    return any(not _rank(mask)[1] for masks in folder.masks.of.get(CLASSES, {}).values() for mask in masks)


def _read(index: DatasetIndex[MaskedImage], folder: Folder, options: ReadOptions) -> None:
    masks = {image: [min(own, key=_rank)] for image, own in folder.masks.of[CLASSES].items()}
    pairs = one_mask_each(masks, folder.masks.orphans[CLASSES], folder, index)
    convention = Convention(find_class_list(folder, index) or own_classes(folder), options.ignore_label)
    read_semantic(pairs, folder, index, convention, options.channels, listed_splits(folder, index, IMAGE_SET))


LAYOUT = Layout('Pascal VOC masks', SEGMENTATION, _recognises, _read)
