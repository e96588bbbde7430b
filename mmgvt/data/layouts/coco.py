"""COCO's JSON. Classes are matched between files by name, and ordered by their training ids."""

from __future__ import annotations

import json
import mmap
from array import array
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...progress import track
from ..examining import has_size, stated_size
from ..finder import AMBIGUOUS, ImageFinder
from ..findings import Defect
from ..folder import Folder
from ..inventory import Inventory
from ..label_files import note_unlabelled
from ..names import TEST, TRAIN, VAL, folded, stem_of, tidy, words
from ..objects import Objects
from ..records import AnnotatedImage, Size
from ..splits import listed_splits, with_unnamed_settled
from ..text import read_bytes
from .base import DETECTION, Layout, ReadOptions

LARGEST_FILE = 1 << 33  # bytes; COCO's training file has a sixteenth of that
_OTHER_TASKS = {'captions', 'keypoints', 'stuff', 'panoptic', 'info'}
_YES = ('1', '1.0', 'true')
_NO_MASK: tuple[object, ...] = (None, [], [[]], {}, '')


class _File(NamedTuple):
    path: Path
    split: str
    images: list[dict]
    annotations: list[dict]
    categories: list[dict]


def _lists_images(path: Path) -> bool:
    """Without parsing, so that a file which was cut short is recognised too."""
    with suppress(OSError, ValueError), open(path, 'rb') as file, mmap.mmap(
        file.fileno(), 0, access=mmap.ACCESS_READ
    ) as text:
        keys = '"images"', '"file_name"'
        return any(all(text.find(key.encode(code)) >= 0 for key in keys) for code in ('utf-8', 'utf-16-le'))
    return False


def _files_with_images(folder: Folder) -> list[Path]:
    candidates = folder.with_suffix('.json')
    stems = {stem_of(image.name) for image in folder.images} if len(candidates) > 8 else set()  # one for each image
    return [path for path in candidates if stem_of(path.name) not in stems and _lists_images(folder.root / path)]


def _annotation_files(folder: Folder) -> list[Path]:
    files = _files_with_images(folder)
    files = [path for path in files if not _OTHER_TASKS & set(words(path.name))]
    named = [path for path in files if 'instances' in words(path.name)]  # Datumaro writes labels_train.json beside it
    return [path for path in files if not (named and words(path.name)[:1] == ('labels',))]


def _identity(value: object) -> object:
    """Ids may be written 7, 7.0 or "7"."""
    if type(value) is int:
        return value
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    return int(text) if text.isdecimal() and len(text) < 40 and text == str(int(text)) else text


def _compact(entry: dict) -> dict:
    """Polygons are most of a large file, and arrays hold them in a quarter of the memory."""
    polygons = entry.get('segmentation')
    if type(polygons) is list and polygons != [[]]:
        with suppress(TypeError, OverflowError):
            entry['segmentation'] = [array('d', polygon) for polygon in polygons]
    return entry


def _parse(path: Path) -> dict:
    try:
        document = json.loads(read_bytes(path, LARGEST_FILE), object_hook=_compact)
    except Defect:
        raise
    except (ValueError, RecursionError) as error:
        raise Defect('Files are not valid JSON in UTF-8', error, 'Export them again.') from error
    return document if isinstance(document, dict) else {}


def _load(path: Path, split: str, root: Path) -> _File:
    document = _parse(root / path)
    for key, needed in ('images', {'id', 'file_name'}), ('categories', {'id', 'name'}), ('annotations', set()):
        entries = document.get(key)
        if not isinstance(entries, list) or not all(isinstance(e, dict) and e.keys() >= needed for e in entries):
            detail = f'"{key}" must be a list of objects' + (f' with {sorted(needed)}' if needed else '')
            raise Defect('Files lack a part that COCO has', detail)
    return _File(path, split, document['images'], document['annotations'], document['categories'])


def _categories(file: _File, inventory: Inventory) -> dict[object, str]:
    """From id to name, in the order of the ids. Roboflow's parent of all the classes is left out."""
    used = {_identity(annotation.get('category_id')) for annotation in file.annotations}
    names: dict[object, str] = {}
    for category in file.categories:
        key, name = _identity(category['id']), '' if category['name'] is None else tidy(str(category['name']))
        is_parent = (
            any(other is not category and other.get('supercategory') == category['name'] for other in file.categories)
            if key not in used and str(category.get('supercategory')).lower() in ('none', '')
            else False
        )
        if is_parent:
            inventory.note(f'The category {name!r} has no objects and only groups the others, so it is no class.')
        elif key in names or not name:
            inventory.problem('Categories are unnamed, or repeat an id', file.path, f'id {key}', 'Give each its own.')
        else:
            names[key] = name
    for name, count in Counter(name for key, name in names.items() if key in used).items():
        if count > 1:
            remedy = 'Give them one id if they are one class, or else different names.'
            inventory.problem('Categories with objects repeat a name', file.path, repr(name), remedy)
    return dict(sorted(names.items(), key=lambda item: (len(str(item[0])), str(item[0]))))


def _listed_images(file: _File, split: str | None, find: ImageFinder, inventory: Inventory) -> dict[object, Any]:
    """By image id, its file and its stated size; None for an image that has a problem."""
    listed: dict[object, tuple[Path, Size | None] | None] = {}
    for entry, found in zip(file.images, find([str(entry['file_name']) for entry in file.images], file.path, split)):
        key = _identity(entry['id'])
        if key in listed:
            inventory.problem('Image ids appear twice', file.path, f'id {key}', 'Give each image its own.')
        elif isinstance(found, Defect):
            inventory.refuse(found, file.path)
        listed[key] = (
            None
            if key in listed or isinstance(found, Defect)
            else (found, stated_size(entry.get('width'), entry.get('height')))
        )
    return listed


def _is_crowd(annotation: dict) -> bool:
    flag = annotation.get('iscrowd')
    return bool(flag) and str(flag).lower() in _YES


def _brushed_categories(files: list[_File], names: dict[Path, dict[object, str]], inventory: Inventory) -> set[str]:
    """CVAT marks every mask that was painted with a brush as a crowd. These are the classes where that is the case.

    A real crowd is rare, and comes with single objects of its class.
    """
    painted: Counter[str | None] = Counter()
    single: Counter[str | None] = Counter()
    is_cvats = False
    for file in files:
        for annotation in file.annotations:
            name = names[file.path].get(_identity(annotation.get('category_id')))
            if not _is_crowd(annotation):
                single[name] += 1
            elif isinstance(annotation.get('segmentation'), dict):
                painted[name] += 1
                is_cvats |= isinstance(annotation.get('attributes'), dict) and 'occluded' in annotation['attributes']
    brushed = {
        name
        for name, count in painted.items()
        if name and (is_cvats or count >= max(single[name], 2) or not single[name])
    }
    if brushed:
        inventory.note(
            f'{sum(painted[name] for name in brushed)} masks have iscrowd=1, as CVAT marks all that a brush paints. '
            'They are learned as single objects. If they are real crowds, pass --crowds ignore.'
        )
    return brushed


def _add_objects(
    file: _File,
    records: dict[object, AnnotatedImage | None],
    labels: dict[object, int | None],
    learned: set[int],
    objects: Objects,
) -> None:
    """Crowds of the classes `learned` count as single objects."""
    for annotation in track(file.annotations, f'Checking {len(file.annotations)} annotations in {file.path.name}'):
        image, category = _identity(annotation.get('image_id')), _identity(annotation.get('category_id'))
        try:
            if image not in records or category not in labels:
                unknown = f'image_id {image}' if image not in records else f'category_id {category}'
                raise Defect('Objects have an id that the file does not list', unknown)
            record, label, mask = records[image], labels[category], annotation.get('segmentation')
            if record and label is not None:  # if not, that has been reported
                is_crowd = (
                    _is_crowd(annotation) and label not in learned or str(annotation.get('ignore')).lower() in _YES
                )
                area = annotation.get('area')
                area = area if isinstance(area, (int, float)) and area < float('inf') else 0
                objects.add(record, label, annotation.get('bbox'), None if mask in _NO_MASK else mask, is_crowd, area)
        except Defect as defect:
            objects.drop(defect, file.path, f'annotation {annotation.get("id")}')
        annotation.clear()


def _labels(file: _File, names: dict[object, str], inventory: Inventory) -> dict[object, int | None]:
    exact = {name: label for label, name in enumerate(inventory.classes)}
    loose = {folded(name): label for name, label in exact.items()}
    labels = {key: exact.get(name, loose.get(folded(name))) for key, name in names.items()}
    if None in labels.values():
        used = {_identity(annotation.get('category_id')) for annotation in file.annotations}
        if extra := [names[key] for key, label in labels.items() if label is None and key in used]:
            inventory.problem(
                'Classes have objects but are not in the training file', file.path, extra, 'Use its names.'
            )
    return labels


def _read(inventory: Inventory[AnnotatedImage], folder: Folder, options: ReadOptions) -> None:
    named = {path: folder.split_of(path, with_name=True) for path in _annotation_files(folder)}
    files = []
    for path, split in with_unnamed_settled(named, inventory).items():
        try:
            files.append(_load(path, split, folder.root))
        except Defect as defect:
            inventory.refuse(defect, path)
    if not any(file.split == TRAIN for file in files):
        if not inventory.problems:
            inventory.problem(
                'No COCO file is of a training split.', remedy='Is it empty, or not named as train.json is?'
            )
        return
    names = {file.path: _categories(file, inventory) for file in files}
    trained = [name for file in files if file.split == TRAIN for name in names[file.path].values()]
    inventory.classes = list(dict.fromkeys(trained))
    brushed = _brushed_categories(files, names, inventory) if options.crowds == 'auto' else set()
    learned = {label for label, name in enumerate(inventory.classes) if name in brushed or options.crowds == 'train'}

    find, objects = ImageFinder(folder), Objects(inventory)
    listed = {file.path: _listed_images(file, named[file.path], find, inventory) for file in files}
    images = {entry[0]: file.split for file in files for entry in listed[file.path].values() if entry}
    # One file for all the images leaves their splits to the lists and the folders.
    has_one_split = set(named.values()) == {None}
    moved = {image: folder.split_of(image) or TRAIN for image in images} if has_one_split else {}
    moved.update(listed_splits(folder, inventory) if has_one_split else {})
    moved = moved if TRAIN in moved.values() else {}
    inventory.test_files.update(image for image, split in images.items() if moved.get(image, split) == TEST)
    note_unlabelled(images, folder, inventory)
    pictures, seen = folder.pictures.read(images, inventory, options.channels), set()
    for file in files:
        records: dict[object, AnnotatedImage | None] = dict.fromkeys(listed[file.path])
        for key, (image, size) in ((key, entry) for key, entry in listed[file.path].items() if entry):
            if (image, file.split) in seen:
                inventory.problem('Images are listed twice in one split', file.path, image, 'Keep one file for each.')
            elif image in pictures and has_size(image, pictures[image], size, file.path, inventory):
                records[key] = objects.image(image, pictures[image].size, moved.get(image, file.split))
            seen.add((image, file.split))
        _add_objects(file, records, _labels(file, names[file.path], inventory), learned, objects)
    objects.finish()


def held_out_images(folder: Folder, inventory: Inventory) -> dict[Path, str]:
    """The images that a validation or a test file lists, each with its split. All splits may share one folder."""
    splits = {path: folder.split_of(path, with_name=True) for path in _files_with_images(folder)}
    held_out = {path: split for path, split in splits.items() if split in (VAL, TEST)}
    find, found = ImageFinder(folder) if held_out else None, {}
    for path, split in held_out.items():
        assert find is not None and split is not None
        try:
            images = _parse(folder.root / path).get('images')
        except Defect as defect:
            inventory.refuse(defect, path)
            continue
        names = (
            [str(entry.get('file_name')) for entry in images if isinstance(entry, dict)]
            if isinstance(images, list)
            else []
        )
        for image in find(names, path, split):
            if isinstance(image, Path):
                found[image] = split
            elif image.what == AMBIGUOUS:  # either might be trained on
                inventory.refuse(image, path)
    return found


LAYOUT = Layout('COCO', DETECTION, lambda folder: bool(_annotation_files(folder)), _read)
