"""Reading the files in which labelling tools list their classes."""

from __future__ import annotations

import csv
import re
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple, Sequence

from ..findings import Defect
from ..index import LIST, DatasetIndex
from ..io.contents import YOLO
from ..io.folder import Folder
from ..io.images import pack_colours
from ..io.names import (
    CLASS_TABLES,
    COLOUR_LISTS,
    PLAIN_LISTS,
    clean_name,
    folded,
    is_class_list,
    is_image,
    is_split_list,
)
from ..io.text import read_lines

_NAME_THEN_COLOUR = re.compile(r'([^:]*):([^:]*)(?::.*)?')  # CVAT's name:red,green,blue:parts:actions
_COLOUR_THEN_NAME = re.compile(r'(\d+\s+\d+\s+\d+)\s+(.+)')  # as CamVid has it
_HAS_COLOUR = re.compile(r':\s*\d+,\s*\d+,\s*\d+|^\d+\s+\d+\s+\d+\s')
_NUMBERED_NAME = re.compile(r'(\d{1,5})[\s:,;=]+(.+)')
_MAX_LIST_BYTES, _MAX_NAME_WORDS = 1 << 16, 5  # of a file that may be a list of classes
_ALL_LISTS = (*COLOUR_LISTS, *CLASS_TABLES, *PLAIN_LISTS)
_SEPARATORS = ',;\t'
# The words by which a table's header names its columns.
_COLUMNS = dict(name={'class', 'name', 'classname', 'classnames'}, value={'pixelvalue', 'value', 'id', 'index'})
_COLUMNS.update({colour: {colour, colour[0]} for colour in ('red', 'green', 'blue')})


class ClassList(NamedTuple):
    """Class names in order, with their values in a mask or their colours if the file gives those."""

    file: Path
    names: list[str]
    values: list[int] | None = None
    colours: list[int] | None = None

    def by_number(self) -> dict[int, str]:
        return dict(zip(self.values or range(len(self.names)), self.names))


def _unclear(line: str) -> Defect:
    remedy = 'labelmap.txt has lines such as `road:128,64,128::`, and a CSV the columns `Pixel Value` and `Class`.'
    return Defect('Lists of classes have lines that cannot be read', line, remedy)


def _whole_numbers(cells: Sequence[str], count: int, maximum: int, line: str) -> list[int]:
    try:
        numbers = [float(cell) for cell in cells]
    except ValueError:
        raise _unclear(line) from None
    if len(numbers) != count or not all(0 <= number <= maximum and number.is_integer() for number in numbers):
        raise _unclear(line)
    return list(map(int, numbers))


def _colour(cells: Sequence[str], line: str) -> int:
    return int(pack_colours(_whole_numbers(cells, 3, 255, line)))


def _colour_list(file: Path, lines: list[str]) -> ClassList:
    names, colours = [], []
    for line in (line.replace('"', '') for line in lines):
        if found := _COLOUR_THEN_NAME.fullmatch(line):
            colour, name = found.groups()
        elif found := _NAME_THEN_COLOUR.fullmatch(line):
            name, colour = found.groups()
        else:
            name, colour = line, ''  # a labelmap.txt may be a plain list
        names.append(clean_name(name))
        colours.append(_colour(re.split(r'[,;\s]+', colour.strip()), line) if colour.strip() else None)
    if None in colours and any(colours):
        raise _unclear(lines[colours.index(None)])
    return ClassList(file, names, colours=list(filter(None, colours)) or None)


def _table(file: Path, lines: list[str]) -> ClassList:
    """Parses a CSV file. Rows above the header are a title. With no header, the columns are a value and a name."""
    separator = max(_SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    columns = dict(value=0, name=1)
    for number, row in enumerate(rows):
        titles = [re.sub('[^a-z]', '', cell.lower()) for cell in row]
        found = {key: i for key, words in _COLUMNS.items() for i, title in enumerate(titles) if title in words}
        if 'name' in found and ('value' in found or {'red', 'green', 'blue'} <= set(found)):
            columns, rows = found, rows[number + 1 :]
            break
    if short := [row for row in rows if len(row) <= max(columns.values())]:
        raise _unclear(separator.join(short[0]))
    names = [clean_name(row[columns['name']]) for row in rows]
    if 'value' in columns:
        values = [_whole_numbers([row[columns['value']]], 1, 65535, separator.join(row))[0] for row in rows]
        return ClassList(file, names, values)
    colours = [_colour([row[columns[key]] for key in ('red', 'green', 'blue')], separator.join(row)) for row in rows]
    return ClassList(file, names, colours=colours)


def _require_no_gap(lines: list[str]) -> None:
    """Raises a `Defect` for a blank line before a name, unless a blank line follows every name."""
    filled = [number for number, line in enumerate(lines) if line.strip(_SEPARATORS)]
    if filled not in (list(range(len(filled))), list(range(0, 2 * len(filled), 2)) if len(filled) > 2 else None):
        blank = next(position for position, number in enumerate(filled) if number != position)
        remedy = 'Remove the line, or write a name on it if a class has that number.'
        raise Defect(
            'A blank line in the list of classes may or may not count as a class', f'after {blank} name(s)', remedy
        )


def _plain_list(file: Path, lines: list[str]) -> ClassList:
    """Parses a name on each line, or lines such as `1 cat` whose numbers count from 0 or from 1."""
    rows = [(int(found[1]), clean_name(found[2])) for found in map(_NUMBERED_NAME.fullmatch, lines) if found]
    values, names = [value for value, _ in sorted(rows)], [name for _, name in sorted(rows)]
    if len(set(names)) == len(lines) > 1 and values in (list(range(len(lines))), list(range(1, len(lines) + 1))):
        return ClassList(file, names, values)
    return ClassList(file, list(map(clean_name, lines)))


def _parse(file: Path, lines: list[str], is_numbered: bool) -> ClassList:
    lines = [line for line in lines if line.lstrip('"')[:2] != '# ' and line != '__ignore__']
    filled = [line for line in lines if line.strip(_SEPARATORS)]
    if file.suffix.lower() == '.csv':
        return _table(file, filled)
    if folded(file.name) in COLOUR_LISTS or (not is_class_list(file) and any(map(_HAS_COLOUR.search, filled))):
        lines, listed = [x for x in lines if x[:1] != '#'], _colour_list(file, [x for x in filled if x[:1] != '#'])
    else:
        listed = _plain_list(file, filled)
    if is_numbered and not (listed.values or listed.colours):
        _require_no_gap(lines)
    return listed


def require_distinct(names: Sequence[str]) -> None:
    seen = set()
    for class_id, name in enumerate(names):
        if not name or name in seen:
            raise Defect('Classes are unnamed, or repeat a name', f'class {class_id}, {name!r}', 'Rename them.')
        seen.add(name)


def given_lists(folder: Folder) -> list[Path]:
    """Returns the files that --labels names in full, and that can only be lists of classes."""
    given, labels = set(map(folded, folder.given_labels.given)), set(folder.contents.labels[YOLO])
    files = folder.with_suffix('.txt', '.names', '.labels', '.csv', '.yaml', '.yml') if given else []
    return [x for x in files if folded(x.as_posix()) in given and x not in labels and not is_split_list(x)]


def named_lists(folder: Folder, names: Sequence[str] = _ALL_LISTS) -> list[Path]:
    """Returns the files that are named as lists of classes, in the order of `names`. labels.txt may label an image."""
    files = dict.fromkeys([*folder.named(*names), *folder.with_suffix('.names')])
    return [file for file in files if file in folder.contents.lists or not is_class_list(file)]


def possible_lists(folder: Folder) -> list[Path]:
    """Returns the text files of no known purpose that have a few words on each line, as a list of classes has."""
    contents, found = folder.contents, []
    known = {*contents.labels[YOLO], *contents.unread, *contents.no_labels}
    for file in (x for x in folder.with_suffix('.txt') if x not in known and 'imagesets' not in map(folded, x.parts)):
        with suppress(Defect):
            lines = [] if is_split_list(file) else read_lines(folder.root / file, max_bytes=_MAX_LIST_BYTES)
            if lines and all(len(line.split()) <= _MAX_NAME_WORDS for line in lines):
                found.append(file)
    return found


def _read_list(file: Path, folder: Folder, is_numbered: bool) -> ClassList | None:
    lines = read_lines(folder.root / file, keep_blank=True)
    if any(is_image(PurePath(word)) for line in lines[:2] for word in re.split(r'[\s,;]', line)):
        return None  # a labels.txt may list images with their labels
    listed = _parse(file, lines, is_numbered)
    if not listed.names:
        raise Defect('Lists of classes are empty', remedy='Export them again, or remove them.')
    require_distinct(listed.names)
    if any(len(set(keys)) < len(keys) for keys in (listed.values, listed.colours) if keys):
        raise Defect('Classes share a value or a colour', remedy='Their pixels cannot be told apart.')
    return listed


def read_lists(
    folder: Folder, index: DatasetIndex, names: Sequence[str] = _ALL_LISTS, preferred: Sequence[ClassList] = ()
) -> list[ClassList]:
    """Returns the `preferred` lists, and then the folder's others: those that --labels names, or else those of `names`.

    A faulty list is a problem, unless a sound one of a preferred kind lies beside or above it.
    """
    given, lists = given_lists(folder), list(preferred)
    for file in (
        [x for x in given if x.suffix.lower() not in ('.yaml', '.yml')] if given else named_lists(folder, names)
    ):
        try:
            lists += filter(None, [_read_list(file, folder, True)])
        except Defect as defect:
            if given or not any(x.file.parent in file.parents and x.file.name != file.name for x in lists):
                index.assign(LIST, [file])
                index.add_defect(defect, file)
    return lists


def listed_class_names(folder: Folder, index: DatasetIndex | None = None) -> list[str]:
    """Returns the names in the folder's lists of classes, for their order; or none. A faulty list is not reported."""
    given = [file for file in given_lists(folder) if file.suffix.lower() not in ('.yaml', '.yml')]
    files, names = named_lists(folder), []
    for file in given or [file for file in files if folded(file.name) == folded(files[0].name)]:
        with suppress(Defect):
            if listed := _read_list(file, folder, False):
                names += listed.names
                if index:
                    index.assign(LIST, [file])
    return list(dict.fromkeys(names))
