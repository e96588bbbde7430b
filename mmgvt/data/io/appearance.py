"""Telling photos from masks by their pixels, whatever they are named."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Sequence

import numpy as np

from ..findings import Defect
from .image_info import map_files
from .images import open_image, read_label_map

PHOTO, FLAT, UNCLEAR = 'photo', 'flat', 'unclear'  # a flat image has areas of one value, as masks and drawings do
_JPEG = ('.jpg', '.jpeg', '.jpe', '.jfif')
_SIDE = 256  # about how many rows are looked at
_FLAT_CHANGES, _THIN_CHANGES, _PHOTO_CHANGES = 0.05, 0.15, 0.3  # shares of pixels that differ from their neighbour
_FEW_VALUES, _MANY_VALUES = 64, 128
_GREY_MARGIN, _MAX_GREYS = 32, 0.05  # how far JPEG's noise strays from black and white, and the share beyond that


def _appearance(path: Path) -> str:
    if path.suffix.lower() in _JPEG:
        with open_image(path) as image:
            image.draft('L', (_SIDE, _SIDE))
            values = np.asarray(image.convert('L'))
    else:
        try:
            values = read_label_map(path)
        except Defect:  # it has fractions or several bands, as no mask has
            return PHOTO
    rows = values[:: max(1, len(values) // _SIDE)]
    changes, count = np.count_nonzero(rows[:, 1:] != rows[:, :-1]) / rows.size, len(np.unique(rows))
    if count == 1:
        return UNCLEAR
    if changes <= (_THIN_CHANGES if count <= _FEW_VALUES else _FLAT_CHANGES):
        return FLAT
    is_black, is_white = rows < _GREY_MARGIN, (rows > 255 - _GREY_MARGIN) & (rows <= 255)
    if is_black.any() and is_white.any() and (is_black | is_white).mean() >= 1 - _MAX_GREYS:
        return FLAT
    return PHOTO if count > (_FEW_VALUES if changes > _PHOTO_CHANGES else _MANY_VALUES) else UNCLEAR


def _file_size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _sample(root: Path, files: Sequence[Path]) -> list[Path]:
    """Returns the files that would show a mix of photos and masks: neighbours by name, and the extremes of size."""
    by_size = [] if files[0].suffix.lower() in _JPEG else sorted(files, key=lambda file: _file_size(root / file))
    return list(dict.fromkeys([*files[:2], files[-1], *by_size[:1], *by_size[-1:]]))


def _read(root: Path, files: Iterable[Path]) -> dict[Path, str]:
    files = list(files)
    found = map_files(_appearance, [root / file for file in files], 'images, to tell photos from masks')
    return {file: each if isinstance(each, str) else UNCLEAR for file, each in zip(files, found)}


def by_folder_and_type(files: Iterable[Path]) -> list[list[Path]]:
    """Groups the files that have the same folder and the same suffix."""
    groups = defaultdict(list)
    for file in files:
        groups[file.parts[:-1], file.suffix.lower()].append(file)
    return list(groups.values())


def read_appearances(root: Path, images: Sequence[Path]) -> dict[Path, str]:
    """Returns `PHOTO`, `FLAT` or `UNCLEAR` for each image. Of a folder whose images are alike, it opens only a few."""
    groups = by_folder_and_type(images)
    samples = [_sample(root, group) for group in groups]
    found = _read(root, (file for sample in samples for file in sample))
    mixed = []
    for group, sample in zip(groups, samples):
        seen = {found[file] for file in sample}
        if PHOTO in seen and len(seen) > 1:
            mixed += [file for file in group if file not in found]
        else:
            found.update(dict.fromkeys(group, FLAT if FLAT in seen else seen.pop()))
    return {**found, **_read(root, mixed)}
