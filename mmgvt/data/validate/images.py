"""Checking that images can be read, have the same channels, and have the sizes that their labels state."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterable

from ..findings import Defect
from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.image_info import Picture
from ..records import Size


def check_images(
    images: Iterable[Path], folder: Folder, index: DatasetIndex, channels: int | None
) -> dict[Path, Picture]:
    """Returns the images that can be read, reports the others as problems, and sets the index's `channels`."""
    pictures = {}
    for image, found in folder.pictures.read(images).items():
        if isinstance(found, Defect):
            index.refuse(found, image)
        else:
            pictures[image] = found
    _settle_channels(pictures, index, channels)
    return pictures


def _settle_channels(pictures: dict[Path, Picture], index: DatasetIndex, channels: int | None) -> None:
    """A mix of ordinary grey, colour and transparent images is read as colour."""
    used = (picture for path, picture in pictures.items() if path not in index.test_files)
    kinds = Counter((picture.channels, picture.is_8_bit) for picture in used)
    if not kinds:
        return
    (count, ordinary), _ = kinds.most_common(1)[0]
    index.channels = channels or (3 if ordinary and len(kinds) > 1 else count)
    index.is_rgb = ordinary and index.channels == 3
    converts = ordinary and index.channels in (1, 3)
    for path, picture in pictures.items():
        if picture.is_8_bit != ordinary or (picture.channels != index.channels and not converts):
            detail = f'{picture.channels} {"8-bit" if picture.is_8_bit else "deep or array"} channel(s)'
            index.problem('Images are unlike the rest, or unlike --channels', path, detail, 'Convert them.')
    if index.channels == 4 and ordinary and channels is None:
        index.note('The images have a fourth channel. If it is mere transparency, pass --channels 3.')


def stated_size(width: Any, height: Any) -> Size | None:
    """The size that a label file gives its image; None if it gives none, as some do by writing 0."""
    with suppress(TypeError, ValueError, OverflowError):
        size = round(float(width)), round(float(height))
        return size if min(size) > 0 else None
    return None


def has_size(image: Path, picture: Picture, size: Size | None, source: Path, index: DatasetIndex) -> bool:
    """Whether the picture has the `size` that the file `source` gives it. If not, that is a problem."""
    if size is None or picture.size == size:
        return True
    detail = f'{picture.size[0]}x{picture.size[1]}, but {source.name} says {size[0]}x{size[1]}'
    if picture.turned and picture.size == size[::-1]:
        what, remedy = 'Labels ignore the EXIF tag that rotates their images', 'Remove the tag, or rotate the labels.'
    else:
        what, remedy = 'Images have another size than their labels', 'Use the images that were labelled.'
    index.problem(what, image, detail, remedy)
    return False
