"""Pairing label files with images, for the formats that have one label file for each image."""

from __future__ import annotations

from pathlib import Path
from typing import Collection, Iterator, Mapping, Sequence

from ..findings import Findings
from ..index import LABEL, NO_IMAGE, OUTSIDE_IMAGES, DatasetIndex
from ..io.folder import Folder
from ..io.image_info import ImageInfo
from ..io.names import TEST
from ..splits.declared import given_splits
from .images import check_images

SAMPLED = 20  # files that are opened to recognise a format


def sample_of(files: Sequence[Path]) -> Sequence[Path]:
    """Returns a few of the files, evenly spaced."""
    return files[:: max(1, len(files) // SAMPLED)]


def pair_with_images(files: Sequence[Path], folder: Folder, index: DatasetIndex) -> dict[Path, Path]:
    """Returns the label file of each image. A few files whose image is missing are left out."""
    files_of: dict[Path, list[Path]] = {}
    orphans = []
    for file, images in folder.pair(folder.all_photos, files).items():
        if not images:
            orphans.append(file)
        elif images[0] in folder.outside:
            index.assign(OUTSIDE_IMAGES, [file])
        else:
            for image in images:
                files_of.setdefault(image, []).append(file)
    return one_for_each(files_of, orphans, folder, index, 'label files')


def one_for_each(
    files_of: Mapping[Path, Sequence[Path]], orphans: Sequence[Path], folder: Folder, index: DatasetIndex, things: str
) -> dict[Path, Path]:
    """Returns the one file that labels each image, and reports on the others. `things` says what the files are."""
    pairs: dict[Path, Path] = {}
    images_of: dict[Path, Path] = {}
    for image, files in files_of.items():
        index.assign(LABEL, files)
        if len(files) > 1:
            index.doubt(f'Images have two {things}', image, f'{files[0]} and {files[1]}', 'Keep one of each.')
        elif images_of.setdefault(files[0], image) != image:
            both = f'{images_of[files[0]]} or {image}'
            index.doubt(f'{things.capitalize()} fit several images', files[0], both, 'Rename them.')
        else:
            pairs[image] = files[0]
    index.labelled.update(files_of)
    index.assign(NO_IMAGE, orphans)
    lost = Findings()
    for file in (file for file in orphans if folder.split_of(file) != TEST):
        lost.add(
            f'{things.capitalize()} have no image of their name', file.as_posix(), remedy='Add the missing images.'
        )
    index.add_dropped(lost, len(files_of) + len(orphans), things)
    return pairs


def note_unlabelled(kept: Collection[Path], folder: Folder, index: DatasetIndex) -> None:
    """Records the images, other than those `kept`, that are left out because they have no labels."""
    for image in (image for image in folder.photos if image not in kept and image not in index.labelled):
        index.assign('images with no labels', [image])
        if folder.split_of(image) != TEST:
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
