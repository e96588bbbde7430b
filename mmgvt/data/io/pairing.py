"""Pairing images with the masks or label files that share their names."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Sequence, Tuple

from .names import IMAGE_WORDS, MASK_WORDS, folded, is_split_folder, split_of, stem_of, words

CLASSES, INSTANCES, PREVIEW = 'classes', 'instances', 'preview'  # what a mask's values are
_INSTANCE_WORDS = {'object', 'objects', 'instance', 'instances', 'inst', 'segmentationobject', 'instanceids'}
_PREVIEW_WORDS = {'visualization', 'visualisation', 'vis', 'viz', 'overlay', 'overlays', 'preview'}
_LABEL_FILE_WORDS = {'xml', 'xmls', 'json', 'jsons', 'txt'}
_ENDING = r'masks?|labels?|seg|segmentation|gt|instances?|inst|gt(?:fine|coarse)_[a-z]+'
_ENDING_BESIDE, _ENDING_APART = re.compile(rf'[_.-]({_ENDING})$'), re.compile(rf'[_.-]({_ENDING}|l)$')
_CITYSCAPES_ENDING = '_leftimg8bit'

Key = Tuple[str, ...]


class Masks(NamedTuple):
    """The image files of a folder that are masks of other images."""

    by_image: dict[str, dict[Path, list[Path]]]  # by kind of mask, each image's masks
    orphans: dict[str, list[Path]]  # by kind, the masks whose image is missing

    def files(self) -> set[Path]:
        """Returns every mask, with or without an image."""
        paired = (mask for pairs in self.by_image.values() for masks in pairs.values() for mask in masks)
        return {*paired, *(mask for masks in self.orphans.values() for mask in masks)}


@lru_cache(maxsize=4096)
def _folder_key(folders: tuple[str, ...]) -> Key:
    """Returns what the folders of an image and of its labels have in common: the split, and any further names."""
    roles = IMAGE_WORDS | MASK_WORDS | _LABEL_FILE_WORDS
    rest = (folded(name) for name in folders if not (is_split_folder(name) or roles & set(words(name))))
    return (split_of(folders) or '', *rest)


@lru_cache(maxsize=4096)
def _mask_folder(folders: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the path down to the last folder with a name such as `masks`, or () if one such as `images` follows."""
    for depth in range(len(folders), 0, -1):
        if MASK_WORDS & set(words(folders[depth - 1])):
            return folders[:depth]
        if IMAGE_WORDS & set(words(folders[depth - 1])):
            break
    return ()


def _key(path: Path, wrapper_depth: int) -> Key:
    return (*_folder_key(path.parts[wrapper_depth:-1]), stem_of(path.name).replace(_CITYSCAPES_ENDING, ''))


def _kind(folder: str, ending: str) -> str:
    name_words = {*words(folder), *ending.split('_')}
    return PREVIEW if name_words & _PREVIEW_WORDS else INSTANCES if name_words & _INSTANCE_WORDS else CLASSES


def find_masks(images: Sequence[Path], wrapper_depth: int) -> Masks:
    """Finds the images that are masks, and pairs them with their images.

    A name alone is no evidence: a folder, or a name's ending, holds masks only if one of them has its image.
    The first `wrapper_depth` folders of each path are ignored.
    """
    plain: dict[Key, list[Path]] = defaultdict(list)
    candidates = []
    for path in images:
        folder = _mask_folder(path.parts[wrapper_depth:-1])
        if folder or (_ENDING_BESIDE.search(stem_of(path.name)) and path.suffix.lower() not in ('.jpg', '.jpeg')):
            candidates.append((path, folder))
        else:
            plain[_key(path, wrapper_depth)].append(path)
    groups: dict[tuple[str, str], list[tuple[Path, list[Path]]]] = defaultdict(list)
    for path, folder in candidates:
        key, ending = _key(path, wrapper_depth), ''
        if (key not in plain or not folder) and (found := _ENDING_APART.search(key[-1])):
            key, ending = (*key[:-1], key[-1][: found.start()]), found[1]
        folder_name = folder[-1] if folder else ''
        group = ' '.join(sorted(MASK_WORDS & set(words(folder_name)))) or ending
        groups[group, _kind(folder_name, ending)].append((path, plain.get(key, [])))
    masks = Masks(defaultdict(dict), defaultdict(list))
    for (_, kind), members in groups.items():
        if any(photos for _, photos in members):
            masks.orphans[kind] += [mask for mask, photos in members if not photos]
            for mask, photo in ((mask, photo) for mask, photos in members for photo in photos):
                masks.by_image[kind].setdefault(photo, []).append(mask)
    return masks


def pair_label_files(images: Sequence[Path], files: Sequence[Path], wrapper_depth: int) -> dict[Path, list[Path]]:
    """Returns each label file's candidate images: beside it, in the matching folder, or else anywhere by name."""
    beside, alike, by_stem = defaultdict(list), defaultdict(list), defaultdict(list)
    for image in images:
        beside[image.parent, stem_of(image.name)].append(image)
        alike[_key(image, wrapper_depth)].append(image)
        by_stem[stem_of(image.name)].append(image)
    pairs = {x: beside.get((x.parent, stem_of(x.name))) or alike.get(_key(x, wrapper_depth), []) for x in files}
    if not any(pairs.values()):  # or a missing image would be replaced by a namesake from another folder
        for file in files:
            split = split_of(file.parts[wrapper_depth:-1])
            namesakes = by_stem.get(stem_of(file.name), [])
            pairs[file] = [x for x in namesakes if not split or split_of(x.parts[wrapper_depth:-1]) in (None, split)]
    return pairs
