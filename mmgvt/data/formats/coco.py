"""COCO's JSON. Classes are matched between files by name, and ordered by their training ids."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Iterable, Mapping, NamedTuple

from ...utils.progress import track
from ..findings import Defect
from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.image_finder import ImageFinder
from ..io.names import TEST, TRAIN, match_classes, printable
from ..records import AnnotatedImage
from ..splits.declared import assign_unknown_splits, listed_splits
from ..validate.images import check_images, has_size
from ..validate.label_files import note_unlabelled
from ..validate.objects import ObjectCollector
from .base import DETECTION, Format, ReadOptions
from .coco_files import CocoFile, annotation_files, class_names, load, normalize_id

_YES = ('1', '1.0', 'true')
_NO_MASK: tuple[object, ...] = (None, [], [[]], {}, '')
_CROWDS_PER_SINGLE = 2  # in a class with more, they are no crowds


class _Listed(NamedTuple):
    image: Path
    size: tuple[object, object]


def _listed_images(
    file: CocoFile, split: str | None, find: ImageFinder, index: DatasetIndex
) -> dict[object, _Listed | None]:
    """Returns a file's images by their ids, with None for an image that has a problem."""
    listed: dict[object, _Listed | None] = {}
    for entry, found in zip(file.images, find([str(entry['file_name']) for entry in file.images], file.path, split)):
        key = normalize_id(entry['id'])
        if key in listed:
            index.problem('Image ids appear twice', file.path, f'id {key}', 'Give each image a different id.')
            listed[key] = None
        elif isinstance(found, Defect):
            index.add_defect(found, file.path)
            listed[key] = None
        else:
            listed[key] = _Listed(found, (entry.get('width'), entry.get('height')))
    return listed


def _is_set(flag: object) -> bool:
    return bool(flag) and str(flag).lower() in _YES


def _brushed_categories(files: list[CocoFile], names: dict[Path, dict[object, str]], index: DatasetIndex) -> set[str]:
    """Returns the classes whose crowds are single objects: CVAT marks every mask painted with a brush as a crowd.

    A real crowd is rare, and comes with single objects of its class.
    """
    painted: Counter[str | None] = Counter()
    single: Counter[str | None] = Counter()
    is_cvats = False
    for file in files:
        for annotation in file.annotations:
            name = names[file.path].get(normalize_id(annotation.get('category_id')))
            if not _is_set(annotation.get('iscrowd')):
                single[name] += 1
            elif isinstance(annotation.get('segmentation'), dict):
                painted[name] += 1
                is_cvats |= isinstance(annotation.get('attributes'), dict) and 'occluded' in annotation['attributes']
    brushed = {name for name in painted if name and (is_cvats or painted[name] > _CROWDS_PER_SINGLE * single[name])}
    if brushed:
        index.note(
            f'{sum(painted[name] for name in brushed)} masks have iscrowd=1, as CVAT marks all that a brush paints. '
            'They are learned as single objects. If they are real crowds, pass --crowds ignore.'
        )
    return brushed


def _add_objects(
    file: CocoFile,
    records: dict[object, AnnotatedImage | None],
    labels: dict[object, int | None],
    learned: set[int],
    objects: ObjectCollector,
) -> None:
    """Adds a file's annotations to their records. Crowds of the classes in `learned` count as single objects."""
    title = f'Checking {len(file.annotations)} annotations in {printable(file.path.name)}'
    for annotation in track(file.annotations, title):
        image, category = normalize_id(annotation.get('image_id')), normalize_id(annotation.get('category_id'))
        with objects.dropping(file.path, f'annotation {annotation.get("id")}'):
            if image not in records or category not in labels:
                unknown = f'image_id {image}' if image not in records else f'category_id {category}'
                raise Defect('Objects have an id that the file does not list', unknown)
            record, label, mask = records[image], labels[category], annotation.get('segmentation')
            if record and label is not None:  # if not, that has been reported
                is_crowd = _is_set(annotation.get('iscrowd')) and label not in learned
                is_crowd |= _is_set(annotation.get('ignore'))
                area = annotation.get('area')
                area = area if isinstance(area, (int, float)) and area < float('inf') else 0
                objects.add(record, label, annotation.get('bbox'), None if mask in _NO_MASK else mask, is_crowd, area)
        annotation.clear()


def _labels(file: CocoFile, names: dict[object, str], index: DatasetIndex) -> dict[object, int | None]:
    matched = match_classes(names.values(), index.classes)
    labels = {key: matched.get(name) for key, name in names.items()}
    if None in labels.values():
        used = file.used_categories()
        if extra := [names[key] for key, label in labels.items() if label is None and key in used]:
            index.problem('Classes have objects but are not in the training file', file.path, extra, 'Use its names.')
    return labels


def _splits_of_images(images: Iterable[Path], folder: Folder, index: DatasetIndex) -> Mapping[Path, str]:
    """Returns each image's split by the list files and its folders, for COCO files that name no split."""
    splits = {**{image: folder.split_of(image) or TRAIN for image in images}, **listed_splits(folder, index)}
    return splits if TRAIN in splits.values() else {}


def _read(index: DatasetIndex[AnnotatedImage], folder: Folder, options: ReadOptions) -> None:
    named = {path: folder.split_of(path, with_name=True) for path in annotation_files(folder)}
    files = []
    for path, split in assign_unknown_splits(named, index).items():
        with index.reading(path):
            files.append(load(path, split, folder.root))
    if not any(file.split == TRAIN for file in files):
        if not index.problems:
            index.problem('No COCO file is of a training split.', remedy='Is it empty, or not named as train.json is?')
        return
    names = {file.path: class_names(file, index) for file in files}
    trained = [name for file in files if file.split == TRAIN for name in names[file.path].values()]
    index.classes = list(dict.fromkeys(trained))
    brushed = _brushed_categories(files, names, index) if options.crowds == 'auto' else set()
    learned = {label for label, name in enumerate(index.classes) if name in brushed or options.crowds == 'train'}

    find, objects = ImageFinder(folder), ObjectCollector(index)
    listed = {file.path: _listed_images(file, named[file.path], find, index) for file in files}
    images = {entry.image: file.split for file in files for entry in listed[file.path].values() if entry}
    moved = _splits_of_images(images, folder, index) if set(named.values()) == {None} else {}
    index.test_files.update(image for image, split in images.items() if moved.get(image, split) == TEST)
    note_unlabelled(images, folder, index)
    image_infos, seen = check_images(images, folder, index), set()
    for file in files:
        records: dict[object, AnnotatedImage | None] = dict.fromkeys(listed[file.path])
        for key, (image, size) in ((key, entry) for key, entry in listed[file.path].items() if entry):
            if (image, file.split) in seen:
                index.problem('Images are listed twice in one split', file.path, image, 'Keep one file for each.')
            elif image in image_infos and has_size(image, image_infos[image], size, file.path, index):
                records[key] = record = objects.add_image(image, image_infos[image].size, moved.get(image, file.split))
                record.coco_id = key
            seen.add((image, file.split))
        labels = _labels(file, names[file.path], index)
        category_ids = {index.classes[label]: key for key, label in labels.items() if label is not None}
        index.category_ids.setdefault(file.split, category_ids)
        _add_objects(file, records, labels, learned, objects)
    objects.finish()


FORMAT = Format('COCO', DETECTION, lambda folder: bool(annotation_files(folder)), _read)
