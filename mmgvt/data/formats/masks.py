"""A semantic mask for each image: in a folder of masks, or beside the image with an ending such as _mask."""

from __future__ import annotations

from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.pairing import CLASSES
from ..records import MaskedImage
from ..validate.class_lists import find_class_list
from ..validate.mask_classes import Convention
from ..validate.semantic import one_mask_each, read_semantic
from .base import SEGMENTATION, Layout, ReadOptions


def _read(index: DatasetIndex[MaskedImage], folder: Folder, options: ReadOptions) -> None:
    pairs = one_mask_each(folder.masks.of[CLASSES], folder.masks.orphans[CLASSES], folder, index)
    convention = Convention(find_class_list(folder, index), options.ignore_label)
    read_semantic(pairs, folder, index, convention, options.channels)


LAYOUT = Layout('masks', SEGMENTATION, lambda folder: bool(folder.masks.of.get(CLASSES)), _read)
