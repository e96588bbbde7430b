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
from ..io.model_input import ModelInput


def check_images(images: Iterable[Path], folder: Folder, index: DatasetIndex) -> dict[Path, ImageInfo]:
    """Returns the images that can be read, reports the others as problems, and sets the index's `model_input`."""
    image_infos = {}
    for image, found in folder.image_infos.read(images).items():
        if isinstance(found, Defect):
            index.add_defect(found, image)
        else:
            image_infos[image] = found
    _set_model_input(image_infos, index)
    return image_infos


def _number_kind(info: ImageInfo) -> str:
    return '8-bit' if info.is_8_bit else 'floating-point' if info.dtype.startswith('float') else 'deep integer'


def _set_model_input(image_infos: dict[Path, ImageInfo], index: DatasetIndex) -> None:
    """Sets the index's `model_input` from all but the test images, and reports the images that do not fit it."""
    used = [info for path, info in image_infos.items() if path not in index.test_files] or list(image_infos.values())
    if not used:
        return
    kind = Counter(map(_number_kind, used)).most_common(1)[0][0]
    used = [info for info in used if _number_kind(info) == kind]
    counts = Counter(info.channels for info in used)
    channels = counts.most_common(1)[0][0]
    if kind == '8-bit' and channels == 1 and len(counts) > 1:  # some of the photos are in colour
        channels = 3
    channels = index.requested_channels or channels
    for path, info in image_infos.items():
        converts = info.is_8_bit and channels in (1, 3) and info.channels in (1, 3, 4)
        has_channels = channels in (info.channels, info.stored_channels) or converts
        if _number_kind(info) != kind or not has_channels:
            detail = f'{info.channels} channel(s) of {info.dtype}, not {channels} {kind}'
            index.problem('Images are unlike the rest, or unlike --channels', path, detail, 'Convert them.')
        elif info.has_missing:
            index.note('Images have nodata or NaN pixels, which the model sees as the mean', path)
    index.model_input = ModelInput(channels) if kind == '8-bit' else _deep_input(channels, used)
    if channels == 4 and kind == '8-bit' and not index.requested_channels:
        index.note('The images have a fourth band. To train on their colours alone, pass --channels 3.')


def _deep_input(channels: int, infos: Sequence[ImageInfo]) -> ModelInput:
    ranges = [info.value_range for info in infos if info.value_range] or [(0.0, 0.0)]
    tags = Counter(info.nodata for info in infos if info.nodata is not None)
    return ModelInput(
        channels,
        dtype=Counter(info.dtype for info in infos).most_common(1)[0][0],
        value_range=(min(low for low, _ in ranges), max(high for _, high in ranges)),
        nodata=tags.most_common(1)[0][0] if tags else None,
        min_peak=min(max(-low, high) for low, high in ranges),
    )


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
        what, remedy = (
            'Images have another size than their labels',
            'Use the images that were labelled, or resize these to their size.',
        )
    index.problem(what, image, detail, remedy)
    return False
