"""Reads the pairs of images and masks that any segmentation layout finds, and settles their classes."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from .class_lists import ClassList
from .examining import examine, has_size
from .findings import Defect, Findings
from .folder import Folder
from .images import COLOUR, read_labels
from .inventory import Inventory
from .label_files import labelled_pictures
from .mask_values import (
    IGNORED,
    SMOOTHED,
    VOC_VOID,
    MaskValues,
    are_numbered_objects,
    find_smoothing,
    goes_by_colour,
    values_of,
)
from .names import TEST, TRAIN, folded
from .records import MaskedImage

MAX_CLASSES = IGNORED  # mmseg holds labels in a byte
BLACK_AND_WHITE, MID_GREY = [0, 255], 128
_LEVELS_SHOWN, _SHARES_SHOWN = 8, 40


class Convention(NamedTuple):
    """What a layout knows of its masks' values."""

    listed: ClassList | None = None
    void: str | None = None  # as --ignore-label would give it
    ignores_the_rest: bool = False  # every value that is not listed is void


def name_of(label: int) -> str:
    """A value, or a colour as #rrggbb."""
    return f'#{label - COLOUR:06x}' if label >= COLOUR else str(label)


def one_mask_each(
    masks_of: Mapping[Path, Sequence[Path]], orphans: Sequence[Path], folder: Folder, inventory: Inventory
) -> dict[Path, Path]:
    """From image to mask. labelme writes each mask as a picture and as an array, and the picture is taken."""
    pairs: dict[Path, Path] = {}
    images_of: dict[Path, Path] = {}
    for image, masks in masks_of.items():
        masks = [mask for mask in masks if mask.suffix.lower() != '.npy'] or masks
        if len(masks) > 1:
            inventory.problem('Images have two masks', image, f'{masks[0]} and {masks[1]}', 'Keep one of each.')
        elif images_of.setdefault(masks[0], image) != image:
            inventory.problem('Masks fit several images', masks[0], f'{images_of[masks[0]]} or {image}', 'Rename them.')
        else:
            pairs[image] = masks[0]
    lost = Findings()
    for mask in (mask for mask in orphans if folder.split_of(mask) != TEST):
        lost.add('Masks have no image of their name', mask.as_posix(), remedy='Add the missing images.')
    inventory.tolerate(lost, len(pairs) + len(orphans), 'masks')
    return pairs


def read_semantic(
    pairs: Mapping[Path, Path],
    folder: Folder,
    inventory: Inventory[MaskedImage],
    convention: Convention,
    channels: int | None,
    listed_splits: Mapping[Path, str] | None = None,
) -> None:
    """Fills the inventory from a mapping of images to masks."""
    found = list(labelled_pictures(pairs, folder, inventory, channels, listed_splits))
    masks: dict[Path, MaskValues] = {}
    splits: dict[Path, str] = {}
    for (image, picture, split), values in zip(
        found, examine(values_of, [folder.root / pairs[x[0]] for x in found], 'masks')
    ):
        if isinstance(values, Defect):
            inventory.refuse(values, pairs[image])
        elif has_size(image, picture, values.size, pairs[image], inventory):
            masks[pairs[image]], splits[image] = values, split
    used = {path: mask for path, mask in masks.items() if path not in inventory.test_files}
    if not used:
        return
    by_colour = goes_by_colour(used, convention.listed, inventory)
    counts = {path: mask.by_colour() if by_colour else mask.counts for path, mask in masks.items()}
    smoothing = None if convention.ignores_the_rest else find_smoothing(used, folder.root)
    if smoothing and smoothing[1]:
        inventory.is_smoothed, convention = True, convention._replace(void='none')
        inventory.note(
            'The masks are black and white with smoothed edges. Each pixel is read as the nearer of the two.'
        )
        for path, own in counts.items():
            counts[path] = Counter()
            for value, count in own.items():
                counts[path][BLACK_AND_WHITE[value >= MID_GREY]] += count
    elif smoothing and not _are_all_listed(counts[smoothing[0]], convention.listed, used[smoothing[0]]):
        inventory.refuse(SMOOTHED, smoothing[0])
        return
    if not convention.listed and are_numbered_objects(used.values()):
        remedy = 'To learn the objects, use a detection config. If the values are classes, name them in classes.txt.'
        inventory.problem('Each mask counts 1, 2, 3 and on, as instance masks number their objects.', remedy=remedy)
    _settle_classes(inventory, counts, convention, by_colour)

    classes = {value: label for label, value in enumerate(inventory.labels)}
    pixels: Counter[int] = Counter()
    for image, split in splits.items():
        own = counts[pairs[image]]
        shown = [classes[value] for value in own if value in classes]
        inventory.splits.setdefault(split, []).append(
            MaskedImage(folder.root / image, folder.root / pairs[image], shown)
        )
        pixels.update(own if split == TRAIN else {})
    _note_shares(inventory, pixels)


def _are_all_listed(counts: Mapping[int, int], listed: ClassList | None, mask: MaskValues) -> bool:
    """Thin classes are no blends if the list of classes has them."""
    known = set(listed.colours or ()) | set(listed.values or range(len(listed.names) + 1)) if listed else set()
    return not mask.is_lossy and counts.keys() <= known | {IGNORED, VOC_VOID}


def _looks_like_a_class(others: list[int]) -> bool:
    """255 is a grey level, not "ignore", in masks such as 0/255 or 0/128/255."""
    return len(others) < 2 or abs(2 * others[-1] - others[-2] - IGNORED) <= 2


def _names_by_value(listed: ClassList, present: list[int], void: str | None, by_colour: bool) -> dict[int, str]:
    if by_colour or listed.values:
        return dict(zip((listed.colours if by_colour else listed.values) or (), listed.names))
    if len(listed.names) == len(present) and void == 'none':
        return dict(zip(present, listed.names))
    # Line n names label n. A list that leaves out an ignored 0 starts at label 1.
    highest = max((value for value in present if value != IGNORED), default=0)
    return dict(enumerate(listed.names, int(void == '0' and highest == len(listed.names))))


def _settle_classes(
    inventory: Inventory, counts: Mapping[Path, Mapping[int, int]], convention: Convention, by_colour: bool
) -> None:
    listed, void = convention.listed, convention.void
    present = sorted({value for path, own in counts.items() if path not in inventory.test_files for value in own})
    if listed and by_colour and not listed.colours:
        inventory.note(f'{listed.file} gives no colours, so it cannot name those of the masks. A labelmap.txt can.')
        listed = None
    if listed:
        names = _names_by_value(listed, present, void, by_colour)
    else:
        names = {value: name_of(value) if by_colour else f'label {value}' for value in present}
    usual = VOC_VOID if by_colour else IGNORED
    is_named = listed is not None and usual in names and (listed.values or listed.colours)
    is_doubtful = void is None and present[-1] == IGNORED and not is_named and not convention.ignores_the_rest
    if is_doubtful and _looks_like_a_class(present[:-1]) and (listed is None or present[0] == 0):
        kind = '/'.join(map(str, present)) if len(present) <= _LEVELS_SHOWN else 'grey-level'
        inventory.problem(
            f'These are {kind} masks, and 255 would be erased as "ignore"',
            next(path for path, own in counts.items() if IGNORED in own),
            remedy='Pass --ignore-label none to make it a class, or --ignore-label 255 to ignore it.',
        )
        return
    ignored = set() if void == 'none' or (is_named and void is None) else {usual}
    if void not in (None, 'none'):
        spelt = {
            value for value in (*names, *present) if folded(str(void)) in (name_of(value), folded(names.get(value, '')))
        }
        if not spelt and not (str(void).isdecimal() and not by_colour):
            inventory.problem(f'--ignore-label {void} is no class of these masks.', remedy='Give a name, or a #rrggbb.')
        for value in spelt & names.keys() if listed else ():
            inventory.note(f'Label {name_of(value)}, {names[value]!r}, is ignored.')
        ignored |= spelt
    names = {value: name for value, name in names.items() if value not in ignored}
    for path, own in ({} if convention.ignores_the_rest else counts).items():
        if beyond := sorted(own.keys() - names.keys() - ignored):
            source = listed.file.name if listed else 'the training masks'
            remedy = f'If {name_of(beyond[0])} means void, pass --ignore-label {name_of(beyond[0])}.'
            inventory.problem(
                f'Masks hold labels that are not in {source}', path, ', '.join(map(name_of, beyond)), remedy
            )
    inventory.labels, inventory.classes = list(names), list(names.values())
    if not 2 <= len(names) <= MAX_CLASSES:
        inventory.problem(f'The masks have {len(names)} classes; 2 to {MAX_CLASSES} are possible.')


def _note_shares(inventory: Inventory, pixels: Mapping[int, int]) -> None:
    total = sum(pixels.values())
    if total and inventory.labels:
        commonest = sorted(sorted(pixels, key=lambda value: -pixels[value])[:_SHARES_SHOWN])
        shares = (
            f'{name_of(x)}: {pixels[x] / total:.1%}' + ('' if x in inventory.labels else ' (ignored)')
            for x in commonest
        )
        inventory.note(f'Training pixels by label: {", ".join(shares)}')
        if unseen := [name for name, count in inventory.counts(TRAIN).items() if not count]:
            inventory.note(
                f'{len(unseen)} classes are in no training mask, and cannot be learned: {unseen[:_LEVELS_SHOWN]}'
            )


def read_classes(path: Path, labels: Sequence[int], is_smoothed: bool = False) -> np.ndarray:
    """(H, W) bytes: the place in `labels` of each pixel's value, or IGNORED."""
    values = read_labels(path, by_colour=max(labels, default=0) >= COLOUR)
    if is_smoothed:
        return (values >= MID_GREY).astype(np.uint8)
    table = np.full(COLOUR if max(labels, default=0) >= COLOUR else 1 << 16, IGNORED, np.uint8)
    table[[label % COLOUR for label in labels]] = range(len(labels))
    return table[values % len(table)]
