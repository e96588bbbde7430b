"""The images of any folder, for distillation. Masks, test images and validation images are never trained on."""

from __future__ import annotations

from pathlib import Path

from ...errors import InputError
from ..folder import is_image, list_files, split_of
from ..images import examine_images
from ..inventory import SPLITS, Inventory
from ..records import Record
from . import coco
from .base import DISTILLATION, Layout, ReadOptions
from .masks import is_mask

MOST_SCORED = 1000


def find(inventory: Inventory[Record], files: list[Path]) -> None:
    """Opens no image. It holds out what `--data` holds out, so that a later score is of images that are new."""
    listed = coco.held_out_images(inventory, files)
    images = list(filter(is_image, files))
    splits: dict[str, list[Record]] = dict(train=[], val=[], test=[], masks=[])
    for path in images:
        split = 'masks' if is_mask(path) else listed.get(path) or split_of(path.parts[:-1]) or 'train'
        splits[split].append(Record(inventory.root / path))
    for name, what in ('masks', 'in folders of masks'), ('test', 'of the test split'):
        if splits[name]:
            inventory.notes.append(f'{len(splits[name])} files {what} are left out, such as {splits[name][0].image}.')
    inventory.splits = {split: splits[split] for split in SPLITS}
    inventory.hold_out()
    held_out = inventory.splits['val']
    inventory.splits['val'] = held_out[:: max(1, -(-len(held_out) // MOST_SCORED))]


def list_images(folder: str | Path) -> dict[str, list[Path]]:
    """The training and the validation images below a folder."""
    inventory: Inventory[Record] = Inventory(Path(folder).expanduser().absolute())
    if not inventory.root.is_dir():
        raise InputError(f'There is no data folder at {folder}')
    find(inventory, list_files(inventory.root))
    if inventory.problems or not inventory.splits['train']:
        raise InputError('\n'.join(inventory.problems) or f'{folder} has no training images')
    return {split: [record.image for record in records] for split, records in inventory.splits.items()}


def _read(inventory: Inventory[Record], files: list[Path], options: ReadOptions) -> None:
    find(inventory, files)
    examine_images([record.image for split in SPLITS for record in inventory.splits[split]], inventory, 3)
    if not inventory.is_rgb:
        inventory.problems = [f'{inventory.root}: a teacher takes 8-bit colour or grey images, and these are not']


LAYOUT = Layout('unlabelled images', DISTILLATION, lambda files: True, _read)
