"""Deciding which of the masks' values are classes, what those are called, and which values are void."""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import Mapping, NamedTuple

from ..index import DatasetIndex
from ..io.images import COLOUR
from ..io.names import folded
from .class_lists import ClassList
from .mask_values import IGNORE_INDEX, VOC_VOID

MAX_CLASSES = IGNORE_INDEX  # mmseg holds labels in a byte
_LEVELS_SHOWN = 8

Counts = Mapping[Path, Mapping[int, int]]  # for each mask, its pixels by value


class MaskConvention(NamedTuple):
    """What a format knows about its masks' values."""

    listed: ClassList | None = None
    void: str | None = None  # as --ignore-label would give it
    ignores_unlisted: bool = False  # every value that is not listed is void


def label_name(label: int) -> str:
    """Formats a label as its number, or as #rrggbb if it is a colour."""
    return f'#{label - COLOUR:06x}' if label >= COLOUR else str(label)


def _looks_like_a_class(others: list[int]) -> bool:
    """Returns whether 255 continues the other values as a grey level, as in 0/255 or 0/128/255 masks."""
    return len(others) < 2 or abs(2 * others[-1] - others[-2] - IGNORE_INDEX) <= 2


def _names_by_value(listed: ClassList, present: list[int], void: str | None, by_colour: bool) -> dict[int, str]:
    if by_colour or listed.values:
        return dict(zip((listed.colours if by_colour else listed.values) or (), listed.names))
    if len(listed.names) == len(present) and void == 'none':
        return dict(zip(present, listed.names))
    # Line n names label n. A list that leaves out an ignored 0 starts at label 1.
    highest = max((value for value in present if value != IGNORE_INDEX), default=0)
    return dict(enumerate(listed.names, int(void == '0' and highest == len(listed.names))))


def _would_erase_a_class(present: list[int], convention: MaskConvention) -> bool:
    listed = convention.listed
    is_listed = listed and (IGNORE_INDEX in (listed.values or ()) or present[0] != 0)
    if convention.void is not None or convention.ignores_unlisted or is_listed or present[-1] != IGNORE_INDEX:
        return False
    return _looks_like_a_class(present[:-1])


def _void_values(names: dict[int, str], convention: MaskConvention, by_colour: bool, index: DatasetIndex) -> set[int]:
    """Returns the values to ignore: that of --ignore-label, and 255 or its VOC colour unless a class has it."""
    listed, void, usual = convention.listed, convention.void, VOC_VOID if by_colour else IGNORE_INDEX
    if void == 'none':
        return set()
    if void is None:
        return set() if listed and usual in (listed.values or listed.colours or ()) else {usual}
    given = {value for value, name in names.items() if void in (label_name(value), folded(name))}
    for value in given if listed else ():
        index.note(f'Label {label_name(value)}, {names[value]!r}, is ignored.')
    if void.isdecimal() and not by_colour:
        given.add(int(void))
    elif by_colour and re.fullmatch('#[0-9a-f]{6}', void):
        given.add(COLOUR + int(void[1:], 16))
    elif not given:
        index.problem(f'--ignore-label {void} is no class of these masks.', remedy='Give a name, or a #rrggbb.')
    return {usual, *given}


def assign_classes(index: DatasetIndex, counts: Counts, convention: MaskConvention, by_colour: bool) -> None:
    """Sets the index's `labels` and `classes`. A value that is neither a class nor void is a problem."""
    present = sorted({value for path in counts if path not in index.test_files for value in counts[path]})
    if convention.listed and by_colour and not convention.listed.colours:
        index.note(f'{convention.listed.file} cannot name the colours of the masks. A labelmap.txt can.')
        convention = convention._replace(listed=None)
    if _would_erase_a_class(present, convention):
        kind = '/'.join(map(str, present)) if len(present) <= _LEVELS_SHOWN else 'grey-level'
        index.problem(
            f'These are {kind} masks, and 255 would be erased as "ignore"',
            next(
                path
                for path, mask_counts in counts.items()
                if IGNORE_INDEX in mask_counts and path not in index.test_files
            ),
            remedy='Pass --ignore-label none to make it a class, or --ignore-label 255 to ignore it.',
        )
        return
    if convention.listed:
        names = _names_by_value(convention.listed, present, convention.void, by_colour)
    else:
        names = {value: label_name(value) if by_colour else f'label {value}' for value in present}
        index.has_class_names = False
    ignored = _void_values(names, convention, by_colour, index)
    names = {value: name for value, name in names.items() if value not in ignored}
    source = convention.listed.file.name if convention.listed else 'the training masks'
    for path, mask_counts in () if convention.ignores_unlisted else counts.items():
        if beyond := list(map(label_name, sorted(mask_counts.keys() - names.keys() - ignored))):
            remedy = f'If {beyond[0]} means void, pass --ignore-label {shlex.quote(beyond[0])}.'
            index.problem(f'Masks hold labels that are not in {source}', path, ', '.join(beyond), remedy)
    index.labels, index.classes = list(names), list(names.values())
    if not 2 <= len(names) <= MAX_CLASSES:
        index.problem(f'The masks have {len(names)} classes; 2 to {MAX_CLASSES} are possible.')
