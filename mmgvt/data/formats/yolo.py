"""YOLO's text files, with a line for each object: its class, and a box or a polygon in fractions of the image.

A box is its centre and its size. Ultralytics' data.yaml, or Darknet's list, names the classes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, List, Mapping, NamedTuple, Tuple

from ..findings import Defect
from ..index import LIST, DatasetIndex
from ..io.appearance import by_folder_and_type
from ..io.contents import FOR_EACH_IMAGE, YOLO
from ..io.folder import Folder
from ..io.image_finder import ImageFinder, parts_of
from ..io.names import PLAIN_LISTS, TEST, TRAIN, VAL, clean_name, folded, is_split_folder, split_of, stem_of
from ..io.text import read_bytes, read_lines
from ..records import AnnotatedImage
from ..splits.declared import given_splits, images_listed_in, listed_splits
from ..validate.class_lists import (
    ClassList,
    find_class_list,
    given_lists,
    named_lists,
    require_distinct,
    require_same_order,
)
from ..validate.images import check_images
from ..validate.label_files import note_unlabelled, pair_with_images
from ..validate.objects import ObjectCollector
from .base import DETECTION, Format, ReadOptions

MAX_CLASSES = 100_000
_BOX, _BOX_AND_SCORE = 4, 5  # numbers after the class
_MAX_FRACTION = 2
_BOX_REACH, _MIN_SPIKED = 0.6, 0.25  # of a box's size from its centre; and the share of the lines
_KEYS = {TRAIN: ('train',), TEST: ('test',), VAL: ('val', 'valid', 'validation')}  # the last wins an image


_Row = Tuple[int, List[float]]  # an object's class number, and its coordinates


class _DataYaml(NamedTuple):
    file: Path
    settings: dict[str, Any]  # whose scalars are all text, so that a class may be named `no` or `007`


def _read_data_yaml(folder: Folder, index: DatasetIndex | None = None) -> _DataYaml | None:
    """Reads the shallowest YAML file that describes data. It prefers one with `names`, and then data.yaml."""
    files, found = folder.with_suffix('.yaml', '.yml'), None
    files = [file for file in files if folder.given_labels.depth(file) >= 0] or files
    files = [file for file in files if not folder.contents.unread.get(file, '').endswith(FOR_EACH_IMAGE)]
    for file in sorted(files, key=lambda file: (len(file.parts), stem_of(file.name) != 'data')):
        import yaml

        try:
            settings = yaml.load(read_bytes(folder.root / file, 1 << 24), yaml.BaseLoader)
        except (yaml.YAMLError, Defect, RecursionError) as error:
            if index and stem_of(file.name) in ('data', 'dataset'):
                index.problem('Files are not valid YAML in UTF-8', file, ' '.join(str(error).split()))
            continue
        settings = {folded(key): value for key, value in settings.items()} if isinstance(settings, dict) else {}
        if 'names' in settings:
            return _DataYaml(file, settings)
        if 'train' in settings and ('nc' in settings or stem_of(file.name) in ('data', 'dataset')):
            found = found or _DataYaml(file, settings)
    return found


def _names_in_yaml(settings: dict[str, Any]) -> dict[int, str]:
    given = settings['names']
    pairs = list(enumerate(given) if isinstance(given, list) else given.items() if isinstance(given, dict) else ())
    if not pairs or not all(re.fullmatch(r'\d{1,8}', str(key)) and isinstance(name, str) for key, name in pairs):
        raise Defect('`names` is neither a list of names nor a mapping from numbers to names')
    names = dict(sorted((int(key), clean_name(name)) for key, name in pairs))
    require_distinct(list(names.values()))
    if isinstance(settings.get('nc'), str) and settings['nc'].isdecimal() and int(settings['nc']) != len(names):
        raise Defect('`nc` is not the number of `names`', f'{settings["nc"]} against {len(names)}', 'Is a name lost?')
    return names


def _locate(entry: str, data_yaml: _DataYaml, known_paths: dict[tuple[str, ...], Path]) -> Path | None:
    """Returns the folder or list that an entry means. Its leading folders are often those of another machine.

    The folder that names the entry's split is never among those: `../valid/images` does not mean `images`.
    """
    root = data_yaml.settings.get('path')
    parts = tuple(map(folded, (parts_of(root) if isinstance(root, str) and root.strip('./') else []) + parts_of(entry)))
    home = tuple(map(folded, data_yaml.file.parts[:-1]))
    named = [at for at, name in enumerate(parts) if is_split_folder(name) and at >= len(parts) - len(parts_of(entry))]
    kept = named[-1] if named and not split_of(parts[named[-1] + 1 :]) and parts[-1][-4:] != '.txt' else len(parts) - 1
    tails = (start + parts[first:] for first in range(kept + 1) for start in (home, ()))
    return next((known_paths[tail] for tail in tails if tail in known_paths), None)


def described_splits(folder: Folder, index: DatasetIndex) -> dict[Path, str]:
    """Returns the split of each image that data.yaml names by a folder or a list."""
    data_yaml = _read_data_yaml(folder)
    if data_yaml is None:
        return {}
    index.assign(LIST, [data_yaml.file])
    photos_in: dict[Path, list[Path]] = defaultdict(list)
    for photos in by_folder_and_type(folder.all_photos):
        for parent in photos[0].parents:
            photos_in[parent] += photos
    lists, find = set(folder.with_suffix('.txt')), ImageFinder(folder)
    known_paths = {tuple(map(folded, path.parts)): path for path in {*photos_in, *lists}}
    members: dict[str, set[Path]] = {split: set() for split in _KEYS}
    for split, keys in _KEYS.items():
        given: object = next((data_yaml.settings[key] for key in keys if data_yaml.settings.get(key)), [])
        for entry in (entry for entry in (given if isinstance(given, list) else [given]) if isinstance(entry, str)):
            target = _locate(entry, data_yaml, known_paths)
            if target and target in lists:
                members[split].update(images_listed_in(target, split, folder, find, index))
            elif target is not None:
                members[split].update(photos_in[target])
            elif split != TEST:
                what = 'data.yaml names paths that are not here, so folder names give those splits'
                index.note(what, data_yaml.file, entry)
    for split in (split for split in (VAL, TEST) if members[TRAIN] and members[split] >= members[TRAIN]):
        index.note(f'{data_yaml.file} gives the training images as the {split} split too, which is not followed.')
        members[split] -= members[TRAIN]
    return {image: split for split, images in members.items() for image in images}


def _numbers(line: str) -> list[float]:
    """Splits a line at spaces, tabs, semicolons or commas. Beside another separator, a comma is a decimal point."""
    cells = [cell.strip(',"') for cell in re.split(r'[\s;]+', line.strip(';,\t '))]
    return [float(cell.replace(',', '.').strip('"')) for cell in (cells if len(cells) > 1 else cells[0].split(','))]


def _has_visibilities(values: list[float]) -> bool:
    """Returns whether a box is followed by keypoints of three numbers each, the last of which is 0, 1 or 2."""
    return (len(values) - _BOX) % 3 == 0 and all(value in (0, 1, 2) for value in values[_BOX + 2 :: 3])


def _are_in_box(points: list[float], box: list[float]) -> bool:
    pairs = [pair for pair in zip(points[::2], points[1::2]) if any(pair)]  # an unseen keypoint is 0 0
    return all(abs(pair[axis] - box[axis]) <= _BOX_REACH * box[2 + axis] for pair in pairs for axis in (0, 1))


def _start_with_boxes(rows: Mapping[Path, list[_Row]], settings: dict[str, Any], index: DatasetIndex) -> bool:
    """Returns whether the long lines are boxes with keypoints, and not polygons. If they may be either, it says so."""
    long = [(file, values) for file, each in rows.items() for _, values in each if len(values) > _BOX_AND_SCORE]
    if 'kpt_shape' in settings or not long or settings.get('task') == 'segment':
        return 'kpt_shape' in settings
    if all(_has_visibilities(values) for _, values in long):
        index.note('Lines hold a box and keypoints. The boxes are learned.')
        return True
    if all(_are_in_box(values[_BOX:], values) for _, values in long):
        spiked = [file for file, values in long if not _are_in_box(values[2:_BOX], values)]  # as a polygon's corner
        if len(spiked) >= _MIN_SPIKED * len(long):
            remedy = 'To learn the boxes, add `kpt_shape` to data.yaml. If they are polygons, add `task: segment`.'
            index.problem('Lines may be polygons, or boxes with keypoints in them', spiked[0], remedy=remedy)
    return False


def _shape(values: list[float], record: AnnotatedImage, has_keypoints: bool) -> dict[str, Any]:
    if values and max(values[:_BOX] if has_keypoints or len(values) == _BOX_AND_SCORE else values) >= _MAX_FRACTION:
        raise Defect('Lines hold pixels', values[:_BOX], "YOLO's numbers are fractions of the image, from 0 to 1.")
    pixels = [value * record.size[position % 2] for position, value in enumerate(values)]
    if len(values) in (_BOX, _BOX_AND_SCORE) or (has_keypoints and len(values) > _BOX):
        x, y, width, height = pixels[:_BOX]
        return dict(box=[round(value, 2) for value in (x - width / 2, y - height / 2, width, height)])
    if len(values) < _BOX or len(values) % 2:
        raise Defect('Lines are neither a box nor a polygon', f'{len(values) + 1} numbers')
    return dict(mask=[[round(value, 2) for value in pixels]])


def _parse_row(line: str) -> _Row:
    with suppress(ValueError):
        number, *values = _numbers(line)
        if 0 <= number < MAX_CLASSES and number.is_integer():
            return int(number), values
    raise Defect('Lines are not a class number followed by numbers', line)


def _read_rows(file: Path, objects: ObjectCollector) -> list[_Row]:
    """Returns each object's class number and its coordinates."""
    rows, lines = [], []
    with objects.index.reading(file) as path:
        lines = read_lines(path)
    for line in (line for line in lines if not line.startswith('#') and line.strip(',;\t')):
        with objects.dropping(file):
            rows.append(_parse_row(line))
    return rows


def _class_names(folder: Folder, index: DatasetIndex, data_yaml: _DataYaml | None) -> dict[int, str] | None:
    given = given_lists(folder)
    if data_yaml and 'names' in data_yaml.settings and (not given or data_yaml.file in given):
        with index.reading(data_yaml.file):
            names = _names_in_yaml(data_yaml.settings)
            others = named_lists(folder, PLAIN_LISTS)
            require_same_order(ClassList(data_yaml.file, list(names.values())), others, folder, index)
            return names
    elif listed := find_class_list(folder, index, PLAIN_LISTS):
        return dict(zip(listed.values or range(len(listed.names)), listed.names))
    return None


def _report_background(splits: Mapping[Path, str], index: DatasetIndex) -> None:
    """Notes the images that have no label file. If they are most of a split, its labelling may be unfinished."""
    for split in TRAIN, VAL:
        images = [image for image in splits if splits[image] == split]
        bare = [image for image in images if image not in index.labelled]
        for image in bare:
            if 2 * len(bare) > len(images) and not index.is_format_given:
                remedy = 'Move away those that are not labelled yet. If they show no object, pass --format yolo.'
                index.doubt('Most images of a split have no label file', image, remedy=remedy)
            else:
                index.note('Images have no label file, and count as showing no object', image)


def _read(index: DatasetIndex[AnnotatedImage], folder: Folder, options: ReadOptions) -> None:
    data_yaml = _read_data_yaml(folder, index)
    settings = data_yaml.settings if data_yaml else {}
    names, objects = _class_names(folder, index, data_yaml), ObjectCollector(index)
    labels_of = pair_with_images(folder.label_files(YOLO), folder, index)
    listed = described_splits(folder, index) or listed_splits(folder, index)
    labelled_folders = {image.parent for image in labels_of}
    images = [image for image in folder.photos if image.parent in labelled_folders]  # YOLO's own rule
    note_unlabelled(set(images), folder, index)
    splits = given_splits(images, folder, index, listed)
    _report_background(splits, index)
    index.test_files.update(labels_of[x] for x, split in splits.items() if split == TEST and x in labels_of)
    image_infos = check_images(splits, folder, index)
    rows = {image: _read_rows(labels_of[image], objects) for image in image_infos if image in labels_of}

    used = {number for image, image_rows in rows.items() if splits[image] != TEST for number, _ in image_rows}
    if names is None:
        count = int(nc) if re.fullmatch(r'\d{1,5}', nc := str(settings.get('nc'))) else 0
        names = {number: f'class {number}' for number in range(count) or sorted(used)}
        index.has_class_names = False
        if not index.problems:  # a faulty list has been reported
            index.note('No data.yaml or classes.txt names the classes, so they go by their numbers.')
    if names and min(names) not in used and max(names) + 1 in used:
        index.problem(f'The class numbers run to {max(names) + 1} and lack {min(names)}.', remedy='YOLO counts from 0.')
    index.classes, labels = list(names.values()), {number: label for label, number in enumerate(names)}
    by_file = {labels_of[image]: each for image, each in rows.items() if splits[image] != TEST}
    has_keypoints = _start_with_boxes(by_file, settings, index)
    for file, values in ((file, values) for file, each in by_file.items() for _, values in each):
        if len(values) == _BOX_AND_SCORE and not 0 <= values[-1] <= 1:
            remedy = 'Write a turned box as its four corners, and leave out the id of a track.'
            index.problem('Lines have a number after the box that is no score', file, values[-1], remedy)
    for image, info in image_infos.items():
        record = objects.add_image(image, info.size, splits[image])
        for number_in_file, (number, values) in enumerate(rows.get(image, ()), 1):
            with objects.dropping(labels_of[image], f'object {number_in_file}', names.get(number, '')):
                if number not in labels:
                    raise Defect('Objects have a class number with no name', number, 'Add it to the list of classes.')
                objects.add(record, labels[number], **_shape(values, record, has_keypoints))
    objects.finish()


FORMAT = Format('YOLO', DETECTION, lambda folder: bool(folder.label_files(YOLO)), _read)
