"""COCO's JSON. Classes are matched between files by name, and ordered by their training ids."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Dict, NamedTuple, Optional

from ...utils.progress import track
from ..findings import Defect
from ..index import LABEL, DatasetIndex
from ..io.contents import COCO
from ..io.folder import Folder
from ..io.image_finder import AMBIGUOUS, ImageFinder
from ..io.names import TEST, TRAIN, match_classes, printable
from ..records import AnnotatedImage, Size
from ..splits.declared import assign_unknown_splits, given_splits
from ..validate.box_forms import BoxForm, find_box_form
from ..validate.geometry import upright_box
from ..validate.images import check_images, has_size
from ..validate.label_files import note_unlabelled
from ..validate.objects import ObjectCollector
from .base import DETECTION, Format, ReadOptions
from .coco_files import CocoFile, class_names, load, name_of, normalize_id, only_split

_YES = ('1', '1.0', 'true')
_NO_MASK: tuple[object, ...] = (None, [], [[]], {}, '')
_BOXES_SAMPLED = 500
_CROWDS_PER_SINGLE = 2  # in a class with more, they are no crowds


class _Listed(NamedTuple):
    image: Path
    size: tuple[object, object]


_Images = Dict[object, Optional[_Listed]]  # by id, with None for an image that is left out


def _listed_images(file: CocoFile, find: ImageFinder, folder: Folder, index: DatasetIndex) -> _Images:
    """Returns a file's images by their ids."""
    listed: _Images = {}
    split = only_split(file.path, folder)
    for entry, found in zip(file.images, find(list(map(name_of, file.images)), file.path, split)):
        key = normalize_id(entry['id'])
        if key in listed:
            index.problem('Image ids appear twice', file.path, f'id {key}', 'Give each image a different id.')
            listed[key] = None
        elif isinstance(found, Defect):
            report = index.doubt if found.what == AMBIGUOUS else index.problem
            report(found.what, file.path, found.detail, found.remedy)
            listed[key] = None
        elif found in folder.outside:
            listed[key] = None
        else:
            listed[key] = _Listed(found, (entry.get('width'), entry.get('height')))
    return listed


def _is_set(flag: object) -> bool:
    return bool(flag) and str(flag).lower() in _YES


def _brushed_categories(files: list[CocoFile], names: dict[Path, dict[object, str]], index: DatasetIndex) -> set[str]:
    """Returns the classes whose crowds are single objects: some tools mark every mask in RLE as a crowd.

    CVAT does so for what a brush paints, and supervision for a mask with a hole or in two parts. A real crowd is rare,
    and comes with single objects of its class.
    """
    painted: Counter[str | None] = Counter()
    single: Counter[str | None] = Counter()
    is_known_tool = any(x.get('supercategory') == 'common-objects' for file in files for x in file.categories)
    for file in files:
        for annotation in file.annotations:
            name = names[file.path].get(normalize_id(annotation.get('category_id')))
            if not _is_set(annotation.get('iscrowd')):
                single[name] += 1
            elif isinstance(annotation.get('segmentation'), dict):
                painted[name] += 1
                is_known_tool |= (
                    isinstance(annotation.get('attributes'), dict) and 'occluded' in annotation['attributes']
                )
    brushed = {
        name for name in painted if name and (is_known_tool or painted[name] > _CROWDS_PER_SINGLE * single[name])
    }
    if brushed:
        index.note(
            f'{sum(painted[name] for name in brushed)} masks have iscrowd=1, as CVAT and supervision mark all in RLE. '
            'They are learned as single objects. If they are real crowds, pass --crowds ignore.'
        )
    return brushed


def _box(annotation: dict, form: BoxForm, size: Size) -> object:
    """Returns the box of an object with no mask. CVAT gives a turned box unturned, with its `rotation` in degrees."""
    attributes = annotation.get('attributes')
    fields = {**annotation, **attributes} if isinstance(attributes, dict) else annotation
    if angle := fields.get('angle') or fields.get('theta'):
        raise Defect('Boxes have an angle, whose unit is unknown', angle, 'Give it as `rotation`, in degrees.')
    box, degrees = form.convert(annotation.get('bbox'), size), fields.get('rotation')
    return upright_box(box, degrees, size) if degrees else box


def _box_form(file: CocoFile, records: dict[object, AnnotatedImage | None]) -> BoxForm:
    """Returns the form in which a file gives its boxes, by a sample of the objects that have masks too."""
    masked = [each for each in file.annotations if each.get('segmentation') not in _NO_MASK]
    sample = masked[:: max(1, len(masked) // _BOXES_SAMPLED)]
    found = ((each, records.get(normalize_id(each.get('image_id')))) for each in sample)
    return find_box_form((each.get('bbox'), each['segmentation'], record.size) for each, record in found if record)


def _add_objects(
    file: CocoFile,
    records: dict[object, AnnotatedImage | None],
    labels: dict[object, int | None],
    learned: set[int],
    objects: ObjectCollector,
) -> None:
    """Adds a file's annotations to their records. Crowds of the classes in `learned` count as single objects."""
    title = f'Checking {len(file.annotations)} annotations in {printable(file.path.name)}'
    if (form := _box_form(file, records)).is_foreign:
        objects.index.note('Boxes are corners, centres or fractions, and are rebuilt from masks', file.path)
    for annotation in track(file.annotations, title):
        image, category = normalize_id(annotation.get('image_id')), normalize_id(annotation.get('category_id'))
        label = labels.get(category)
        name = objects.index.classes[label] if label is not None else ''
        with objects.dropping(file.path, f'annotation {annotation.get("id")}', name):
            if image not in records or category not in labels:
                unknown = f'image_id {image}' if image not in records else f'category_id {category}'
                raise Defect('Objects have an id that the file does not list', unknown)
            record, mask = records[image], annotation.get('segmentation')
            if record and label is not None:  # if not, that has been reported
                is_crowd = _is_set(annotation.get('iscrowd')) and label not in learned
                is_crowd |= _is_set(annotation.get('ignore'))
                area = annotation.get('area')
                area = area if isinstance(area, (int, float)) and area < float('inf') else 0
                if mask in _NO_MASK:
                    objects.add(record, label, _box(annotation, form, record.size), None, is_crowd, area)
                else:
                    objects.add(
                        record, label, None if form.is_foreign else annotation.get('bbox'), mask, is_crowd, area
                    )
        annotation.clear()


def _labels(file: CocoFile, names: dict[object, str], index: DatasetIndex) -> dict[object, int | None]:
    matched = match_classes(names.values(), index.classes)
    labels = {key: matched.get(name) for key, name in names.items()}
    if None in labels.values():
        used = file.used_categories()
        if extra := [names[key] for key, label in labels.items() if label is None and key in used]:
            index.problem('Classes have objects but are not in the training file', file.path, extra, 'Use its names.')
    return labels


def _images_of(listed: _Images) -> set[Path]:
    return {entry.image for entry in listed.values() if entry}


def _objects_by_image(file: CocoFile, listed: _Images) -> dict[Path, list[str]]:
    """Returns each image's objects as text, which is the same in two files that label the image alike."""
    names = {normalize_id(category['id']): category['name'] for category in file.categories}
    found: dict[Path, list[str]] = {image: [] for image in _images_of(listed)}
    for each in file.annotations:
        if entry := listed.get(normalize_id(each.get('image_id'))):
            name, mask = names.get(normalize_id(each.get('category_id'))), each.get('segmentation')
            found[entry.image].append(str((name, each.get('bbox'), hash(str(mask)), _is_set(each.get('iscrowd')))))
    return {image: sorted(objects) for image, objects in found.items()}


def _without_copies(
    files: list[CocoFile], listed: dict[Path, _Images], folder: Folder, index: DatasetIndex
) -> list[CocoFile]:
    """Leaves out a file whose labels are all in others: in those of its split, or in any if it is of no one split."""
    splits = {file.path: only_split(file.path, folder) for file in files}
    holders: dict[Path, list[CocoFile]] = {}
    objects: dict[Path, dict[Path, list[str]]] = {}
    for file in sorted(files, key=lambda file: splits[file.path] is None):
        split, images = splits[file.path], _images_of(listed[file.path])
        others = {x: [each for each in holders.get(x, ()) if split in (None, splits[each.path])] for x in images}
        if images and all(others.values()):
            for each in (file, *(each[0] for each in others.values())):
                objects[each.path] = objects.get(each.path) or _objects_by_image(each, listed[each.path])
            if all(objects[file.path][x] == objects[each[0].path][x] for x, each in others.items()):
                index.assign('COCO files whose labels are all in the others too', [file.path])
                continue
        for image in images:
            holders.setdefault(image, []).append(file)
    return [file for file in files if index.roles[file.path] == LABEL]


def _splits(
    named: dict[Path, str | None], listed: dict[Path, _Images], folder: Folder, index: DatasetIndex
) -> dict[Path, dict[Path, str]]:
    """Returns the split of each file's images: by the file's name, or if that says none, by their folders and lists."""
    images = {path: sorted(_images_of(listed[path])) for path in named}
    if not any(named.values()):
        splits = given_splits([image for each in images.values() for image in each], folder, index)
        return {path: {image: splits[image] for image in each if image in splits} for path, each in images.items()}
    for path, found in ((path, set(map(folder.split_of, images[path]))) for path in named if not named[path]):
        named[path] = found.pop() if len(found) == 1 else None
    splits = assign_unknown_splits(named, index, bool(folder.given_labels))
    index.read_as_training = {image: split for path, split in index.read_as_training.items() for image in images[path]}
    index.test_files.update(image for path, split in splits.items() if split == TEST for image in images[path])
    return {path: dict.fromkeys(images[path], split) for path, split in splits.items()}


def _read(index: DatasetIndex[AnnotatedImage], folder: Folder, options: ReadOptions) -> None:
    named = {path: folder.split_of(path, with_name=True) for path in folder.label_files(COCO)}
    index.assign(LABEL, named)
    if {TRAIN, None} & set(named.values()):
        index.test_files.update(path for path, split in named.items() if split == TEST)
    files, find = [], ImageFinder(folder)
    for path in named:
        with index.reading(path):
            files.append(load(path, folder.root))
    if index.problems:
        return
    listed = {file.path: _listed_images(file, find, folder, index) for file in files}
    index.labelled.update(*map(_images_of, listed.values()))
    files = _without_copies(files, listed, folder, index)
    named = {file.path: named[file.path] for file in files}
    splits = _splits(named, listed, folder, index)
    files = [file for file in files if file.path in splits]
    names = {file.path: class_names(file, index) for file in files}
    trained = [file for file in files if TRAIN in splits[file.path].values()] or files
    index.classes = list(dict.fromkeys(name for file in trained for name in names[file.path].values()))
    brushed = _brushed_categories(files, names, index) if options.crowds == 'auto' else set()
    learned = {label for label, name in enumerate(index.classes) if name in brushed or options.crowds == 'train'}

    note_unlabelled((), folder, index)
    image_infos = check_images((image for each in splits.values() for image in each), folder, index)
    objects = ObjectCollector(index)
    seen: dict[tuple[Path, str | None], Path] = {}  # the file that lists an image in a split
    for file in files:
        records: dict[object, AnnotatedImage | None] = dict.fromkeys(listed[file.path])
        for key, (image, size) in ((key, entry) for key, entry in listed[file.path].items() if entry):
            split = splits[file.path].get(image)
            if (other := seen.get((image, named[file.path] or split))) == file.path:
                index.problem('Images are listed twice in one file', file.path, image, 'Keep one entry for each.')
            elif other:
                index.doubt('Images are listed twice in one split', file.path, image, 'Keep one file for each.')
            elif split and image in image_infos and has_size(image, image_infos[image], size, file.path, index):
                records[key] = record = objects.add_image(image, image_infos[image].size, split)
                record.coco_id = key
            seen[image, named[file.path] or split] = file.path
        labels = _labels(file, names[file.path], index)
        category_ids = {index.classes[label]: key for key, label in labels.items() if label is not None}
        index.category_ids.setdefault(named[file.path] or TRAIN, category_ids)
        _add_objects(file, records, labels, learned, objects)
    objects.finish()


FORMAT = Format('COCO', DETECTION, lambda folder: bool(folder.label_files(COCO)), _read)
