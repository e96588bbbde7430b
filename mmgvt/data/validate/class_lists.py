"""Reading the files in which labelling tools list their classes."""

from __future__ import annotations

import csv
import re
from pathlib import Path, PurePath
from typing import NamedTuple, Sequence

from ..findings import Defect
from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.images import pack_colours
from ..io.names import clean_name, folded, is_image
from ..io.text import read_lines

PLAIN_LISTS = ('classes.txt', 'class_names.txt', 'labels.txt', 'obj.names', 'classes.names', '_darknet.labels')
_COLOUR_LISTS, _TABLES = ('labelmap.txt', 'label_colors.txt'), ('_classes.csv', 'class_dict.csv')
_NAME_THEN_COLOUR = re.compile(r'([^:]*):([^:]*)(?::.*)?')  # CVAT's name:red,green,blue:parts:actions
_COLOUR_THEN_NAME = re.compile(r'(\d+\s+\d+\s+\d+)\s+(.+)')  # as CamVid has it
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


def _parse(file: Path, lines: list[str]) -> ClassList:
    lines = [x for x in lines if x.lstrip('"')[:2] != '# ' and x != '__ignore__' and x.strip(_SEPARATORS)]
    if folded(file.name) in _TABLES:
        return _table(file, lines)
    if folded(file.name) in _COLOUR_LISTS:
        return _colour_list(file, [line for line in lines if not line.startswith('#')])
    return ClassList(file, list(map(clean_name, lines)))


def require_distinct(names: Sequence[str]) -> None:
    seen = set()
    for class_id, name in enumerate(names):
        if not name or name in seen:
            raise Defect('Classes are unnamed, or repeat a name', f'class {class_id}, {name!r}', 'Rename them.')
        seen.add(name)


def find_class_list(
    folder: Folder, index: DatasetIndex, names: Sequence[str] = (*_COLOUR_LISTS, *_TABLES, *PLAIN_LISTS)
) -> ClassList | None:
    """Returns the folder's list of classes, or None. A faulty list is a problem, and so are copies that disagree."""
    files = folder.named(*names)
    lists = []
    for file in (file for file in files if folded(file.name) == folded(files[0].name)):
        try:
            lines = read_lines(folder.root / file)
            if any(is_image(PurePath(word)) for line in lines[:2] for word in re.split(r'[\s,;]', line)):
                return None  # a labels.txt may list images with their labels
            lists.append(_parse(file, lines))
            if not lists[-1].names:
                raise Defect('Lists of classes are empty', remedy='Export them again, or remove them.')
            require_distinct(lists[-1].names)
            if any(len(set(keys)) < len(keys) for keys in (lists[-1].values, lists[-1].colours) if keys):
                raise Defect('Classes share a value or a colour', remedy='Their pixels cannot be told apart.')
            if lists[-1][1:] != lists[0][1:]:
                raise Defect('Lists of classes disagree', f'against {lists[0].file}', 'Make them the same.')
        except Defect as defect:
            index.add_defect(defect, file)
            return None
    return lists[0] if lists else None


def listed_class_names(folder: Folder) -> list[str]:
    """Returns the names in the folder's list of classes, or none. A faulty list is not reported."""
    listed = find_class_list(folder, DatasetIndex(folder.root))
    return listed.names if listed else []
