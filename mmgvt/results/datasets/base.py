"""What all the formats share: naming and copying the images, and never replacing a file."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import Counter
from itertools import count
from pathlib import Path, PurePath
from typing import Mapping, Sequence

from ...data.io.names import printable, stem_of
from ...errors import InputError
from ...utils import files
from ..detection import DetectionResult
from ..segmentation import SegmentationResult
from .shapes import Shape, shapes_of

Files = Mapping[str, bytes]  # contents, by their paths within the data set

_RESERVED_STEMS = ('classes', 'class_names', 'labels', 'labelmap', 'default')  # readers take such files for lists
_MAX_STEM_BYTES = 200  # file systems take 255 in a name


def flat_names(images: Sequence[Path]) -> dict[Path, PurePath]:
    """Names the images for one folder, as `site__1.jpg` for `site/1.jpg`. No two names have the same stem.

    Several importers look into no subfolder, or take one that is named `val` or `labels` for a split or for labels.
    """
    names = {}
    for image, path in zip(images, files.relative_to_common_folder(images)):
        stem = re.sub(r'^[\s.#]|\s$|[^\S ]|[\\"\0-\x1f]', '_', printable('__'.join(path.with_suffix('').parts)))
        names[image] = PurePath(stem.encode()[-_MAX_STEM_BYTES:].decode(errors='ignore') + path.suffix)
    wanted, given, numbers = {stem_of(name.name) for name in names.values()}, set(_RESERVED_STEMS), count(2)
    for image, name in names.items():
        if stem_of(name.name) in given:
            numbered = (PurePath(f'{name.stem}-{number}{name.suffix}') for number in numbers)
            names[image] = next(other for other in numbered if stem_of(other.name) not in wanted)
        given.add(stem_of(names[image].name))
    return names


class DatasetWriter(ABC):
    """Writes a data set into a new or empty folder. Call `check_model`, `add` for each image, and then `finish`.

    The files are meant to be corrected, so they count as the user's own, and are not recorded as outputs.

    Attributes:
        written: The files so far.
        changes: Counts the objects that the format could not take as they were, by what happened to them.
    """

    name: str  # as --save-as takes it
    image_folder: str

    def __init__(self, folder: Path, images: Sequence[Path], classes: Sequence[str]) -> None:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(
                f'{folder} is not a new or empty folder. --save-as needs one, so that it never replaces or mixes with '
                'your labels. Give another --out.'
            )
        self.folder, self.classes, self._names = folder, list(map(printable, classes)), flat_names(images)
        self.written: list[Path] = []
        self.added: list[PurePath] = []
        self.changes: Counter[str] = Counter()

    def check_model(self, is_segmentor: bool, has_masks: bool) -> None:
        """Raises if the format cannot hold this model's classes or its kind of result."""
        for name in self.classes:
            if not self.can_name(name):
                raise InputError(f'--save-as {self.name} cannot hold the class name {name!r}. Use --save-as coco.')

    def can_name(self, name: str) -> bool:
        """Returns whether the format can hold a class of this name."""
        return True

    @abstractmethod
    def label_files(self, name: PurePath, result: DetectionResult | SegmentationResult, shapes: list[Shape]) -> Files:
        """Returns the labels of the image that gets this name. A format with one file for all returns none."""

    @abstractmethod
    def index_files(self) -> Files:
        """Returns the files that describe the whole data set, whose images are `added`."""

    def add(self, image: Path, result: DetectionResult | SegmentationResult) -> None:
        """Copies an image, and writes its labels."""
        name = self._names[image]
        copy = {f'{self.image_folder}{name}': image.read_bytes()}
        self._write({**copy, **self.label_files(name, result, shapes_of(result, self.changes))})
        self.added.append(name)

    def finish(self) -> None:
        if self.added:
            self._write(self.index_files())

    def _write(self, contents: Files) -> None:
        """Creates all of the files, or none: in YOLO's format, an image without its labels would show no object."""
        before = len(self.written)
        try:
            for name, content in contents.items():
                (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                with open(path, 'xb') as file:
                    self.written.append(path)
                    file.write(content)
        except BaseException:
            while len(self.written) > before:
                self.written.pop().unlink()
            raise


def lines(texts: Sequence[str]) -> bytes:
    return ''.join(f'{text}\n' for text in texts).encode()


def is_one_line(name: str) -> bool:
    """Returns whether a list with a name on each line gives this name back."""
    return name.strip().splitlines() == [name] and not name.startswith('#')
