"""Finding the images that a label file or a list names. A missing one is never replaced by one of the same name."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Callable, Sequence, Tuple
from urllib.parse import unquote

from ..findings import Defect
from .folder import Folder
from .names import TRAIN, folded, is_image, stem_of

MISSING, AMBIGUOUS = 'Images are missing', 'Names fit several images'
_PUT_BACK = 'Put them in the data folder, or remove their labels.'
_FEW_NAMESAKES = 8

_Names = Tuple[str, ...]


def parts_of(name: str) -> list[str]:
    """Splits a POSIX or Windows path into its names, without `.` and `..`."""
    return [part for part in name.strip().replace('\\', '/').split('/') if part not in ('', '.', '..')] or ['']


class ImageFinder:
    """Finds an image by the end of its path, whatever its separators, letter case or leading folders."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._by_folder: dict[_Names, dict[_Names, list[Path]]] = defaultdict(lambda: defaultdict(list))

    @cached_property
    def _by_tail(self) -> dict[_Names, list[Path]]:
        by_tail = defaultdict(list)
        for path in self._folder.all_photos:
            folders = tuple(map(folded, path.parts[:-1]))
            for name in {folded(path.name), stem_of(path.name)}:
                for start in range(len(folders) + 1):
                    by_tail[(*folders[start:], name)].append(path)
        return by_tail

    def _parts(self, name: str) -> list[str]:
        """Splits a path, or else a link as Label Studio writes them: /data/local-files/?d=batch%5C0.jpg."""
        parts = parts_of(name)
        if (folded(parts[-1]),) in self._by_tail:
            return parts
        link, _, query = name.partition('?')
        return parts_of(unquote(next(iter(re.findall('(?:^|&)d=([^&]*)', query)), link)))

    def _matches(self, parts: list[str], source: Path) -> tuple[list[Path], bool]:
        """Returns the images whose paths end most like `parts`, and whether a folder's name matched too.

        Of many namesakes, as the frames of many videos are, it returns those nearest to the file `source`.
        """
        names = tuple(map(folded, parts))
        tail = next((names[start:] for start in range(len(names)) if names[start:] in self._by_tail), ())
        paths = self._by_tail.get(tail, [])
        if len(paths) > _FEW_NAMESAKES:
            if tail not in self._by_folder:
                for path in paths:
                    for folder in path.parents:
                        self._by_folder[tail][folder.parts].append(path)
            homes = (source.parts[:depth] for depth in reversed(range(len(source.parts))))
            paths = next(filter(None, map(self._by_folder[tail].get, homes)))
        return paths, len(tail) > 1

    def namesakes(self, name: str, source: Path) -> list[Path]:
        """Returns all the images that a name in the file `source` could mean."""
        return self._matches(self._parts(name), source)[0]

    def _home(self, candidates: Sequence[list[Path]], source: Path, split: str | None) -> Callable[[Path], bool]:
        """Returns a test for where the images of `source` lie: in its folder, its split's, or one named like it."""
        parent, split_of = source.parts[:-1], self._folder.split_of
        folders = {path.parts[:-1] for paths in candidates if len(paths) > 1 for path in paths}
        likeness = max((len(set(parent) & set(each)) for each in folders), default=0)
        homes: list[Callable[[Path], bool]] = [
            lambda path: len(parent) > self._folder.wrapper_depth and path.parts[: len(parent)] == parent,
            lambda path: split is not None and split_of(path) == split,
            lambda path: split is None and len(set(parent) & set(path.parts[:-1])) >= likeness,
            lambda path: split_of(path) is None,
            lambda path: split_of(path) == TRAIN,  # a validation list that was cut from the training images
        ]
        return next((home for home in homes if any(any(map(home, paths)) for paths in candidates)), homes[1])

    def __call__(self, names: Sequence[str], source: Path, split: str | None) -> list[Path | Defect]:
        """Returns the image of each of the `names` that the file `source` lists, or why there is none.

        An image may lie outside --images.
        """
        wanted = list(map(self._parts, names))
        matches = [self._matches(parts, source) for parts in wanted]
        is_at_home = self._home([paths for paths, _ in matches], source, split)
        folders_exist = any(by_folder for _, by_folder in matches)
        found: list[Path | Defect] = []
        for name, parts, (paths, by_folder) in zip(names, wanted, matches):
            if not by_folder:
                paths = [] if len(parts) > 1 and folders_exist else list(filter(is_at_home, paths))
            if len(paths) > 1:
                paths = [path for path in paths if path not in self._folder.outside] or paths
                paths = list(filter(is_at_home, paths)) or paths
                paths = [path for path in paths if path in (Path(*parts), source.parent.joinpath(*parts))] or paths
                paths = [path for path in paths if path.name == parts[-1] or not is_image(Path(parts[-1]))] or paths
            if len(paths) > 1:
                both = f'{name} could be {paths[0]} or {paths[1]}'
                found.append(Defect(AMBIGUOUS, both, 'Give each with its folder.'))
            else:
                found.append(paths[0] if paths else Defect(MISSING, name, _PUT_BACK))
        return found
