"""Pascal VOC's SegmentationClass, as CVAT, Datumaro and labelme also write it, with the lists in ImageSets."""

from __future__ import annotations

import re
from pathlib import Path

from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.masks import CLASSES, VOC_FOLDER
from ..io.names import folded
from ..records import MaskedImage
from ..splits.declared import listed_splits
from ..validate.class_lists import ClassList
from ..validate.list_scopes import find_class_list
from ..validate.mask_classes import MaskConvention
from ..validate.semantic import pair_with_masks, read_semantic
from .base import SEGMENTATION, Format, ReadOptions

IMAGE_SET = 'Segmentation'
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


def _recognises(folder: Folder) -> bool:
    masks = (mask for masks in folder.masks.by_image[CLASSES].values() for mask in masks)
    return any(folded(name).startswith(VOC_FOLDER) for mask in masks for name in mask.parts[:-1])


def _read(index: DatasetIndex[MaskedImage], folder: Folder, options: ReadOptions) -> None:
    pairs = pair_with_masks(CLASSES, folder, index)
    convention = MaskConvention(find_class_list(pairs, folder, index) or official_classes(folder), options.ignore_label)
    read_semantic(pairs, folder, index, convention, listed_splits(folder, index, IMAGE_SET))


FORMAT = Format('Pascal VOC masks', SEGMENTATION, _recognises, _read)
