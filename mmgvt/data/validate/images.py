"""Checking that images can be read, have the same channels, and have the sizes that their labels state."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterable, Sequence

from ..findings import Defect
from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.image_info import ImageInfo


def check_images(images: Iterable[Path], folder: Folder, index: DatasetIndex) -> dict[Path, ImageInfo]:
    """Returns the images that can be read, reports the others as problems, and sets the index's `channels`."""
    image_infos = {}
    for image, found in folder.image_infos.read(images).items():
        if isinstance(found, Defect):
            index.add_defect(found, image)
        else:
            image_infos[image] = found
    _set_channels(image_infos, index)
    return image_infos


def _set_channels(image_infos: dict[Path, ImageInfo], index: DatasetIndex) -> None:
    """Sets the index's `channels` and `is_rgb`. A mix of 8-bit grey, colour and transparent images is colour."""
    used = (info for path, info in image_infos.items() if path not in index.test_files)
    kinds = Counter((info.channels, info.is_8_bit) for info in used)
    if not kinds:
        return
    (count, is_8_bit), _ = kinds.most_common(1)[0]
    index.channels = index.requested_channels or (3 if is_8_bit and len(kinds) > 1 else count)
    index.is_rgb = is_8_bit and index.channels == 3
    converts = is_8_bit and index.channels in (1, 3)
    for path, info in image_infos.items():
        if info.is_8_bit != is_8_bit or (info.channels != index.channels and not converts):
            detail = f'{info.channels} {"8-bit" if info.is_8_bit else "deep or array"} channel(s)'
            index.problem('Images are unlike the rest, or unlike --channels', path, detail, 'Convert them.')
    if index.channels == 4 and is_8_bit and not index.requested_channels:
        index.note('The images have a fourth channel. If it is mere transparency, pass --channels 3.')


def has_size(image: Path, info: ImageInfo, stated: Sequence[Any], source: Path, index: DatasetIndex) -> bool:
    """Returns whether an image has the width and height that the file `source` states. If not, that is a problem."""
    size = 0, 0  # as some tools write it for an unknown size
    with suppress(TypeError, ValueError, OverflowError):
        size = round(float(stated[0])), round(float(stated[1]))
    if min(size) <= 0 or info.size == size:
        return True
    detail = f'{info.size[0]}x{info.size[1]}, but {source.name} says {size[0]}x{size[1]}'
    if info.is_transposed and info.size == size[::-1]:
        what, remedy = 'Labels ignore the EXIF tag that rotates their images', 'Remove the tag, or rotate the labels.'
    else:
        what, remedy = 'Images have another size than their labels', 'Use the images that were labelled.'
    index.problem(what, image, detail, remedy)
    return False
