"""COCO-format annotations. Classes are matched between splits by name, and ordered by their training ids."""

from __future__ import annotations

import json
import sys
import unicodedata
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.utils import ProgressBar

from .coco_shapes import clean_box, clean_mask
from .folder import folded, is_image, split_of, words
from .images import Picture, examine_images, size_mismatch
from .inventory import SPLITS, Inventory

_OTHER_TASKS = {'captions', 'keypoints', 'stuff', 'panoptic', 'info'}


def annotation_files(files: list[Path]) -> list[Path]:
    found = [path for path in files if path.suffix.lower() == '.json' and len(path.parts) <= 3]
    return [path for path in found if not _OTHER_TASKS & set(words(path.name)) and split_of(path.parts) != 'test']


def _identity(value: Any) -> str:
    """Ids may be written 7, 7.0 or "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


class _ImageFinder:
    """Finds a `file_name` by its longest matching tail, whatever its separators, letter case or leading folders."""

    def __init__(self, files: list[Path]) -> None:
        self._by_name = defaultdict(list)
        for path in filter(is_image, files):
            self._by_name[folded(path.name)].append(path)

    def __call__(self, file_name: Any, split: str) -> Path:
        parts = str(file_name).replace('\\', '/').split('/')
        candidates = self._by_name.get(folded(parts[-1]), [])
        if not candidates:
            raise ValueError(f'the image {file_name} is missing')
        if len(candidates) == 1 and split_of(candidates[0].parts[:-1]) in (None, split):
            return candidates[0]

        def rank(path: Path) -> tuple[int, bool, bool]:
            same = [folded(a) == folded(b) for a, b in zip(reversed(parts), reversed(path.parts))] + [False]
            return same.index(False), split_of(path.parts[:-1]) == split, path.name == parts[-1]

        best, *others = sorted(candidates, key=rank, reverse=True)
        if others and rank(others[0]) == rank(best):
            raise ValueError(f'{file_name} could be {best} or {others[0]}')
        return best


def _parse(path: Path, inventory: Inventory) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        inventory.problem(path, f'not valid JSON in UTF-8: {error}')
        return None


def _load(path: Path, inventory: Inventory) -> dict[str, list[dict]] | None:
    document = _parse(path, inventory)
    if not isinstance(document, dict) or not {'images', 'annotations', 'categories'} & set(document):
        return None  # some other JSON file
    for key, needed in ('images', {'id', 'file_name'}), ('categories', {'id', 'name'}), ('annotations', set()):
        entries = document.get(key)
        if not isinstance(entries, list) or not all(isinstance(e, dict) and needed <= set(e) for e in entries):
            inventory.problem(
                path, f'"{key}" must be a list of objects' + (f' with {sorted(needed)}' if needed else '')
            )
            return None
    return document


def _categories(path: Path, document: dict, inventory: Inventory) -> dict[str, str]:
    """From id to name, in the order of the ids."""
    names: dict[str, str] = {}
    taken = set()
    for category in document['categories']:
        key, name = _identity(category['id']), unicodedata.normalize('NFC', str(category['name'])).strip()
        if key in names or name in taken or not name:
            inventory.problem(path, f'category {key} {name!r} is unnamed, or repeats an id or a name')
        names[key] = name
        taken.add(name)
    return dict(sorted(names.items(), key=lambda item: (len(item[0]), item[0])))


def _labels(path: Path, names: dict[str, str], inventory: Inventory) -> dict[str, int | None]:
    known = {name: label for label, name in enumerate(inventory.classes)}
    loose = {folded(name): label for name, label in known.items()}
    labels = {key: known.get(name, loose.get(folded(name))) for key, name in names.items()}
    extra = [names[key] for key, label in labels.items() if label is None]
    lacking = [inventory.classes[label] for label in sorted(set(known.values()) - set(labels.values()))]
    if extra or lacking:
        inventory.problem(path, f'its categories differ from the training ones: it adds {extra} and lacks {lacking}')
    return labels


def _records(path: Path, document: dict, split: str, find: _ImageFinder, inventory: Inventory) -> dict[str, Any]:
    """From image id to its record, or to None if it has a problem."""
    records: dict[str, Any] = {}
    used = set()
    for image in document['images']:
        key = _identity(image['id'])
        try:
            if key in records:
                raise ValueError(f'the image id {key} appears twice')
            records[key] = None
            file = inventory.root / find(image['file_name'], split)
            if file in used:
                raise ValueError(f'{file} is listed twice')
            used.add(file)
            size = tuple(round(float(image[side])) for side in ('width', 'height') if image.get(side))
            records[key] = dict(img_path=file, size=size, objects=[])
        except (TypeError, ValueError) as error:
            inventory.problem(path, f'image {key}: {error}')
    return records


def _check_sizes(records: dict[str, Any], pictures: dict[Path, Picture], path: Path, inventory: Inventory) -> None:
    for key, record in records.items():
        if record is None or record['img_path'] not in pictures:
            records[key] = record if record and len(record['size']) == 2 else None
            continue
        picture = pictures[record['img_path']]
        if len(record['size']) < 2:
            record['size'] = picture.size
        elif mismatch := size_mismatch(picture, record['size'], f'{path.name} says'):
            inventory.problem(record['img_path'], mismatch)


def _add_objects(path: Path, annotations: list[dict], records: dict, labels: dict, inventory: Inventory) -> None:
    print(f'Checking {len(annotations)} annotations in {path.name}', file=sys.stderr)
    bar = ProgressBar(len(annotations), file=sys.stderr)
    for start in range(0, len(annotations), 10000):
        batch = annotations[start : start + 10000]
        for annotation in batch:
            image, category = _identity(annotation.get('image_id')), _identity(annotation.get('category_id'))
            record = records.get(image)
            try:
                if image not in records or category not in labels:
                    unknown = f'image_id {image}' if image not in records else f'category_id {category}'
                    raise ValueError(f'its {unknown} is not listed in the file')
                if record:
                    record['objects'].append(_object(annotation, labels[category], record['size'], inventory.has_masks))
            except (TypeError, ValueError) as error:
                where = f' of {record["img_path"].name}' if record else ''
                inventory.problem(path, f'annotation {annotation.get("id")}{where}: {error}')
        bar.update(len(batch))
    print(file=sys.stderr)


def _object(annotation: dict, label: int, size: tuple[int, int], has_masks: bool) -> dict[str, Any]:
    box = clean_box(annotation.get('bbox'), *size)
    area = float(annotation.get('area') or 0)
    crowd = any(str(annotation.get(key)).lower() in ('1', '1.0', 'true') for key in ('iscrowd', 'ignore'))
    clean = dict(label=label, bbox=box, area=area if area > 0 else box[2] * box[3], iscrowd=int(crowd))
    if has_masks:
        if not _has_mask(annotation):
            raise ValueError('it has no segmentation, though other objects have')
        clean['segmentation'] = clean_mask(annotation['segmentation'], *size)
    return clean


def _has_mask(annotation: dict) -> bool:
    return annotation.get('segmentation') not in (None, [], [[]], {}, '')


def read(inventory: Inventory, files: list[Path], channels: int | None) -> None:
    documents: dict[str, tuple[Path, dict]] = {}
    for relative in annotation_files(files):
        path, split = inventory.root / relative, split_of(relative.parts) or 'train'
        document = _load(path, inventory)
        if document and split in documents:
            inventory.problem(path, f'{documents[split][0]} holds the {split} annotations too: keep one of them')
        elif document:
            documents[split] = path, document
    if 'train' not in documents:
        if not inventory.problems:
            inventory.problem(
                inventory.root, 'found no COCO-format training annotations, such as annotations/train.json'
            )
        return

    names = {split: _categories(*documents[split], inventory) for split in SPLITS if split in documents}
    inventory.classes = list(names['train'].values())
    inventory.has_masks = any(_has_mask(entry) for _, doc in documents.values() for entry in doc['annotations'])
    find = _ImageFinder(files)
    records = {split: _records(*documents[split], split, find, inventory) for split in names}
    paths = [record['img_path'] for split in names for record in records[split].values() if record]
    pictures = examine_images(list(dict.fromkeys(paths)), inventory, channels)
    if len(paths) > len(set(paths)):
        inventory.notes.append(f'{len(paths) - len(set(paths))} validation images are training images too.')
    for split in names:
        path, document = documents.pop(split)
        _check_sizes(records[split], pictures, path, inventory)
        _add_objects(path, document['annotations'], records[split], _labels(path, names[split], inventory), inventory)
        inventory.splits[split] = sorted(filter(None, records[split].values()), key=lambda r: str(r['img_path']))
        boxes = [entry['bbox'] for record in inventory.splits[split] for entry in record['objects']]
        tiny = sum(min(box[2:]) < 1 for box in boxes)
        if tiny == len(boxes) and not inventory.problems:
            inventory.problem(path, 'it has no box of a pixel or more; COCO boxes are in pixels, not fractions')
        elif tiny:
            inventory.notes.append(f'{tiny} {split} boxes are under a pixel wide; mmdet does not train on such boxes.')


def held_out_images(inventory: Inventory, files: list[Path]) -> dict[Path, str]:
    """The images that a validation or a test file lists, each with its split. All splits may share one folder."""
    lists = {path: split_of(path.parts) for path in files if path.suffix.lower() == '.json' and len(path.parts) <= 3}
    held_out = {path: split for path, split in lists.items() if split in ('val', 'test')}
    find, found = _ImageFinder(files if held_out else []), {}
    for path, split in held_out.items():
        document = _parse(inventory.root / path, inventory)
        images = document.get('images') if isinstance(document, dict) else None
        for image in images if isinstance(images, list) else []:
            with suppress(KeyError, TypeError, ValueError):  # a fault in the labels is no fault for distillation
                found[find(image['file_name'], split)] = split
    return found


def as_coco(inventory: Inventory, split: str) -> dict[str, Any]:
    """The split as a file that mmdet and pycocotools read without surprises: ids count from 1, in order."""
    images: list[dict] = []
    annotations: list[dict] = []
    for number, record in enumerate(inventory.splits[split], 1):
        file_name = record['img_path'].relative_to(inventory.root).as_posix()
        images.append(dict(id=number, file_name=file_name, width=record['size'][0], height=record['size'][1]))
        for entry in record['objects']:
            shape = {key: value for key, value in entry.items() if key != 'label'}
            annotations.append(dict(id=len(annotations) + 1, image_id=number, category_id=entry['label'] + 1, **shape))
    categories = [dict(id=number, name=name) for number, name in enumerate(inventory.classes, 1)]
    return dict(info={}, images=images, annotations=annotations, categories=categories)
