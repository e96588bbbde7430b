"""YOLO's text files, with a line for each object: its class, and a box or a polygon in fractions of the image.

A box is its centre and its size. Ultralytics' data.yaml, or Darknet's list, names the classes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, List, Mapping, Sequence, Tuple

from ..findings import Defect
from ..index import DatasetIndex
from ..io.contents import YOLO
from ..io.folder import Folder
from ..io.names import TEST, TRAIN, VAL, match_classes
from ..io.text import read_lines
from ..records import AnnotatedImage
from ..splits.declared import given_splits, listed_splits
from ..validate.class_lists import ClassList
from ..validate.images import check_images
from ..validate.label_files import note_unlabelled, pair_with_images
from ..validate.list_scopes import ListScopes, distinct
from ..validate.objects import ObjectCollector
from .base import DETECTION, Format, ReadOptions
from .data_yaml import DataYaml, class_lists, described_splits, nearest, read_data_yamls

MAX_CLASSES = 100_000
_BOX, _BOX_AND_SCORE = 4, 5  # numbers after the class
_MAX_FRACTION = 2
_BOX_REACH, _MIN_SPIKED = 0.6, 0.25  # of a box's size from its centre; and the share of the lines


_Row = Tuple[int, List[float]]  # an object's class number, and its coordinates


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


def _numbered_classes(data_yamls: Sequence[DataYaml], used: set[int]) -> ClassList:
    """Returns the list for labels that have none."""
    counts = (str(each.settings.get('nc')) for each in data_yamls)
    count = max((int(each) for each in counts if re.fullmatch(r'\d{1,5}', each)), default=0)
    numbers = list(range(count)) or sorted(used)
    return ClassList(Path(), [f'class {number}' for number in numbers], numbers)


def _merge_classes(lists: Sequence[ClassList], index: DatasetIndex) -> dict[Path, dict[int, int]]:
    """Sets the index's classes to those of all lists, matched by name. Returns the label of each list's numbers."""
    for listed in lists:
        known = match_classes(listed.names, index.classes)
        index.classes += [name for name in listed.names if name not in known]
    if len({tuple(listed.by_number().items()) for listed in lists}) > 1:
        for listed in lists:
            index.note('Lists of classes differ. Each governs its own folder, and classes match by name', listed.file)
    matched = match_classes((name for listed in lists for name in listed.names), index.classes)
    return {x.file: {number: matched[name] for number, name in x.by_number().items()} for x in lists}


def _with_keypoints(rows: Mapping[Path, list[_Row]], data_yamls: Sequence[DataYaml], index: DatasetIndex) -> set[Path]:
    """Returns the label files whose long lines are boxes with keypoints. Each data.yaml speaks for its own."""
    by_yaml, found = defaultdict(list), set()
    for file in rows:
        by_yaml[each.file if (each := nearest(data_yamls, file)) else None].append(file)
    for data_yaml, files in by_yaml.items():
        settings = next((each.settings for each in data_yamls if each.file == data_yaml), {})
        if _start_with_boxes({file: rows[file] for file in files if file not in index.test_files}, settings, index):
            found.update(files)
    return found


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
    data_yamls, objects = read_data_yamls(folder, index), ObjectCollector(index)
    lists = class_lists(data_yamls, folder, index)
    labels_of = pair_with_images(folder.label_files(YOLO), folder, index)
    listed = described_splits(data_yamls, folder, index) or listed_splits(folder, index)
    labelled_folders = {image.parent for image in labels_of}
    images = [image for image in folder.photos if image.parent in labelled_folders]  # YOLO's own rule
    note_unlabelled(set(images), folder, index)
    splits = given_splits(images, folder, index, listed)
    _report_background(splits, index)
    index.test_files.update(labels_of[x] for x, split in splits.items() if split == TEST and x in labels_of)
    image_infos = check_images(splits, folder, index)
    rows = {image: _read_rows(labels_of[image], objects) for image in image_infos if image in labels_of}

    lists_of = ListScopes(lists, {x: labels_of[x] for x in splits if x in labels_of}, folder, False).governors(index)
    by_file = {labels_of[image]: each for image, each in rows.items() if splits[image] != TEST}
    if not lists:
        numbered = _numbered_classes(data_yamls, {number for each in by_file.values() for number, _ in each})
        lists_of, index.has_class_names = dict.fromkeys(rows, numbered), False
        if not index.problems:  # a faulty list has been reported
            index.note('No data.yaml or classes.txt names the classes, so they go by their numbers.')
    governing = distinct(lists_of[x] for split in (TRAIN, VAL, TEST) for x in lists_of if splits[x] == split)
    labels_by_list = _merge_classes(governing, index)
    used: dict[Path, set[int]] = defaultdict(set)
    for image in (image for image in rows if image in lists_of and splits[image] != TEST):
        used[lists_of[image].file].update(number for number, _ in rows[image])
    for path, labels in labels_by_list.items():
        if labels and min(labels) not in used[path] and max(labels) + 1 in used[path]:
            what = f'The class numbers run to {max(labels) + 1} and lack {min(labels)}.'
            index.problem(what, remedy='YOLO counts from 0.')
    with_keypoints = _with_keypoints({labels_of[image]: each for image, each in rows.items()}, data_yamls, index)
    for file, values in ((file, values) for file, each in by_file.items() for _, values in each):
        if len(values) == _BOX_AND_SCORE and not 0 <= values[-1] <= 1:
            remedy = 'Write a turned box as its four corners, and leave out the id of a track.'
            index.problem('Lines have a number after the box that is no score', file, values[-1], remedy)
    for image, info in image_infos.items():
        record = objects.add_image(image, info.size, splits[image])
        if image not in lists_of:  # it has no labels, or they have been reported
            continue
        file, labels = labels_of[image], labels_by_list[lists_of[image].file]
        for number_in_file, (number, values) in enumerate(rows[image], 1):
            name = index.classes[labels[number]] if number in labels else ''
            with objects.dropping(file, f'object {number_in_file}', name):
                if number not in labels:
                    raise Defect('Objects have a class number with no name', number, 'Add it to the list of classes.')
                objects.add(record, labels[number], **_shape(values, record, file in with_keypoints))
    objects.finish()


FORMAT = Format('YOLO', DETECTION, lambda folder: bool(folder.label_files(YOLO)), _read)
