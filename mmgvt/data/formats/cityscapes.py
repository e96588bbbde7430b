"""Cityscapes: leftImg8bit beside gtFine. Its 19 training classes are learned, and every other label is void."""

from __future__ import annotations

from pathlib import Path

from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.masks import CLASSES
from ..io.names import TEST, folded
from ..records import MaskedImage
from ..validate.class_lists import ClassList
from ..validate.label_files import one_for_each
from ..validate.list_scopes import find_class_list
from ..validate.mask_classes import MaskConvention
from ..validate.semantic import read_semantic
from .base import SEGMENTATION, Format, ReadOptions

# By label id, in the order of their training ids.
THINGS = {24: 'person', 25: 'rider', 26: 'car', 27: 'truck', 28: 'bus', 31: 'train', 32: 'motorcycle', 33: 'bicycle'}
_STUFF = {7: 'road', 8: 'sidewalk', 11: 'building', 12: 'wall', 13: 'fence', 17: 'pole', 19: 'traffic light'}
_STUFF.update({20: 'traffic sign', 21: 'vegetation', 22: 'terrain', 23: 'sky'})
NAMES = {**_STUFF, **THINGS}
_LABEL_IDS, _TRAINING_IDS = '_gtfine_labelids', '_gtfine_labeltrainids'


def _masks_with(ending: str, folder: Folder) -> dict[Path, list[Path]]:
    masks_of = folder.masks.by_image.get(CLASSES, {})
    found = {image: [mask for mask in masks if folded(mask.stem).endswith(ending)] for image, masks in masks_of.items()}
    return {image: masks for image, masks in found.items() if masks}


def _recognises(folder: Folder) -> bool:
    return bool(_masks_with(_LABEL_IDS, folder) or _masks_with(_TRAINING_IDS, folder))


def _read(index: DatasetIndex[MaskedImage], folder: Folder, options: ReadOptions) -> None:
    by_label_id, by_training_id = _masks_with(_LABEL_IDS, folder), _masks_with(_TRAINING_IDS, folder)
    if not (by_label_id or by_training_id):  # --format says that masks of other names hold label ids
        by_label_id = folder.masks.by_image[folder.masks.kind_for(CLASSES)]
    firsts = {image: masks[0] for image, masks in {**by_training_id, **by_label_id}.items()}
    class_list = find_class_list(firsts, folder, index)  # CVAT writes this format for any classes, numbered as listed
    is_trained = len(by_training_id) >= len(by_label_id) if class_list is None else not by_label_id
    ending, masks = (_TRAINING_IDS, by_training_id) if is_trained else (_LABEL_IDS, by_label_id)
    if class_list is None:  # the test split's labels are not published, and its masks are blank
        masks = {image: each for image, each in masks.items() if folder.split_of(image) != TEST}
        listed = ClassList(Path('Cityscapes'), list(NAMES.values()), list(range(len(NAMES)) if is_trained else NAMES))
    orphans = [mask for mask in folder.masks.orphans[CLASSES] if folded(mask.stem).endswith(ending)]
    convention = MaskConvention(class_list or listed, options.ignore_label, not (class_list or is_trained))
    read_semantic(one_for_each(masks, orphans, folder, index, 'masks'), folder, index, convention)


FORMAT = Format('Cityscapes', SEGMENTATION, _recognises, _read)
