"""ImageNet top-1 of a student, through its teacher's classifier."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Callable, Iterable, NamedTuple

import torch
from torch import Tensor

from ..data.io.folder import list_files
from ..data.io.names import is_image, split_of
from ..errors import InputError
from ..utils.packages import can_import
from ..utils.progress import track
from .crops import load_center_crops

IMAGENET_CLASSES = 1000
_WORDNET_ID = re.compile(r'n\d{8}')
_BATCH_SIZE = 16


class Top1(NamedTuple):
    """How many of the images the student got right, and how many its teacher did."""

    student: int
    teacher: int
    images: int

    def __str__(self) -> str:
        return (
            f'top-1 of {IMAGENET_CLASSES} classes on {self.images} images: {self.student / self.images:.1%} '
            f'({self.student} right; the teacher has {self.teacher})'
        )


def imagenet_labels(images: Iterable[Path]) -> dict[Path, int]:
    """Returns the class of each image whose folder is named by one of ImageNet-1K's WordNet ids, such as n01440764."""
    names = {image: image.parent.name for image in images if _WORDNET_ID.fullmatch(image.parent.name)}
    known = sorted(set(names.values()))  # the classes are numbered in this order
    if names and len(known) != IMAGENET_CLASSES:
        if not can_import('timm'):
            return {}
        from timm.data import ImageNetInfo

        known = ImageNetInfo().label_names()
    numbers = {name: number for number, name in enumerate(known)}
    return {image: numbers[name] for image, name in names.items() if name in numbers}


def labelled_images(folder: str | Path) -> dict[Path, int]:
    """Returns the ImageNet class of each validation image in a folder, or of every image if it has no splits."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise InputError(f'There is no folder at {folder}')
    images = list(filter(is_image, list_files(root)))
    validation = [image for image in images if split_of(image.parts[:-1]) == 'val']
    labels = imagenet_labels(root / image for image in validation or images)
    if not labels:
        raise InputError(
            f"{folder} has no class folders named by ImageNet's WordNet ids, such as n01440764. "
            'If it has only some of the 1000, install timm, which lists them.'
        )
    return labels


def require_classifier(classes: int, teacher: str) -> None:
    """Refuses a teacher whose classes are not ImageNet-1K's."""
    if classes != IMAGENET_CLASSES:
        raise InputError(f'--top1 needs a classifier of {IMAGENET_CLASSES} classes, and {teacher} has {classes}')


@torch.no_grad()
def score_top1(classify: Callable[[Tensor], tuple[Tensor, Tensor]], labels: dict[Path, int], size: int) -> Top1:
    """Counts the correct predictions. `classify` maps a batch of pixels to the student's logits and the teacher's."""
    paths, correct = list(labels), torch.zeros(2, dtype=torch.long)
    for start in track(range(0, len(paths), _BATCH_SIZE), f'Classifying {len(paths)} images'):
        batch = paths[start : start + _BATCH_SIZE]
        predicted = torch.stack(classify(load_center_crops(batch, size))).argmax(2).cpu()
        correct += (predicted == torch.tensor([labels[path] for path in batch])).sum(1)
    return Top1(int(correct[0]), int(correct[1]), len(paths))
