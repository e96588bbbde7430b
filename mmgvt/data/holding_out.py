"""Keeping validation images out of training: the one rule for every command."""

from __future__ import annotations

import hashlib
import zlib
from collections import Counter, defaultdict
from pathlib import Path
from typing import Sequence

from .copies import Signature, group_copies, original_name
from .examining import Pictures
from .inventory import Inventory
from .names import TEST, TRAIN, VAL
from .records import Record

SHARE = 0.1
_LARGEST_SHARE = 0.25  # that chance may give a small set


def _lot(image: Path, signature: Signature) -> bytes:
    """Eight bytes that are as good as random, and the same for a photo whatever it is called and whatever is beside."""
    key = original_name(image) if '.rf.' in image.name else None
    return hashlib.blake2b((key or '').encode() or signature.pixels or image.name.encode(errors='replace')).digest()[:8]


def _draw(lots: Sequence[bytes]) -> float:
    """For a group of copies, a number from 0 to 1. One half of a lot picks the copy, and the other is its number."""
    return int.from_bytes(min(lots)[4:], 'big') / 2**32


def _choose(records: Sequence[Record], groups: Sequence[int], lots: Sequence[bytes]) -> set[int]:
    """The places of the records to hold out. Each group's own draw decides, so more data moves no image."""
    members = defaultdict(list)
    for place, group in enumerate(groups):
        members[group].append(place)
    draws = sorted((_draw([lots[place] for place in places]), places) for places in members.values())
    left = Counter(label for record in records for label in record.usable_labels())
    chosen: set[int] = set()
    shows_something = not left
    for draw, places in draws:
        if chosen and shows_something and (draw >= SHARE or len(chosen) >= _LARGEST_SHARE * len(records)):
            break
        taken = Counter(label for place in places for label in records[place].usable_labels())
        is_wanted = draw < SHARE or taken or not left
        if is_wanted and len(chosen) + len(places) < len(records) and all(left[x] > taken[x] for x in taken):
            chosen.update(places)
            left -= taken
            shows_something |= bool(taken)
    return chosen if shows_something else set()


def settle_validation(inventory: Inventory, pictures: Pictures) -> None:
    """Leaves out training images that copy a held-out one. Where there is no validation split, makes one."""
    splits = [inventory.splits.setdefault(name, []) for name in (TRAIN, VAL, TEST)]
    records = [record for split in splits for record in split]
    images = [Path(*record.image.parts[len(inventory.root.parts) :]) for record in records]
    signatures = [pictures[image].signature for image in images]
    sure, alike = group_copies(images, signatures)
    first_with: dict[Path, int] = {}
    sure = [first_with.setdefault(image, group) for image, group in zip(images, sure)]  # one file in two splits
    training, validation = range(len(splits[0])), range(len(splits[0]), len(splits[0]) + len(splits[1]))

    for name, places in (VAL, validation), (TEST, range(validation.stop, len(records))):
        held = {sure[place] for place in places}
        kept = [place for place in training if sure[place] not in held]
        if 2 * len(kept) >= len(training):
            for place in sorted(set(training) - set(kept)):
                inventory.note(f'Training images are copies of {name} images, and are left out', images[place])
            training = kept  # type: ignore[assignment]
        else:
            inventory.note(f'Most training images are in the {name} split too, so that split is not used.')
            inventory.splits[name] = []
    if inventory.splits[VAL]:
        trained = {alike[place] for place in training}
        for place in (place for place in validation if alike[place] in trained):
            remedy = 'Scores may be too high: keep the frames of one scene in one split.'
            inventory.note('Validation images look just like training images', images[place], remedy=remedy)
    inventory.splits[TRAIN] = [records[place] for place in training]
    if training and not inventory.splits[VAL]:
        lots = [_lot(images[place], signatures[place]) for place in training]
        _hold_out(inventory, [[groups[place] for place in training] for groups in (alike, sure)], lots)


def _hold_out(inventory: Inventory, groupings: Sequence[Sequence[int]], lots: Sequence[bytes]) -> None:
    records = inventory.splits[TRAIN]
    chosen = next(filter(None, (_choose(records, groups, lots) for groups in groupings)), None)
    if not chosen:
        inventory.problem(
            'There is no validation split, and no image can be held out as one.',
            remedy='Each class needs two different photos, or put some images in a folder named val.',
        )
        return
    inventory.splits[TRAIN] = [record for place, record in enumerate(records) if place not in chosen]
    inventory.splits[VAL] = [records[place] for place in sorted(chosen)]
    inventory.note(f'There is no validation split, so {len(chosen)} training images are held out as one.')


def format_1_validation(images: Sequence[Path]) -> set[Path]:
    """The tenth that a distillation of format 1 held out. Its work folder keeps no list of them."""
    ranked = sorted(images, key=lambda image: zlib.crc32(image.name.encode(errors='replace')))
    return set(ranked[: max(1, len(images) // 10)])
