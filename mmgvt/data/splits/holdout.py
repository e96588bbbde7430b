"""Keeping validation images out of training: the one rule for every command."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from pathlib import Path
from typing import Collection, Sequence, Tuple

from ..index import DatasetIndex
from ..io.image_info import ImageInfo, ImageInfoCache, Signature
from ..io.names import TEST, TRAIN, VAL
from ..records import Record
from .duplicates import find_copies, find_lookalikes, group_similar, original_name

SHARE = 0.1
_MAX_SHARE = 0.25  # that chance may give a small set

SplitKey = Tuple[Tuple[int, ...], bytes]  # an image's `_originality` and its `_split_hash`


def _name_hash(image: Path) -> bytes:
    return hashlib.blake2b(image.name.encode(errors='replace'), digest_size=8).digest()


def _split_hash(image: Path, info: ImageInfo) -> bytes:
    """Returns eight pseudo-random bytes for an image: from its content, or its name if only that tells its photo."""
    if '.rf.' in image.name or not info.signature.digest:
        return _name_hash(Path(original_name(image) or image.name))
    return info.split_hash


def _originality(image: Path, info: ImageInfo) -> tuple[int, ...]:
    """Returns a key that is least for the likely original among a photo's copies."""
    is_jpeg = image.suffix.lower() in ('.jpg', '.jpeg')  # cameras write these, and copies are often lossless
    return bool(original_name(image)), len(image.stem), -info.size[0] * info.size[1], not is_jpeg, len(str(image))


def _group_number(keys: Sequence[SplitKey]) -> float:
    """Returns a number from 0 to 1 for a group. It is that of the original, so that adding copies changes nothing."""
    return int.from_bytes(min(keys)[1][4:], 'big') / 2**32


def _choose(records: Sequence[Record], groups: Sequence[int], keys: Sequence[SplitKey]) -> set[int]:
    """Returns the indices of the records to hold out. Each group's hash decides, so more data moves no image."""
    members = defaultdict(list)
    for position, group in enumerate(groups):
        members[group].append(position)
    numbered = sorted((_group_number([keys[i] for i in group]), group) for group in members.values())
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


def ensure_validation_split(index: DatasetIndex, image_infos: ImageInfoCache) -> None:
    """Leaves out training images that are copies of a held-out one, and makes a validation split if there is none."""

    def info(record: Record) -> ImageInfo:
        return image_infos[_relative(record, index)]

    def signed(split: str) -> list[tuple[Path, Signature]]:
        return [(record.image, info(record).signature) for record in index.splits[split]]

    splits = index.splits = {name: list(index.splits.get(name, [])) for name in (TRAIN, VAL, TEST)}
    for name in filter(splits.get, (VAL, TEST)):
        copies = find_copies(signed(TRAIN), signed(name))
        if 2 * len(copies) > len(splits[TRAIN]):
            repeated = find_copies(signed(VAL), signed(TRAIN)) if name == VAL else range(len(splits[TEST]))
            fate = 'its other images join them' if name == VAL else 'it is left out'
            index.note(f'Most training images are in the {name} split too, so that split cannot be trusted: {fate}.')
            role = 'copies of training images' if name == VAL else 'a test split that repeats the training images'
            index.assign(role, (_relative(splits[name][position], index) for position in repeated))
            splits[TRAIN] += [record for position, record in enumerate(splits[name]) if position not in repeated]
            splits[name] = []
            continue
        index.assign('copies of validation or test images', (_relative(splits[TRAIN][x], index) for x in copies))
        for position in sorted(copies):
            index.note(f'Training images are copies of {name} images, and are left out', splits[TRAIN][position].image)
        splits[TRAIN] = [record for position, record in enumerate(splits[TRAIN]) if position not in copies]
    if splits[VAL]:
        for position in sorted(find_lookalikes(*([each for _, each in signed(name)] for name in (VAL, TRAIN)))):
            remedy = 'Scores may be too high: keep the frames of one scene in one split.'
            index.note('Validation images look just like training images', splits[VAL][position].image, remedy=remedy)
    elif splits[TRAIN]:
        _hold_out(index, [info(record) for record in splits[TRAIN]])


def _relative(record: Record, index: DatasetIndex) -> Path:
    return Path(*record.image.parts[len(index.root.parts) :])


def _hold_out(index: DatasetIndex, infos: Sequence[ImageInfo]) -> None:
    """Moves some training images to the validation split. Similar images are parted only if there is no other way."""
    records = index.splits[TRAIN]
    images = [_relative(record, index) for record in records]
    keys = [(_originality(image, info), _split_hash(image, info)) for image, info in zip(images, infos)]
    same, similar = group_similar(images, [info.signature for info in infos])
    chosen = _choose(records, similar, keys) or _choose(records, same, keys)
    if not chosen:
        remedy = 'A class needs two different photos, or put other photos in a folder named val.'
        index.problem('There is no validation split of its own, and no image can be held out as one.', remedy=remedy)
        return
    index.splits[TRAIN] = [record for position, record in enumerate(records) if position not in chosen]
    index.splits[VAL] = [records[position] for position in sorted(chosen)]
    index.photo_groups = {record.image: groups for record, *groups in zip(records, same, similar)}
    index.note(f'{len(chosen)} training images are held out as the validation split.')


def keep_hold_out(index: DatasetIndex, trained_on: Collection[str], held_out: Collection[str]) -> None:
    """Puts the images that a run has used back in the splits that they had, if the folder has no validation split.

    Both arguments are paths within the folder. An image that is new to the run joins the images that it may be a
    copy of. If there are none, it stays where the usual rule put it.
    """
    if not index.is_held_out:
        return
    before = {name: (TRAIN, position) for position, name in enumerate(trained_on)}
    before.update({name: (VAL, position) for position, name in enumerate(held_out)})
    now = [(split, record) for split in (TRAIN, VAL) for record in index.splits.get(split, [])]
    known = [before.get(index.relative(record.image)) for _, record in now]
    groups = [list(enumerate(index.photo_groups[record.image])) for _, record in now]
    homes = {group: place[0] for place, each in zip(known, groups) if place for group in each}
    places = [
        place or (next(filter(None, map(homes.get, each)), split), len(before))
        for (split, _), place, each in zip(now, known, groups)
    ]
    is_changed = any(split != place[0] for (split, _), place in zip(now, places))
    if is_changed and {split for split, _ in places} == {TRAIN, VAL}:
        order = sorted(range(len(now)), key=places.__getitem__)
        index.splits.update({split: [now[i][1] for i in order if places[i][0] == split] for split in (TRAIN, VAL)})
        index.note('The images stay in the splits that the run began with.')
