"""Listing the ways in which a folder can be read, each with the flags that ask for it."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import islice, product
from pathlib import Path
from typing import Collection, Hashable, Iterable, Iterator, Mapping, NamedTuple, Sequence

from .findings import Candidate
from .formats import CLASS_FOLDERS, FORMATS, INSTANCE_MASKS, MASKS, UNLABELLED, class_folders, data_yaml, voc_masks
from .formats.base import CLASSIFICATION, DETECTION, SEGMENTATION
from .formats.coco_files import named_images
from .index import DatasetIndex, are_few
from .io.contents import COCO, READ, YOLO
from .io.folder import Folder
from .io.masks import INSTANCES, PREVIEW, without_copies
from .io.names import TRAIN, VAL, split_of, stem_of
from .io.pairing import Pairs
from .io.patterns import patterns_for
from .splits.declared import listed_splits
from .validate.class_lists import given_lists, named_lists, possible_lists, read_lists
from .validate.list_scopes import ListScopes

_MAX_CANDIDATES, _MAX_ALTERNATIVES, _MAX_FOLDERS, _CLASSES_SHOWN = 16, 4, 24, 4


class _Link(NamedTuple):
    """A label file, with a name that it holds, and an image which that may mean."""

    file: Path
    name: str
    image: Path


def _links(pairs: Pairs) -> list[_Link]:
    return [_Link(file, '', image) for file, images in pairs.items() for image in images]


class _Set(NamedTuple):
    """What the files of one set of images or labels have in common."""

    folders: tuple[str, ...]
    kind: str


def _alternatives(sets: Mapping[_Set, set], max_shared: float) -> Iterator[set[_Set]]:
    """Yields choices of sets that do not compete for the same things, until every set has been in one.

    Each choice starts with one set, and prefers those whose folders are named most like that one's. A set
    competes if more than the share `max_shared` of its things is taken.
    """
    left = dict.fromkeys(sets)
    while left:
        chosen, first = set(), next(iter(left))
        taken: set[Hashable] = set()
        likeness = {x: (x == first, len(set(x.folders) & set(first.folders)), x.kind == first.kind) for x in sets}
        for each in sorted(sets, key=lambda x: (likeness[x], x in left), reverse=True):
            if len(sets[each] & taken) <= max_shared * len(sets[each]):
                chosen.add(each)
                taken |= sets[each]
                left.pop(each, None)
        yield chosen


def _image_set(link: _Link) -> _Set:
    return _Set(link.image.parts[:-1], link.image.suffix.lower())


def _label_set(link: _Link) -> _Set:
    """Each COCO file is a set. Other files form one by their folder, their type and what they add to images' names."""
    stem, image_stem = stem_of(link.file.name), stem_of(link.image.name)
    added = re.sub(r'\d', '', stem.replace(image_stem, '', 1)) if image_stem in stem else ''
    return _Set(link.file.parts[:-1], link.file.name if link.name else added + link.file.suffix.lower())


def _choices(links: Sequence[_Link], max_shared: float) -> Iterator[list[_Link]]:
    by_labels = defaultdict(set)
    for link in links:
        by_labels[_label_set(link)].add(link.image)
    for label_sets in islice(_alternatives(by_labels, max_shared), _MAX_ALTERNATIVES):
        kept, by_images = [link for link in links if _label_set(link) in label_sets], defaultdict(set)
        for link in kept:
            by_images[_image_set(link)].add(link[:2])
        for image_sets in islice(_alternatives(by_images, max_shared), _MAX_ALTERNATIVES):
            yield [link for link in kept if _image_set(link) in image_sets]


def _has_conflict(links: Sequence[_Link]) -> bool:
    """Returns whether a label fits two images, or an image has two labels. COCO's files of two splits may share one."""
    labelled = {(x.image, split_of(x.file.parts) if x.name else None, x.file) for x in links}
    return len({x[:2] for x in links}) < len(set(links)) or len({x[:2] for x in labelled}) < len(labelled)


def _readings(links: Sequence[_Link]) -> Iterator[list[_Link]]:
    """Yields the choices of links in which an image has one label file, and a label one image."""
    choices = list(_choices(links, 0.5))
    sound = [each for each in choices if not _has_conflict(each)]
    yield from sound
    if len(sound) < len(choices):
        yield from (each for each in _choices(links, 0) if each not in sound and not _has_conflict(each))


class _Search:
    def __init__(self, folder: Folder, index: DatasetIndex) -> None:
        self.folder = folder
        scratch: DatasetIndex = DatasetIndex(folder.root)
        self.listed = {**listed_splits(folder, scratch), **listed_splits(folder, scratch, voc_masks.IMAGE_SET)}
        data_yamls = data_yaml.read_data_yamls(folder, scratch)
        self.listed.update(data_yaml.described_splits(data_yamls, folder, scratch))
        self.masks = {*folder.masks.files(), *folder.suspected_masks}
        self.linked: set[Path] = set()  # the label files that may have an image
        has_names = named_lists(folder) or data_yamls
        self.unnamed = [] if has_names and index.has_class_names else [[file] for file in possible_lists(folder)[:2]]
        self.yolo_lists, self.mask_lists = (
            data_yaml.class_lists(data_yamls, folder, scratch),
            read_lists(folder, scratch),
        )

    def _list_choices(self, name: str, links: list[_Link]) -> list[list[Path]]:
        """Returns each set of files that --labels may name as the lists of these labels' classes."""
        if name in READ and name != YOLO:
            return [[]]
        lists, labels_of = self.yolo_lists if name == YOLO else self.mask_lists, {x.image: x.file for x in links}
        choices = ListScopes(lists, labels_of, self.folder, name != YOLO).choices()
        if choices is None and lists and (given := given_lists(self.folder)):
            return [given]
        return [*self.unnamed, []] if choices is None else choices

    def _split(self, link: _Link) -> str | None:
        by_file = self.folder.split_of(link.file, with_name=True) if link.name else None
        return by_file or self.listed.get(link.image) or self.folder.split_of(link.image)

    def _with_and_without_strays(self, links: list[_Link]) -> Iterator[tuple[list[_Link], str]]:
        """Yields the links without those of no known split if there is a training split, and then with them."""
        homes = {_image_set(link) for link in links if self._split(link) and not link.name}
        strays = {link for link in links if not self._split(link) and _image_set(link) not in homes}
        if strays and any(self._split(link) == TRAIN for link in links):
            first = min(strays)
            name = first.file if first.name else first.image.parent
            yield [link for link in links if link not in strays], f', without {name}'
            yield links, f', with {name} as training data'
        else:
            yield links, ''

    def _few_orphans(self, files: set[Path], images: set[Path], labels: Iterable[Path]) -> set[Path]:
        """Returns the labels among `files` that have no image, if they are few. The flags need not leave them out."""
        homes = {(x.parts[:-1], x.suffix.lower()) for x in files}
        found = {x for x in labels if (x.parts[:-1], x.suffix.lower()) in homes} - self.linked - images
        return found if are_few(len(found), len(found) + len(files)) else set()

    def _flags(self, name: str, links: list[_Link], rivals: Collection[Path]) -> tuple[list[str], list[str]] | None:
        """Returns the patterns of --images and of --labels that select these links, and none of the rival labels."""
        files, homes = {link.file for link in links}, set(map(_image_set, links))
        images = {link.image for link in links}
        images.update(
            x for x in self.folder.photos if (x.parts[:-1], x.suffix.lower()) in homes and x not in self.masks
        )
        label_folders, image_folders = ({path.parts[:-1] for path in each} for each in (files, images))
        others = [
            x for x in self.folder.images if x not in images and not (x in files and x.parts[:-1] in image_folders)
        ]
        apart = [
            x for x in self.folder.images if x not in files and (name not in READ or x.parts[:-1] not in label_folders)
        ]
        harmless = self._few_orphans(files, images, [*rivals, *self.masks])
        rivals = [file for file in rivals if file not in files and file not in harmless]
        apart = [file for file in apart if file not in harmless]
        labels = patterns_for(files, [*rivals, *apart]) or (patterns_for(files, rivals) if name in READ else None)
        found = patterns_for(images, others)
        return (found, labels) if found and labels else None

    def labelled(
        self, name: str, readings: Iterable[list[_Link]], rivals: Collection[Path] = ()
    ) -> Iterator[Candidate]:
        for links, remark in (each for reading in readings for each in self._with_and_without_strays(reading)):
            if links and (flags := self._flags(name, links, rivals)):
                summary = f'{FORMATS[name].name} for {len({link.image for link in links})} images{remark}'
                for lists in self._list_choices(name, links):
                    named = f', with the classes of {" and ".join(map(str, lists))}' if lists else ''
                    yield Candidate(name, flags[0], [*flags[1], *(file.as_posix() for file in lists)], summary + named)

    def _whole_coco_sets(self, links: list[_Link]) -> list[list[_Link]]:
        """Returns the links of each folder of COCO files that has several splits, and so is a data set by itself."""
        by_folder = defaultdict(list)
        for link in (link for link in links if link.name):
            by_folder[link.file.parts[:-1]].append(link)
        files = {home: {link.file for link in each} for home, each in by_folder.items()}
        splits = {home: {self.folder.split_of(x, with_name=True) for x in each} for home, each in files.items()}
        return [each for home, each in by_folder.items() if len(by_folder) > 1 and splits[home] >= {TRAIN, VAL}]

    def label_files(self) -> Iterator[Candidate]:
        folder = self.folder
        photos = [image for image in folder.photos if image not in self.masks]
        for name in READ:
            files = folder.label_files(name)
            if name == COCO:
                found = named_images(folder).items()
                links = [_Link(file, key, x) for file, each in found for key, images in each.items() for x in images]
            else:
                pairs = folder.pair_loosely(photos, files)
                pairs.update(folder.pair_loosely(folder.photos, [file for file in files if not pairs[file]]))
                links = _links(pairs)
            self.linked.update(link.file for link in links)
            links = [link for link in links if link.image not in folder.outside]
            readings = [x for each in (*self._whole_coco_sets(links), links) for x in _readings(each)]
            yield from self.labelled(name, readings, folder.contents.labels[name])

    def _mask_links(self) -> tuple[list[_Link], list[_Link]]:
        """Returns the links of the masks that may hold classes, and of those that are named as holding objects."""
        photos = [image for image in self.folder.photos if image not in self.masks]
        masks_of = defaultdict(list)
        for link in _links(self.folder.pair_loosely(photos, sorted(self.masks))):
            masks_of[link.image].append(link.file)
            self.linked.add(link.file)
        objects, previews = self.folder.masks.files(INSTANCES), self.folder.masks.files(PREVIEW)
        semantic, numbered = [], []
        for image, masks in masks_of.items():
            classes = [mask for mask in masks if mask not in objects and (mask not in previews or len(masks) == 1)]
            semantic += [_Link(mask, '', image) for mask in without_copies(classes)]
            numbered += [_Link(mask, '', image) for mask in without_copies([x for x in masks if x in objects])]
        return semantic, numbered

    def mask_files(self, tasks: Collection[str]) -> Iterator[Candidate]:
        semantic, numbered = self._mask_links()
        names = (name for name, each in FORMATS.items() if each.task == SEGMENTATION and each.recognises(self.folder))
        name, named = next(names, MASKS), self.folder.masks.files()
        by_name = [link for link in semantic if link.file in named]
        if name == 'cityscapes':  # which chooses among an image's masks itself
            for_classes, for_objects = [by_name], list(_readings(numbered))
        else:
            for_classes = [*_readings(by_name), *_readings(semantic + numbered)]
            for_objects = [*(x + y for x, y in product(_readings(numbered), _readings(semantic))), *for_classes]
        if SEGMENTATION in tasks:
            yield from self.labelled(name, for_classes)
        if DETECTION in tasks:
            yield from self.labelled(INSTANCE_MASKS, for_objects)

    def class_folders(self, is_asked: bool) -> Iterator[Candidate]:
        for folders, names in class_folders.layouts(self.folder, is_asked):
            patterns, depths = sorted(x.as_posix() for x in folders), {len(x.parts) for x in folders}
            if len(patterns) > _MAX_FOLDERS:
                is_whole = len(depths) == 1 and not names & {x.name for x in folders}
                patterns = ['/'.join('*' * depths.pop())] if is_whole else []
            if patterns:
                shown = ', '.join(sorted(names)[:_CLASSES_SHOWN]) + ', ...' * (len(names) > _CLASSES_SHOWN)
                yield Candidate(CLASS_FOLDERS, patterns, [], f'{len(names)} classes: {shown}')


def _shortlist(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Returns the first few candidates with different flags. The many of one format do not crowd out another's."""
    by_format: dict[str, dict[str, Candidate]] = defaultdict(dict)
    for candidate in candidates:
        by_format[candidate.format].setdefault(str(candidate._replace(summary='')), candidate)
    while sum(map(len, by_format.values())) > _MAX_CANDIDATES:
        max(reversed(by_format.values()), key=len).popitem()
    return [candidate for each in by_format.values() for candidate in each.values()]


def find_candidates(folder: Folder, index: DatasetIndex, task: str | None) -> list[Candidate]:
    """Returns the ways to read a folder for a task, or for any task."""
    search, tasks = _Search(folder, index), [task] if task else [SEGMENTATION, DETECTION, CLASSIFICATION]
    found = [*(search.label_files() if DETECTION in tasks else ()), *search.mask_files(tasks)]
    if CLASSIFICATION in tasks:
        found += search.class_folders(task is not None)
    found = _shortlist(found)
    if task is None and folder.photos and (not found or all(each.format == CLASS_FOLDERS for each in found)):
        found.append(Candidate(UNLABELLED, [], [], 'the images alone, for pretraining'))
    return found
