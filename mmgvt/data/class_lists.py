"""The files in which labelling tools name their classes."""

from __future__ import annotations

import csv
import re
from pathlib import Path
from typing import NamedTuple, Sequence

from .findings import Defect
from .folder import Folder
from .images import pack
from .inventory import Inventory
from .names import folded, tidy
from .text import read_lines

PLAIN_LISTS = ('classes.txt', 'class_names.txt', 'labels.txt', 'obj.names', 'classes.names', '_darknet.labels')
_RICH_LISTS = ('labelmap.txt', 'label_colors.txt', '_classes.csv', 'class_dict.csv')
_BYTE = r'\s*(\d{1,3})\s*'
_NAME_THEN_COLOUR = re.compile(rf'(.+?)\s*[:,;\t]{_BYTE}[,;\t ]{_BYTE}[,;\t ]{_BYTE}(?:[:,;].*)?')  # as CVAT writes it
_COLOUR_THEN_NAME = re.compile(rf'{_BYTE}[ \t]{_BYTE}[ \t]{_BYTE}[ \t](.+)')  # as CamVid does
_VALUE_THEN_NAME = re.compile(r'"?(\d+)(?:\.0+)?"?\s*[,;\t]\s*(.*?)[,;\t]*')
_UNCLEAR = 'Lists of classes have lines that cannot be read'


class ClassList(NamedTuple):
    """Class names in order, with their values in a mask and their colours if the file gives those."""

    file: Path
    names: list[str]
    values: list[int] | None = None
    colours: list[int] | None = None


def _unquoted(cell: str) -> str:
    return tidy(next(csv.reader([cell.strip()]))[0] if cell.strip().startswith('"') else cell)


def _coloured(line: str) -> tuple[str, int] | None:
    if found := _NAME_THEN_COLOUR.fullmatch(line):
        name, *colour = found.groups()
    elif found := _COLOUR_THEN_NAME.fullmatch(line):
        *colour, name = found.groups()
    else:
        return None
    if max(map(int, colour)) > 255:
        raise Defect(_UNCLEAR, line, 'A colour is three numbers from 0 to 255.')
    return _unquoted(name), int(pack(list(map(int, colour))))


def _parse(file: Path, lines: list[str]) -> ClassList:
    lines = [line for line in lines if not line.startswith('#') and line != '__ignore__' and line.strip(',;\t')]
    if folded(file.name) not in _RICH_LISTS:
        return ClassList(file, list(map(tidy, lines)))
    colours, values = list(map(_coloured, lines)), list(map(_VALUE_THEN_NAME.fullmatch, lines))
    rows: Sequence[object] = colours if any(colours) else values
    if not any(rows) and file.suffix.lower() == '.txt':  # Datumaro writes `name:::` for a class without a colour
        return ClassList(file, [tidy(re.sub(r':[^:]*:[^:]*:[^:]*$', '', line)) for line in lines])
    first = next((place for place, row in enumerate(rows) if row), len(rows)) if file.suffix.lower() == '.csv' else 0
    unclear = [line for line, row in list(zip(lines, rows))[first:] if not row]  # a table's header comes before
    if unclear or not any(rows):
        raise Defect(
            _UNCLEAR, (unclear or lines or [''])[0], 'Write `name:red,green,blue::`, or `value, name` in a CSV.'
        )
    if any(colours):
        return ClassList(file, [row[0] for row in colours if row], colours=[row[1] for row in colours if row])
    return ClassList(file, [_unquoted(row[2]) for row in values if row], [int(row[1]) for row in values if row])


def require_distinct(names: Sequence[str]) -> None:
    """Raises if a class has no name, or another's."""
    seen = set()
    for place, name in enumerate(names):
        if not name or name in seen:
            raise Defect('Classes are unnamed, or repeat a name', f'class {place}, {name!r}', 'Give each its own name.')
        seen.add(name)


def find_class_list(
    folder: Folder, inventory: Inventory, names: Sequence[str] = (*_RICH_LISTS, *PLAIN_LISTS)
) -> ClassList | None:
    """The folder's list, if it has a sound one. Copies in several splits must agree."""
    files = folder.named(*names)
    lists = []
    for file in (file for file in files if folded(file.name) == folded(files[0].name)):
        try:
            lists.append(_parse(file, read_lines(folder.root / file)))
            require_distinct(lists[-1].names)
            for keys in filter(None, (lists[-1].values, lists[-1].colours)):
                if len(set(keys)) < len(keys):
                    raise Defect('Classes share a value or a colour', remedy='Their pixels cannot be told apart.')
            if lists[-1][1:] != lists[0][1:]:
                raise Defect('Lists of classes disagree', f'against {lists[0].file}', 'Make them the same.')
        except Defect as defect:
            inventory.refuse(defect, file)
            return None
    return lists[0] if lists and lists[0].names else None
