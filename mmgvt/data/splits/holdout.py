"""Keeping validation images out of training: the one rule for every command."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple, Sequence

from ..index import DatasetIndex
from ..io.image_info import ImageInfo, ImageInfoCache
from ..io.names import TEST, TRAIN, VAL
from ..records import Record
from .duplicates import group_duplicates, original_name

SHARE = 0.1
_MAX_SHARE = 0.25  # that chance may give a small set


def _name_hash(image: Path) -> bytes:
    return hashlib.blake2b(image.name.encode(errors='replace'), digest_size=8).digest()


def _split_hash(image: Path, info: ImageInfo) -> bytes:
    """Returns eight pseudo-random bytes for an image: from its content, or its name if only that tells its photo."""
    if '.rf.' in image.name or not info.signature.digest:
        return _name_hash(Path(original_name(image) or image.name))
    return info.split_hash


def _group_number(split_hashes: Sequence[bytes]) -> float:
    """Returns a number from 0 to 1 for a group. One half of a hash picks a member, and the other is its number."""
    return int.from_bytes(min(split_hashes)[4:], 'big') / 2**32


def _choose(records: Sequence[Record], groups: Sequence[int], split_hashes: Sequence[bytes]) -> set[int]:
    """Returns the indices of the records to hold out. Each group's hash decides, so more data moves no image."""
    members = defaultdict(list)
    for position, group in enumerate(groups):
        members[group].append(position)
    numbered = sorted((_group_number([split_hashes[i] for i in group]), group) for group in members.values())
    left = Counter(label for record in records for label in record.usable_labels())
    chosen: set[int] = set()
    shows_something = not left
    for number, positions in numbered:
        if chosen and shows_something and (number >= SHARE or len(chosen) >= _MAX_SHARE * len(records)):
            break
        taken = Counter(label for position in positions for label in records[position].usable_labels())
        is_wanted = number < SHARE or taken or not left
        if is_wanted and len(chosen) + len(positions) < len(records) and all(left[x] > taken[x] for x in taken):
            chosen.update(positions)
            left -= taken
            shows_something |= bool(taken)
    return chosen if shows_something else set()


class _Entry(NamedTuple):
    record: Record
    image: Path
    duplicate_group: int  # shared with its duplicates
    similar_group: int  # shared with the images that look the same too
    split_hash: bytes


def _entries(index: DatasetIndex, image_infos: ImageInfoCache) -> dict[str, list[_Entry]]:
    listed = [(name, record) for name in (TRAIN, VAL, TEST) for record in index.splits.get(name, [])]
    images = [Path(*record.image.parts[len(index.root.parts) :]) for _, record in listed]
    groups = group_duplicates(images, [image_infos[image].signature for image in images])
    entries: dict[str, list[_Entry]] = {TRAIN: [], VAL: [], TEST: []}
    first_with: dict[Path, int] = {}  # for one file that is in two splits
    for (name, record), image, duplicate_group, similar_group in zip(listed, images, *groups):
        split_hash = _split_hash(image, image_infos[image])
        duplicate_group = first_with.setdefault(image, duplicate_group)
        entries[name].append(_Entry(record, image, duplicate_group, similar_group, split_hash))
    return entries


def ensure_validation_split(index: DatasetIndex, image_infos: ImageInfoCache) -> None:
    """Leaves out training images that duplicate a held-out one, and makes a validation split if there is none."""
    entries, given = _entries(index, image_infos), list(index.splits.get(VAL, []))
    for name in VAL, TEST:
        held = {entry.duplicate_group for entry in entries[name]}
        copies = [entry for entry in entries[TRAIN] if entry.duplicate_group in held]
        if 2 * len(copies) > len(entries[TRAIN]):
            index.note(f'Most training images are in the {name} split too, so that split cannot be trusted.')
            entries[name] = []
            continue
        for entry in copies:
            index.note(f'Training images are copies of {name} images, and are left out', entry.image)
        entries[TRAIN] = [entry for entry in entries[TRAIN] if entry.duplicate_group not in held]
    trained = {entry.similar_group for entry in entries[TRAIN]}
    for entry in (entry for entry in entries[VAL] if entry.similar_group in trained):
        remedy = 'Scores may be too high: keep the frames of one scene in one split.'
        index.note('Validation images look just like training images', entry.image, remedy=remedy)
    index.splits = {name: [entry.record for entry in split_entries] for name, split_entries in entries.items()}
    if entries[TRAIN] and not entries[VAL]:
        _hold_out(index, entries[TRAIN], given)


def _hold_out(index: DatasetIndex, training: Sequence[_Entry], given: list[Record]) -> None:
    """Moves some training images to the validation split. Similar images are parted only if there is no other way."""
    records, split_hashes = index.splits[TRAIN], [entry.split_hash for entry in training]
    chosen = _choose(records, [entry.similar_group for entry in training], split_hashes)
    chosen = chosen or _choose(records, [entry.duplicate_group for entry in training], split_hashes)
    if not chosen:  # each class has one photo, in however many copies
        chosen = set() if given else _choose(records, range(len(records)), [_name_hash(x.image) for x in training])
        if not (given or chosen):
            remedy = 'Each class needs two images, or put some in a folder named val.'
            index.problem('There is no validation split, and no image can be held out as one.', remedy=remedy)
            return
        index.note('There are too few different photos to validate on new ones, so scores will mean nothing.')
    index.splits[TRAIN] = [record for position, record in enumerate(records) if position not in chosen]
    index.splits[VAL] = [records[position] for position in sorted(chosen)] or given
    if chosen:
        index.note(f'{len(chosen)} training images are held out as the validation split.')
