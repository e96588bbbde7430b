"""A semantic mask for each image: in a folder of masks, or beside the image with an ending such as _mask."""

from __future__ import annotations

from ..class_lists import find_class_list
from ..folder import Folder
from ..inventory import Inventory
from ..mask_classes import Convention
from ..pairing import CLASSES
from ..records import MaskedImage
from ..semantic import one_mask_each, read_semantic
from .base import SEGMENTATION, Layout, ReadOptions


def _read(inventory: Inventory[MaskedImage], folder: Folder, options: ReadOptions) -> None:
    pairs = one_mask_each(folder.masks.of[CLASSES], folder.masks.orphans[CLASSES], folder, inventory)
    read_semantic(
        pairs, folder, inventory, Convention(find_class_list(folder, inventory), options.ignore_label), options.channels
    )


LAYOUT = Layout('masks', SEGMENTATION, lambda folder: bool(folder.masks.of.get(CLASSES)), _read)
