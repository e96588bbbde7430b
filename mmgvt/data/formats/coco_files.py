"""Finding and parsing COCO's JSON files."""

from __future__ import annotations

from array import array
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..findings import Defect
from ..index import DatasetIndex
from ..io.contents import COCO, OTHER_COCO_TASK
from ..io.folder import Folder
from ..io.image_finder import AMBIGUOUS, ImageFinder
from ..io.names import TRAIN, clean_name, words
from ..io.text import read_json

MAX_FILE_BYTES = 1 << 33  # bytes; COCO's training file has a sixteenth of that


class CocoFile(NamedTuple):
    path: Path
    images: list[dict]
    annotations: list[dict]
    categories: list[dict]

    def used_categories(self) -> set[object]:
        return {normalize_id(annotation.get('category_id')) for annotation in self.annotations}


def name_of(image: dict) -> str:
    """Returns the name of an image's file. LVIS gives only a link."""
    return str(image.get('file_name') or image.get('coco_url'))


def only_split(path: Path, folder: Folder) -> str | None:
    """Returns the split that a file's name or folder says, or None if it says none, or two as `trainval` does."""
    return None if 'trainval' in words(path.name) else folder.split_of(path, with_name=True)


def normalize_id(value: object) -> object:
    """Returns one key for an id that may be written as 7, 7.0 or "7"."""
    if type(value) is int:
        return value
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    return int(text) if text.isdecimal() and len(text) < 40 and text == str(int(text)) else text


def _compact(entry: dict) -> dict:
    """Stores an annotation's polygons as arrays. They are most of a large file, and take a quarter of the memory."""
    polygons = entry.get('segmentation')
    if type(polygons) is list and polygons != [[]]:
        with suppress(TypeError, OverflowError):
            entry['segmentation'] = [array('d', polygon) for polygon in polygons]
    return entry


def load(path: Path, root: Path) -> CocoFile:
    """Reads a COCO file. Raises a `Defect` unless it lists images, annotations and categories."""
    document = read_json(root / path, MAX_FILE_BYTES, _compact)
    for key, needed in ('images', {'id'}), ('categories', {'id', 'name'}), ('annotations', set()):
        entries = document.get(key)
        if not isinstance(entries, list) or not all(isinstance(e, dict) and e.keys() >= needed for e in entries):
            detail = f'"{key}" must be a list of objects' + (f' with {sorted(needed)}' if needed else '')
            raise Defect('Files lack a part that COCO has', detail)
    return CocoFile(path, document['images'], document['annotations'], document['categories'])


def _is_parent(category: dict, groups: Counter) -> bool:
    """Returns whether a category has no supercategory itself, and is the supercategory of another."""
    is_root = str(category.get('supercategory')).lower() in ('none', '')
    return is_root and groups[str(category['name'])] > (category.get('supercategory') == category['name'])


def class_names(file: CocoFile, index: DatasetIndex) -> dict[object, str]:
    """Returns each category's name by its id, in the order of the ids. Roboflow's parent category is left out."""
    used, names = file.used_categories(), {}
    groups = Counter(str(category.get('supercategory')) for category in file.categories)
    for category in file.categories:
        key, name = normalize_id(category['id']), '' if category['name'] is None else clean_name(str(category['name']))
        if name and key not in used and _is_parent(category, groups):
            index.note(f'The category {name!r} has no objects and only groups the others, so it is no class.')
        elif key in names or not name:
            index.problem('Categories are unnamed, or repeat an id', file.path, f'id {key}', 'Give each its own.')
        else:
            names[key] = name
    for name, count in Counter(name for key, name in names.items() if key in used).items():
        if count > 1:
            remedy = 'Give them one id if they are one class, or else different names.'
            index.problem('Categories with objects repeat a name', file.path, repr(name), remedy)
    return dict(sorted(names.items(), key=lambda item: (len(str(item[0])), str(item[0]))))


def held_out_images(folder: Folder, index: DatasetIndex) -> dict[Path, str]:
    """Returns the split of each image that a validation or a test file lists. All splits may share one folder."""
    others = [path for path, name in folder.contents.unread.items() if name == OTHER_COCO_TASK]
    splits = {path: folder.split_of(path, with_name=True) for path in (*folder.label_files(COCO), *others)}
    held_out = {path: split for path, split in splits.items() if split and split != TRAIN}
    find, found = ImageFinder(folder), {}
    for path, split in held_out.items():
        images = None
        with index.reading(path) as full_path:
            images = read_json(full_path, MAX_FILE_BYTES, _compact).get('images')
        entries = images if isinstance(images, list) else []
        for image in find([name_of(entry) for entry in entries if isinstance(entry, dict)], path, split):
            if isinstance(image, Path):
                found[image] = split
            elif image.what == AMBIGUOUS:  # either might be trained on
                index.add_defect(image, path)
    return found


def named_images(folder: Folder) -> dict[Path, dict[str, list[Path]]]:
    """Returns, for each COCO file that can be read, the images that each of its names may mean."""
    find, found = ImageFinder(folder), {}
    for path in folder.label_files(COCO):
        with suppress(Defect):
            names = list(map(name_of, load(path, folder.root).images))
            images = zip(names, find(names, path, only_split(path, folder)))
            found[path] = {
                name: [image] if isinstance(image, Path) else find.namesakes(name, path) * (image.what == AMBIGUOUS)
                for name, image in images
            }
    return found
