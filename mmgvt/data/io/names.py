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
PLAIN_LISTS = ('classes.txt', 'class_names.txt', 'labels.txt', 'obj.names', 'classes.names', '_darknet.labels')
COLOUR_LISTS, CLASS_TABLES = ('labelmap.txt', 'label_colors.txt'), ('_classes.csv', 'class_dict.csv')
_LIST_WORDS = {'list', 'files', 'ids', 'split', 'images', 'set'}  # as in train_list.txt

READABLE_SUFFIXES = ('.jpg', '.jpeg', '.jpe', '.jfif', '.png', '.bmp', '.gif', '.tif', '.tiff', '.webp', '.jp2')
READABLE_SUFFIXES += ('.ppm', '.pgm', '.pbm', '.pnm', '.tga', '.npy')  # type: ignore[assignment]
# Images too, so they are never passed over in silence.
UNREADABLE_SUFFIXES = ('.heic', '.heif', '.avif', '.jxl', '.exr', '.dcm', '.dng', '.cr2', '.cr3', '.nef', '.arw')
_IMAGE_SUFFIXES = frozenset(READABLE_SUFFIXES + UNREADABLE_SUFFIXES)


def is_image(path: PurePath) -> bool:
    """Returns whether a file has the suffix of an image, readable or not."""
    return path.suffix.lower() in _IMAGE_SUFFIXES


def clean_name(name: str) -> str:
    """Returns a name with its accents composed, and with single plain spaces only between its words."""
    return ' '.join(unicodedata.normalize('NFC', name).split())


def printable(text: str) -> str:
    r"""Returns text that UTF-8 can encode. A byte of a file's name that is not UTF-8 becomes an escape: `caf\xe9`."""
    text = re.sub('[\udc80-\udcff]', lambda byte: f'\\x{ord(byte[0]) & 0xFF:x}', text)  # as os.fsdecode keeps them
    return text.encode(errors='backslashreplace').decode()


def folded(name: str) -> str:
    """Returns a key that is equal for names that differ only in case, spacing or the encoding of accents."""
    return clean_name(name).casefold()


def match_classes(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Returns the index in `classes` of each name that is there. An exact match wins over one of `folded` names."""
    exact = {name: class_id for class_id, name in enumerate(classes)}
    loose = {folded(name): class_id for name, class_id in exact.items()}
    return {name: exact.get(name, loose[folded(name)]) for name in names if folded(name) in loose}


def stem_of(name: str) -> str:
    """Returns a file's folded name without its suffix, and without an image's suffix before that: a.jpg.json is a."""
    stem = folded(name).rpartition('.')[0] or folded(name)
    shorter, dot, suffix = stem.rpartition('.')
    return shorter if shorter and dot + suffix in _IMAGE_SUFFIXES else stem


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """Splits a name into lower-case words: JPEGImages is jpeg and images, and CamVid's valannot is val and annot."""
    pattern = '(?:train|val|test)(?=annot)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+'
    return tuple(word.lower() for word in re.findall(pattern, name))


def split_of(parts: Iterable[str]) -> str | None:
    """Returns 'train', 'val' or 'test', by the first part that names a split, as `instances_val.json` does.

    A part that names several, as `train_val` does, yields to a later part that names one.
    """
    fallback = None
    for part in parts:
        if named := [_SPLIT_WORDS[word] for word in words(part) if word in _SPLIT_WORDS]:
            if len(set(named)) == 1 and 'trainval' not in words(part):
                return named[0]
            fallback = fallback or named[0]
    return fallback


def is_split_folder(name: str) -> bool:
    """Returns whether a name says nothing but a split, as `val2017` does."""
    return len(words(name)) == 1 and split_of([name]) is not None


def is_class_list(path: PurePath) -> bool:
    """Returns whether a file is named as a list of classes."""
    return folded(path.name) in (*PLAIN_LISTS, *COLOUR_LISTS) or path.suffix.lower() == '.names'


def is_split_list(path: PurePath) -> bool:
    """Returns whether a file is named as the list of a split's images, as val.txt is."""
    name_words = [word for word in words(path.stem) if word not in _LIST_WORDS]
    is_split = len(name_words) == 1 and is_split_folder(name_words[0]) and not re.search(r'[_-]\d+$', path.stem)
    return is_split and path.suffix.lower() == '.txt'
