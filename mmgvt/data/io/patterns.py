"""The paths that --images and --labels take, in which `*` stands for any text."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import Collection, Iterable, Iterator, Sequence, Union

from ...errors import InputError

_MAX_PATTERNS = 24  # that a message asks for
_FIRST_WORD, _LAST_WORD = re.compile(r'[^\W\d_]+[\W_]?'), re.compile(r'[\W_]?[^\W\d_]+\d*$')

Given = Union[str, Path, Sequence[Union[str, Path]], None]


def _text(path: Path | str) -> str:
    return unicodedata.normalize('NFC', os.fspath(path).replace('\\', '/'))


class Patterns:
    """The values of one flag. Each selects the files that it matches, and all files in the folders that it matches."""

    def __init__(self, given: Given, root: Path | None = None) -> None:
        paths = [Path(_text(each)) for each in ([given] if isinstance(given, (str, Path)) else given or ())]
        self.given = [_text(os.path.relpath(path, root) if path.is_absolute() else path) for path in paths]
        self._regexes = [
            re.compile('()' if x == '.' else f'({".*?".join(map(re.escape, x.split("*")))})(?:/|$)', re.I | re.S)
            for x in self.given
        ]

    def __bool__(self) -> bool:
        return bool(self.given)

    def depth(self, file: Path) -> int:
        """Returns how many leading names of a file's path were matched, by the pattern that matches most; or -1."""
        text = _text(file)
        matches = (found[1] for regex in self._regexes if (found := regex.match(text)))
        return max((match.count('/') + bool(match) for match in matches), default=-1)

    def require_matches(self, flag: str, files: Sequence[Path]) -> None:
        """Raises an `InputError` for a pattern that selects none of the files."""
        for pattern, regex in zip(self.given, self._regexes):
            if not any(regex.match(_text(file)) for file in files):
                top = sorted({file.parts[0] for file in files if len(file.parts) > 1})[:8]
                raise InputError(
                    f'{flag} {pattern} matches no file. Give a path within the data folder, which has {top}'
                )


def _patterns_of(file: Path) -> Iterator[str]:
    """Yields patterns that select a file: by its folders, and by how its name starts or ends."""
    first, last = _FIRST_WORD.match(file.stem), _LAST_WORD.search(file.stem)
    for folder in file.parents:
        prefix = f'{folder.as_posix()}/' if folder.parts else ''
        yield from (folder.as_posix(), f'{prefix}*{file.suffix}')
        if len(folder.parts) > 1:
            yield f'*/{folder.name}'
        if last:
            yield f'{prefix}*{last[0]}{file.suffix}'
    if first:
        yield (file.parent / f'{first[0]}*').as_posix()
        if len(file.parts) > 1:
            yield f'*/{first[0]}*'
    yield file.as_posix()


def patterns_for(chosen: Collection[Path], others: Iterable[Path]) -> list[str] | None:
    """Returns a few patterns that select all `chosen` files and none of the `others`, or None if it finds none."""
    others = list(others)
    forbidden = {pattern for file in others for pattern in _patterns_of(file)}
    selected = defaultdict(set)
    for file in chosen:
        for pattern in set(_patterns_of(file)) - forbidden:
            selected[pattern].add(file)
    left = set(chosen)
    found: list[str] = []
    for _ in range(2 * _MAX_PATTERNS):
        if not (left and selected) or len(found) == _MAX_PATTERNS:
            break
        best = max(selected, key=lambda x: (len(selected[x] & left), x != '.', '*' not in x, x[-1] != '*', len(x), x))
        files, matcher = selected.pop(best), Patterns(best)
        if all(matcher.depth(file) < 0 for file in others):
            found.append(best)
            left -= files
    return None if left else sorted(found)
