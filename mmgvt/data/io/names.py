"""The conventions in the names of a data set's files and folders."""

from __future__ import annotations

import re
import unicodedata
from functools import lru_cache
from pathlib import PurePath
from typing import Iterable, Sequence

TRAIN, VAL, TEST = 'train', 'val', 'test'
_SPLIT_WORDS = {
    **dict.fromkeys(('train', 'training', 'trainval', 'trainset'), TRAIN),
    **dict.fromkeys(('val', 'valid', 'validation', 'validate', 'valset', 'minival'), VAL),
    **dict.fromkeys(('eval', 'evaluation', 'dev', 'holdout', 'heldout'), VAL),
    **dict.fromkeys(('test', 'testing', 'testset'), TEST),
}
IMAGE_WORDS = frozenset({'image', 'images', 'img', 'imgs', 'jpegimages', 'pngimages', 'leftimg'})
MASK_WORDS = frozenset(
    {'ann', 'anns', 'annot', 'annotation', 'annotations', 'mask', 'masks', 'label', 'labels', 'seg', 'gt', 'gtfine'}
    | {'segmentation', 'segmentations', 'segmentationclass', 'segmentationobject', 'instance', 'instances', 'semantic'}
)

READABLE_SUFFIXES = ('.jpg', '.jpeg', '.jpe', '.jfif', '.png', '.bmp', '.gif', '.tif', '.tiff', '.webp', '.jp2')
READABLE_SUFFIXES += ('.ppm', '.pgm', '.pbm', '.pnm', '.tga', '.npy')  # type: ignore[assignment]
# Images too, so they are never passed over in silence.
UNREADABLE_SUFFIXES = ('.heic', '.heif', '.avif', '.jxl', '.exr', '.dcm', '.dng', '.cr2', '.cr3', '.nef', '.arw')
_IMAGE_SUFFIXES = frozenset(READABLE_SUFFIXES + UNREADABLE_SUFFIXES)


def is_image(path: PurePath) -> bool:
    """By its suffix."""
    return path.suffix.lower() in _IMAGE_SUFFIXES


def tidy(name: str) -> str:
    """A name with its accents composed, and with single plain spaces only between its words."""
    return ' '.join(unicodedata.normalize('NFC', name).split())


def printable(text: str) -> str:
    r"""Returns text that UTF-8 can encode. A byte of a file's name that is not UTF-8 becomes an escape: `caf\xe9`."""
    text = re.sub('[\udc80-\udcff]', lambda byte: f'\\x{ord(byte[0]) & 0xFF:x}', text)  # as os.fsdecode keeps them
    return text.encode(errors='backslashreplace').decode()


def folded(name: str) -> str:
    """Equal for names that differ only as Windows, macOS and Linux spell them."""
    return tidy(name).casefold()


def match_classes(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Returns the index in `classes` of each name that is there. An exact match wins over one of `folded` names."""
    exact = {name: class_id for class_id, name in enumerate(classes)}
    loose = {folded(name): class_id for name, class_id in exact.items()}
    return {name: exact.get(name, loose[folded(name)]) for name in names if folded(name) in loose}


def stem_of(name: str) -> str:
    """A file's folded name without its suffix. A label file may keep its image's too, as in a.jpg.json."""
    stem = folded(name).rpartition('.')[0] or folded(name)
    shorter, dot, suffix = stem.rpartition('.')
    return shorter if shorter and dot + suffix in _IMAGE_SUFFIXES else stem


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """In lower case. A word ends at a capital, as in JPEGImages. SegNet's CamVid joins two, as in valannot."""
    pattern = '(?:train|val|test)(?=annot)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+'
    return tuple(word.lower() for word in re.findall(pattern, name))


def split_of(parts: Iterable[str]) -> str | None:
    """'train', 'val' or 'test', by the first name that says so, such as `val2017` or `instances_train.json`."""
    return next((_SPLIT_WORDS[word] for part in parts for word in words(part) if word in _SPLIT_WORDS), None)


def is_split_folder(name: str) -> bool:
    """Whether a name says nothing but a split, as `val2017` does."""
    return len(words(name)) == 1 and split_of([name]) is not None
