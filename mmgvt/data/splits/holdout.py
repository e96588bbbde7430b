"""Keeping validation images out of training: the one rule for every command."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple, Sequence

from ..index import DatasetIndex
from ..io.image_info import Picture, Pictures
from ..io.names import TEST, TRAIN, VAL
from ..records import Record
from .duplicates import group_copies, original_name

SHARE = 0.1
_LARGEST_SHARE = 0.25  # that chance may give a small set


def _by_name(image: Path) -> bytes:
    return hashlib.blake2b(image.name.encode(errors='replace'), digest_size=8).digest()


def _lot(image: Path, picture: Picture) -> bytes:
    """Eight bytes that are as good as random. They come from the file, unless only its name tells its photo."""
    if '.rf.' in image.name or not picture.signature.pixels:
        return _by_name(Path(original_name(image) or image.name))
    return picture.lot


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


class _Entry(NamedTuple):
    record: Record
    image: Path
    sure: int  # its group of sure copies
    alike: int  # and of images that look the same
    lot: bytes


def _entries(index: DatasetIndex, pictures: Pictures) -> dict[str, list[_Entry]]:
    listed = [(name, record) for name in (TRAIN, VAL, TEST) for record in index.splits.get(name, [])]
    images = [Path(*record.image.parts[len(index.root.parts) :]) for _, record in listed]
    groups = group_copies(images, [pictures[image].signature for image in images])
    entries: dict[str, list[_Entry]] = {TRAIN: [], VAL: [], TEST: []}
    first_with: dict[Path, int] = {}  # for one file that is in two splits
    for (name, record), image, sure, alike in zip(listed, images, *groups):
        lot = _lot(image, pictures[image])
        entries[name].append(_Entry(record, image, first_with.setdefault(image, sure), alike, lot))
    return entries


def _held_out(training: Sequence[_Entry]) -> set[int]:
    """Images that only look the same are parted if nothing else can be held out."""
    records, lots = [entry.record for entry in training], [entry.lot for entry in training]
    groupings = [entry.alike for entry in training], [entry.sure for entry in training]
    return next(filter(None, (_choose(records, groups, lots) for groups in groupings)), set())


def settle_validation(index: DatasetIndex, pictures: Pictures) -> None:
    """Leaves out training images that copy a held-out one. Where there is no validation split, makes one."""
    entries, given = _entries(index, pictures), list(index.splits.get(VAL, []))
    for name in VAL, TEST:
        held = {entry.sure for entry in entries[name]}
        copies = [entry for entry in entries[TRAIN] if entry.sure in held]
        if 2 * len(copies) > len(entries[TRAIN]):
            index.note(f'Most training images are in the {name} split too, so that split cannot be trusted.')
            entries[name] = []
            continue
        for entry in copies:
            index.note(f'Training images are copies of {name} images, and are left out', entry.image)
        entries[TRAIN] = [entry for entry in entries[TRAIN] if entry.sure not in held]
    trained = {entry.alike for entry in entries[TRAIN]}
    for entry in (entry for entry in entries[VAL] if entry.alike in trained):
        remedy = 'Scores may be too high: keep the frames of one scene in one split.'
        index.note('Validation images look just like training images', entry.image, remedy=remedy)
    index.splits = {name: [entry.record for entry in own] for name, own in entries.items()}
    if entries[TRAIN] and not entries[VAL]:
        _hold_out(index, entries[TRAIN], given)


def _hold_out(index: DatasetIndex, training: Sequence[_Entry], given: list[Record]) -> None:
    records, chosen = index.splits[TRAIN], _held_out(training)
    if not chosen:  # each class has one photo, in however many copies
        chosen = set() if given else _choose(records, range(len(records)), [_by_name(x.image) for x in training])
        if not (given or chosen):
            remedy = 'Each class needs two images, or put some in a folder named val.'
            index.problem('There is no validation split, and no image can be held out as one.', remedy=remedy)
            return
        index.note('There are too few different photos to validate on new ones, so scores will mean nothing.')
    index.splits[TRAIN] = [record for place, record in enumerate(records) if place not in chosen]
    index.splits[VAL] = [records[place] for place in sorted(chosen)] or given
    if chosen:
        index.note(f'{len(chosen)} training images are held out as the validation split.')
