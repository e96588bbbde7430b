"""A semantic mask for each image: in a folder of masks, or beside the image with an ending such as _mask."""

from __future__ import annotations

from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.masks import CLASSES
from ..records import MaskedImage
from ..validate.list_scopes import find_class_list
from ..validate.mask_classes import MaskConvention
from ..validate.semantic import pair_with_masks, read_semantic
from .base import SEGMENTATION, Format, ReadOptions


def _read(index: DatasetIndex[MaskedImage], folder: Folder, options: ReadOptions) -> None:
    pairs = pair_with_masks(CLASSES, folder, index)
    convention = MaskConvention(find_class_list(pairs, folder, index), options.ignore_label)
    read_semantic(pairs, folder, index, convention)


FORMAT = Format('masks', SEGMENTATION, lambda folder: bool(folder.masks.by_image.get(CLASSES)), _read)
