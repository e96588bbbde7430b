"""Accounting for every file of a data folder. One that looks like a label is used, or is in doubt, or has a reason."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable

from .formats import CLASS_FOLDERS, FORMATS, MASK_FORMATS, class_folders, instance_masks
from .formats.base import CLASSIFICATION, DETECTION, DISTILLATION, SEGMENTATION
from .index import IMAGE, LABEL, NO_IMAGE, OUTSIDE_IMAGES, DatasetIndex
from .io.contents import READ
from .io.folder import Folder
from .io.masks import CLASSES, INSTANCES, PREVIEW
from .io.names import TEST, is_image, is_split_list
from .validate.class_lists import possible_lists

_OUTSIDE_LABELS, _UNEXPLAINED = 'outside --labels', 'labels that are in doubt'
_EXPORT = 'Export them as COCO, YOLO, Pascal VOC, labelme or masks, or sort the images into a folder for each class.'
_MASKS = {CLASSES: 'semantic masks', INSTANCES: 'instance masks', PREVIEW: 'previews of masks'}


class _Account:
    """Gives a role to the files that look like labels and that the format did not read, or puts them in doubt."""

    def __init__(self, index: DatasetIndex, folder: Folder, format_name: str | None) -> None:
        self.index, self.folder, self.format_name = index, folder, format_name
        self.has_labels = format_name in FORMATS and index.task != CLASSIFICATION
        self.unlabelled = {x for x in folder.photos if x not in index.labelled and folder.split_of(x) != TEST}
        # Class folders and unlabelled images are read only if nothing is left over, or if the user asked for them.
        self.is_settled = index.is_format_given and format_name is not None or index.task == DISTILLATION

    def _unread(self, files: Iterable[Path]) -> list[Path]:
        """Returns those of the files that have no role yet and are not outside --labels."""
        files, given = [file for file in files if self.index.roles.get(file) is None], self.folder.given_labels
        self.index.assign(_OUTSIDE_LABELS, (file for file in files if given and given.depth(file) < 0))
        return [file for file in files if file not in self.index.roles]

    def _doubt(self, file: Path, what: str, remedy: str = '') -> None:
        self.index.roles[file] = _UNEXPLAINED
        self.index.doubt(what, file, remedy=remedy)

    def other_formats(self) -> None:
        for name, files in self.folder.contents.labels.items():
            for file in self._unread(files):
                if self.is_settled or self.has_labels:
                    self.index.roles[file] = f'{FORMATS[name].name} labels, which are not asked for'
                else:
                    self._doubt(file, f'The folder has {FORMATS[name].name} labels')

    def unread_formats(self) -> None:
        """Labels that we cannot read are no loss if their images have other labels."""
        files = self._unread(self.folder.contents.unread)
        if self.format_name in (None, CLASS_FOLDERS):
            lists = {x for x in files if is_split_list(x) and class_folders.repeats_folders(x, self.folder)}
            files = [file for file in files if file not in lists]
        pairs = self.folder.pair_loosely(self.folder.photos, files)
        for file in files:
            name = self.folder.contents.unread[file]
            is_loss = not self.unlabelled.isdisjoint(pairs[file]) if pairs[file] else bool(self.unlabelled)
            if self.is_settled or (self.has_labels and not is_loss):
                self.index.roles[file] = f'{name}, which is not read'
            else:
                self._doubt(file, f'Labels are in {name}, which is not read', _EXPORT)

    def named_masks(self) -> None:
        """The masks that a format of masks passes over are no loss if their images have other masks."""
        masks, reads_masks = self.folder.masks, self.format_name in MASK_FORMATS
        if self.format_name in READ and not self.is_settled and instance_masks.hold_instance_ids(self.folder, False):
            for mask in self._unread(sorted(masks.files(CLASSES))):
                self._doubt(mask, 'Masks may number objects, and would then be a second set of labels')
        for kind, name in _MASKS.items():
            lost = {mask for image, each in masks.by_image[kind].items() if image in self.unlabelled for mask in each}
            for mask in self._unread(sorted(masks.files(kind))):
                if self.is_settled or (self.has_labels and not (reads_masks and mask in lost)):
                    self.index.roles[mask] = f'{name} that are not asked for'
                else:
                    self._doubt(mask, f'The folder has {name} that would not be read')

    def suspected_masks(self) -> None:
        index, folder = self.index, self.folder
        is_settled = (
            folder.given_labels and self.format_name or (self.is_settled and self.format_name not in MASK_FORMATS)
        )
        for image in () if index.task == DISTILLATION else folder.suspected_masks:
            is_background = self.has_labels and index.roles.get(image) == IMAGE and not folder.given_images
            if image not in index.labelled and (is_background or not is_settled):
                what = 'Images look like masks, but are not named as the masks of other images'
                self._doubt(image, what, 'An image has one mask, whose name holds its own.')

    def orphans(self) -> None:
        """Labels whose image seems to be missing may only be named or placed otherwise."""
        files = [file for file, role in self.index.roles.items() if role in (LABEL, NO_IMAGE)]
        if NO_IMAGE in self.index.roles.values():
            for file, images in self.folder.pair_loosely(self.folder.photos, files).items():
                if images and self.index.roles[file] == NO_IMAGE:
                    self._doubt(file, 'Labels are named or placed unlike their images')

    def class_lists(self) -> None:
        if not self.index.has_class_names and not self.folder.given_labels:
            for file in (file for file in possible_lists(self.folder) if file not in self.index.roles):
                self._doubt(
                    file, 'The classes have no names, and a file may list them', 'Name it classes.txt if it does.'
                )


def explain_labels(index: DatasetIndex, folder: Folder, format_name: str | None) -> None:
    """Gives a reason for each label-like file that the format did not read, or else puts the folder in doubt.

    With no format, every such file is in doubt.
    """
    account = _Account(index, folder, format_name)
    account.unread_formats()
    account.other_formats()
    account.named_masks()
    account.suspected_masks()
    account.orphans()
    account.class_lists()


def likely_task(folder: Folder) -> str:
    """Returns the task of a folder that has labels which no format recognises."""
    return SEGMENTATION if folder.suspected_masks else DETECTION


def _reason(file: Path, folder: Folder, photos: set[Path]) -> str:
    if file in photos:
        return 'images that are not used, for the reasons below'
    if is_image(file):
        return OUTSIDE_IMAGES if folder.given_images else _OUTSIDE_LABELS
    if file in folder.contents.lists:
        return 'lists that are not needed'
    return folder.contents.no_labels.get(file, 'other files, which name no image')


def complete(index: DatasetIndex, folder: Folder) -> None:
    """Gives a role to each file that has none yet, and sorts all files as the folder lists them."""
    photos = set(folder.photos)
    labels = [*(x for files in folder.contents.labels.values() for x in files), *folder.contents.unread]
    index.assign(_UNEXPLAINED, [file for file in (*labels, *folder.masks.files()) if file not in index.roles])
    roles = {file: index.roles.get(file) or _reason(file, folder, photos) for file in folder.files}
    index.roles = {**roles, **dict.fromkeys(folder.skipped, "hidden files and folders, and mmgvt's own outputs")}
