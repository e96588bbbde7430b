"""Finding the image files that are masks of other images."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Callable, Mapping, NamedTuple, Sequence

from .appearance import FLAT, PHOTO, by_folder_and_type
from .names import IMAGE_WORDS, MASK_WORDS, folded, stem_of, words
from .pairing import MASK_ENDING, Pairs

CLASSES, INSTANCES, PREVIEW = 'classes', 'instances', 'preview'  # what a mask's values are
VOC_FOLDER = 'segmentationclass'
_INSTANCE_WORDS = {'object', 'objects', 'instance', 'instances', 'inst', 'segmentationobject', 'instanceids'}
_PREVIEW_WORDS = {'visualization', 'visualisation', 'vis', 'viz', 'overlay', 'overlays', 'preview'}
_MANY_FLAT = 1 / 3  # of a folder's images; fewer may be drawings among photos

Pair = Callable[[Sequence[Path], Sequence[Path]], Pairs]  # pairs images with masks


class Masks(NamedTuple):
    """The image files of a folder that are masks of other images."""

    by_image: dict[str, dict[Path, list[Path]]]  # by kind of mask, each image's masks
    orphans: dict[str, list[Path]]  # by kind, the masks whose image is missing

    def files(self, *kinds: str) -> set[Path]:
        """Returns every mask of these kinds, or of any kind, with or without an image."""
        kinds = kinds or (CLASSES, INSTANCES, PREVIEW)
        paired = (mask for kind in kinds for masks in self.by_image[kind].values() for mask in masks)
        return {*paired, *(mask for kind in kinds for mask in self.orphans[kind])}

    def kind_for(self, wanted: str) -> str:
        """Returns the kind to read when a format wants one kind: that kind, or else whichever there is."""
        return next((kind for kind in (wanted, CLASSES, INSTANCES, PREVIEW) if self.files(kind)), wanted)


@lru_cache(maxsize=4096)
def _mask_folder(folders: tuple[str, ...]) -> str:
    """Returns the last folder with a name such as `masks`, or '' if there is none or one such as `images` follows."""
    for name in reversed(folders):
        if MASK_WORDS & set(words(name)):
            return name
        if IMAGE_WORDS & set(words(name)):
            break
    return ''


def _named_as(path: Path, wrapper_depth: int) -> tuple[str, str]:
    """Returns the words that name a file as a mask, or '', and the kind of mask that its name says."""
    folder, found = _mask_folder(path.parts[wrapper_depth:-1]), MASK_ENDING.search(stem_of(path.name))
    ending = found[1] if found and (folder or path.suffix.lower() not in ('.jpg', '.jpeg')) else ''
    said = {*words(folder), *ending.split('_')}
    kind = PREVIEW if said & _PREVIEW_WORDS else INSTANCES if said & _INSTANCE_WORDS else CLASSES
    return ' '.join(sorted(MASK_WORDS & set(words(folder)))) or ending, kind


def _is_set_apart(image: Path, wrapper_depth: int) -> bool:
    """Returns whether an image lies in a folder such as `images`, and in none such as `masks`."""
    said = {word for name in image.parts[wrapper_depth:-1] for word in words(name)}
    return bool(said & IMAGE_WORDS) and not said & MASK_WORDS


def sort_masks(pairs: Pairs, wrapper_depth: int) -> Masks:
    """Sorts masks, each with its images, into the kinds that their names say."""
    masks = Masks(defaultdict(dict), defaultdict(list))
    for mask, images in pairs.items():
        kind = _named_as(mask, wrapper_depth)[1]
        for image in images:
            masks.by_image[kind].setdefault(image, []).append(mask)
        if not images:
            masks.orphans[kind].append(mask)
    return masks


def find_named_masks(images: Sequence[Path], wrapper_depth: int, looks: Mapping[Path, str], pair: Pair) -> Pairs:
    """Returns the images that are named as masks, each with the images that it labels.

    A name alone is no evidence: a folder, or a name's ending, holds masks only if one of them has its image. A file
    that looks like a photo is a mask only if its image lies in a folder such as `images`.
    """
    named = {path: said for path in images if (said := _named_as(path, wrapper_depth))[0]}
    pairs = pair([path for path in images if path not in named], list(named))
    photos = {
        path
        for path, found in pairs.items()
        if looks[path] == PHOTO and named[path][1] != PREVIEW
        if not any(_is_set_apart(image, wrapper_depth) and looks[image] != FLAT for image in found)
    }
    if photos:
        named = {path: said for path, said in named.items() if path not in photos}
        pairs = pair([path for path in images if path not in named], list(named))
    labelled = {image for found in pairs.values() for image in found}
    if all(looks[x] == FLAT for x in labelled) and sum(looks[x] == PHOTO for x in images) >= len(labelled):
        return {}  # these "images" are more masks, and the photos would be left over
    left_over = {stem_of(x.name) for x in images if looks[x] == PHOTO and x not in labelled and x not in named}
    if any(looks[x] == FLAT and stem_of(x.name) in left_over for x in labelled):  # so are some of them
        pairs = pair([path for path in images if path not in named and looks[path] != FLAT], list(named))
    proven = {named[path] for path, found in pairs.items() if found}
    return {path: found for path, found in pairs.items() if named[path] in proven}


def find_suspected_masks(images: Sequence[Path], looks: Mapping[Path, str], pair: Pair) -> list[Path]:
    """Returns the images that look like masks among photos: many in one folder, or named after a photo."""
    if not any(looks[path] == FLAT for path in images):
        return []
    found = []
    pairs = pair([x for x in images if looks[x] == PHOTO], [x for x in images if looks[x] != PHOTO])
    for group in by_folder_and_type(images):
        flat = [path for path in group if looks[path] == FLAT]
        if len(flat) >= max(2, _MANY_FLAT * len(group)):
            found += [path for path in group if looks[path] == FLAT or pairs.get(path)]
        elif any(pairs[path] for path in flat):
            found += [path for path in group if pairs.get(path)]
    return found


def without_copies(masks: Sequence[Path]) -> list[Path]:
    """Returns an image's masks without the copies that labelme and VOC keep: arrays, and SegmentationClassAug."""
    masks = [mask for mask in masks if mask.suffix.lower() != '.npy'] or masks
    lengths = [min((len(x) for x in mask.parts[:-1] if folded(x).startswith(VOC_FOLDER)), default=0) for mask in masks]
    return [mask for mask, length in zip(masks, lengths) if length == min(lengths) or not min(lengths)]
