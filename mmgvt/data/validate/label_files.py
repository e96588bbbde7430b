"""Pairing label files with images, for the formats that have one label file for each image."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, Mapping, Sequence

from ..findings import Findings
from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.image_info import ImageInfo
from ..io.names import TEST
from ..io.pairing import pair_label_files
from ..splits.declared import given_splits
from .images import check_images

ADD_IMAGES = 'Add the missing images.'
SAMPLED = 20  # files that are opened to recognise a format


def sample_of(files: Sequence[Path]) -> Sequence[Path]:
    """Returns a few of the files, evenly spaced."""
    return files[:: max(1, len(files) // SAMPLED)]


def pair_with_images(files: Sequence[Path], folder: Folder, index: DatasetIndex) -> dict[Path, Path]:
    """Returns the label file of each image. A few files whose image is missing are left out."""
    labels_of: dict[Path, Path] = {}
    orphans = Findings()
    for file, images in pair_label_files(folder.photos, files, folder.wrapper_depth).items():
        if not images:
            if folder.split_of(file) != TEST:
                orphans.add('Label files have no image of their name', file.as_posix(), remedy=ADD_IMAGES)
        elif len(images) > 1:
            index.problem('Label files fit several images', file, f'{images[0]} or {images[1]}', 'Rename them.')
        elif labels_of.setdefault(images[0], file) != file:
            index.problem('Images have two label files', images[0], f'{labels_of[images[0]]} and {file}', 'Keep one.')
    index.add_dropped(orphans, len(files), 'label files')
    return labels_of


def note_unlabelled(labelled: Mapping[Path, object], folder: Folder, index: DatasetIndex) -> None:
    """Records a note for the images that are left out because they have no labels."""
    for image in folder.photos:
        if image not in labelled and folder.split_of(image) != TEST:
            index.note('Images have no labels, and are left out', image)


def read_labelled_images(
    labels_of: Mapping[Path, Path], folder: Folder, index: DatasetIndex, listed: Mapping[Path, str] | None = None
) -> Iterator[tuple[Path, ImageInfo, str]]:
    """Yields each labelled image that is in a split and can be read, with its properties and its split."""
    note_unlabelled(labels_of, folder, index)
    splits = given_splits(labels_of, folder, index, listed)
    index.test_files.update(labels_of[image] for image, split in splits.items() if split == TEST)
    for image, info in check_images(splits, folder, index).items():
        yield image, info, splits[image]
