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
from ..validate.mask_classes import MaskConvention
from ..validate.semantic import pair_with_masks, read_semantic
from .base import SEGMENTATION, Format, ReadOptions

IMAGE_SET = 'Segmentation'
_FOLDER = 'segmentationclass'
_OFFICIAL_NAME = re.compile(r'20(0[7-9]|1[0-2])_\d{6}')  # of an image of the challenge itself
_OFFICIAL_CLASSES = (
    'background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person '
    'pottedplant sheep sofa train tvmonitor'
)


def official_classes(folder: Folder) -> ClassList | None:
    """Returns the classes of the VOC challenge, which ships no list of them, if these are its images."""
    if folder.photos and all(_OFFICIAL_NAME.fullmatch(image.stem) for image in folder.photos):
        return ClassList(Path("VOC's classes"), _OFFICIAL_CLASSES.split())
    return None


def _rank(mask: Path) -> tuple[int, bool]:
    """Ranks a mask lowest if it is in SegmentationClass itself, and not in a folder such as SegmentationClassAug."""
    names = [len(part) for part in mask.parts[:-1] if folded(part).startswith(_FOLDER)]
    return (min(names), False) if names and mask.suffix.lower() != '.npy' else (1 << 16, not names)


def _recognises(folder: Folder) -> bool:
    return any(not _rank(mask)[1] for masks in folder.masks.by_image.get(CLASSES, {}).values() for mask in masks)


def _read(index: DatasetIndex[MaskedImage], folder: Folder, options: ReadOptions) -> None:
    masks = {image: [min(candidates, key=_rank)] for image, candidates in folder.masks.by_image[CLASSES].items()}
    pairs = pair_with_masks(masks, folder.masks.orphans[CLASSES], folder, index)
    convention = MaskConvention(find_class_list(folder, index) or official_classes(folder), options.ignore_label)
    read_semantic(pairs, folder, index, convention, listed_splits(folder, index, IMAGE_SET))


FORMAT = Format('Pascal VOC masks', SEGMENTATION, _recognises, _read)
