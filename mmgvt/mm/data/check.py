"""Takes stock of a data folder of any layout."""

from __future__ import annotations

from pathlib import Path

from ...errors import InputError
from ..config import DISTILLATION
from . import class_folders, coco, masks, unlabelled
from .folder import list_files
from .inventory import Inventory


def take_inventory(
    folder: str | Path, task: str | None = None, channels: int | None = None, ignore_label: str | None = None
) -> Inventory:
    """Reads every file once. `task` is told from the layout unless given."""
    root = Path(folder).expanduser().absolute()
    if not root.is_dir():
        raise InputError(f'There is no data folder at {folder}')
    files = list_files(root)
    if task is None:
        task = 'detection' if coco.annotation_files(files) else 'classification'
        task = 'segmentation' if any(map(masks.is_mask, files)) else task
    if ignore_label is not None and task != 'segmentation':
        raise InputError(f'--ignore-label applies to segmentation masks, and this is {task}')
    inventory = Inventory(root, task)
    if task == 'detection':
        coco.read(inventory, files, channels)
    elif task == 'segmentation':
        masks.read(inventory, files, channels, ignore_label)
    elif task == DISTILLATION:
        unlabelled.read(inventory, files)
    else:
        class_folders.read(inventory, files, channels)
    if not inventory.splits.get('train') and not inventory.problems:
        inventory.problem(root, 'it has no training images')
    if task != DISTILLATION:  # which has done so
        inventory.hold_out()
    return inventory
