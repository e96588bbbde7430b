"""YOLO's text files, with a line for each object: its class, and a box or a polygon in fractions of the image.

A box is its centre and its size. Ultralytics' data.yaml, or Darknet's list, names the classes.
"""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..findings import Defect
from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.image_finder import ImageFinder, parts_of
from ..io.names import TEST, TRAIN, VAL, clean_name, folded, stem_of
from ..io.text import read_bytes, read_lines
from ..records import AnnotatedImage
from ..splits.declared import find_list_files, given_splits, images_listed_in, listed_splits
from ..validate.class_lists import PLAIN_LISTS, find_class_list, require_distinct
from ..validate.images import check_images
from ..validate.label_files import pair_with_images, sample_of
from ..validate.objects import ObjectCollector
from .base import DETECTION, Format, ReadOptions

MAX_CLASSES = 100_000
_BOX, _BOX_AND_SCORE = 4, 5  # numbers after the class
_MAX_FRACTION = 2
_KEYS = {TRAIN: ('train',), TEST: ('test',), VAL: ('val', 'valid', 'validation')}  # the last wins an image


class _DataYaml(NamedTuple):
    file: Path
    settings: dict[str, Any]  # whose scalars are all text, so that a class may be named `no` or `007`


def _read_data_yaml(folder: Folder, index: DatasetIndex | None = None) -> _DataYaml | None:
    """Reads the shallowest YAML file that has `names`, and of several prefers data.yaml."""
    files = folder.with_suffix('.yaml', '.yml')
    for file in sorted(files, key=lambda file: (len(file.parts), stem_of(file.name) != 'data')):
        import yaml

        try:
            settings = yaml.load(read_bytes(folder.root / file, 1 << 24), yaml.BaseLoader)
        except (yaml.YAMLError, Defect, RecursionError) as error:
            if index and stem_of(file.name) in ('data', 'dataset'):
                index.problem('Files are not valid YAML in UTF-8', file, ' '.join(str(error).split()))
            continue
        if isinstance(settings, dict) and 'names' in (settings := {folded(key): x for key, x in settings.items()}):
            return _DataYaml(file, settings)
        if index and stem_of(file.name) == 'data':
            index.problem('data.yaml has no `names`', file, remedy='List the classes there, or remove it.')
    return None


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
    """Returns the folder or list that an entry means. Its leading folders are often those of another machine."""
    root = data_yaml.settings.get('path')
    parts = tuple(map(folded, (parts_of(root) if isinstance(root, str) and root.strip('./') else []) + parts_of(entry)))
    home = tuple(map(folded, data_yaml.file.parts[:-1]))
    tails = (start + parts[first:] for first in range(len(parts)) for start in (home, ()))
    return next((known_paths[tail] for tail in tails if tail in known_paths), None)


def described_splits(folder: Folder, index: DatasetIndex) -> dict[Path, str]:
    """Returns the split of each image that data.yaml names by a folder or a list."""
    data_yaml = _read_data_yaml(folder)
    if data_yaml is None:
        return {}
    paths = {parent for home in {image.parent for image in folder.photos} for parent in (home, *home.parents)}
    lists = set(folder.with_suffix('.txt'))
    known_paths = {tuple(map(folded, path.parts)): path for path in paths | lists}
    members: dict[str, set[Path]] = {split: set() for split in _KEYS}
    for split, keys in _KEYS.items():
        given: object = next((data_yaml.settings[key] for key in keys if data_yaml.settings.get(key)), [])
        for entry in (entry for entry in (given if isinstance(given, list) else [given]) if isinstance(entry, str)):
            target = _locate(entry, data_yaml, known_paths)
            if target and target in lists:
                members[split].update(images_listed_in(target, split, folder, ImageFinder(folder), index))
            elif target is not None:
                members[split].update(x for x in folder.photos if x.parts[: len(target.parts)] == target.parts)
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


def _label_files(folder: Folder) -> list[Path]:
    others = {*folder.named(*PLAIN_LISTS, 'labelmap.txt'), *find_list_files(folder)}
    files = [file for file in folder.with_suffix('.txt') if file not in others]
    stems = {stem_of(image.name) for image in folder.photos} if files else set()
    homes = {file.parent for file in files if stem_of(file.name) in stems}
    is_prose = re.compile(r'readme|licen[cs]e|notes', re.IGNORECASE).match
    return [file for file in files if stem_of(file.name) in stems or (file.parent in homes and not is_prose(file.name))]


def _recognises(folder: Folder) -> bool:
    files = _label_files(folder)
    filled = [path for path in map(folder.root.joinpath, files) if path.is_file() and path.stat().st_size]
    for path in sample_of(filled):
        with suppress(ValueError, IndexError):
            if len(_numbers(read_lines(path)[-1])) > _BOX:
                return True
    return bool(files) and _read_data_yaml(folder) is not None


def _shape(values: list[float], record: AnnotatedImage, has_keypoints: bool) -> dict[str, Any]:
    if values and max(values[:_BOX]) > _MAX_FRACTION:
        raise Defect('Lines hold pixels', values[:_BOX], "YOLO's numbers are fractions of the image, from 0 to 1.")
    pixels = [value * record.size[position % 2] for position, value in enumerate(values)]
    if len(values) in (_BOX, _BOX_AND_SCORE) or (has_keypoints and len(values) > _BOX):
        x, y, width, height = pixels[:_BOX]
        return dict(box=[round(value, 2) for value in (x - width / 2, y - height / 2, width, height)])
    if len(values) < _BOX or len(values) % 2:
        raise Defect('Lines are neither a box nor a polygon', f'{len(values) + 1} numbers')
    return dict(mask=[[round(value, 2) for value in pixels]])


def _parse_row(line: str) -> tuple[int, list[float]]:
    with suppress(ValueError):
        number, *values = _numbers(line)
        if 0 <= number < MAX_CLASSES and number.is_integer():
            return int(number), values
    raise Defect('Lines are not a class number followed by numbers', line)


def _read_rows(file: Path, objects: ObjectCollector) -> list[tuple[int, list[float]]]:
    """Returns each object's class number and its coordinates."""
    rows, lines = [], []
    with objects.index.reading(file) as path:
        lines = read_lines(path)
    for line in (line for line in lines if not line.startswith('#') and line.strip(',;\t')):
        with objects.dropping(file):
            rows.append(_parse_row(line))
    return rows


def _class_names(folder: Folder, index: DatasetIndex, data_yaml: _DataYaml | None) -> dict[int, str] | None:
    if data_yaml is None:
        listed = find_class_list(folder, index, PLAIN_LISTS)
        return dict(enumerate(listed.names)) if listed else None
    with index.reading(data_yaml.file):
        return _names_in_yaml(data_yaml.settings)
    return None


def _read(index: DatasetIndex[AnnotatedImage], folder: Folder, options: ReadOptions) -> None:
    data_yaml = _read_data_yaml(folder, index)
    names, objects = _class_names(folder, index, data_yaml), ObjectCollector(index)
    labels_of = pair_with_images(_label_files(folder), folder, index)
    listed = described_splits(folder, index) or listed_splits(folder, index)
    labelled_folders = {image.parent for image in labels_of}
    for image in (image for image in folder.photos if image not in labels_of and folder.split_of(image) != TEST):
        if image.parent in labelled_folders:  # YOLO's own rule
            index.note('Images have no label file, and count as showing no object', image)
        else:
            index.note('Images have no labels, and are left out', image)
    splits = given_splits([x for x in folder.photos if x.parent in labelled_folders], folder, index, listed)
    index.test_files.update(labels_of[x] for x, split in splits.items() if split == TEST and x in labels_of)
    image_infos = check_images(splits, folder, index)
    rows = {image: _read_rows(labels_of[image], objects) for image in image_infos if image in labels_of}

    used = {number for image, image_rows in rows.items() if splits[image] != TEST for number, _ in image_rows}
    if names is None:
        names = {number: f'class {number}' for number in sorted(used)}
        index.note('No data.yaml or classes.txt names the classes, so they go by their numbers.')
    elif min(names) not in used and max(names) + 1 in used:
        index.problem(f'The class numbers run to {max(names) + 1} and lack {min(names)}.', remedy='YOLO counts from 0.')
    index.classes, labels = list(names.values()), {number: label for label, number in enumerate(names)}
    has_keypoints = data_yaml is not None and 'kpt_shape' in data_yaml.settings
    for image, info in image_infos.items():
        record = objects.add_image(image, info.size, splits[image])
        for number_in_file, (number, values) in enumerate(rows.get(image, ()), 1):
            with objects.dropping(labels_of[image], f'object {number_in_file}'):
                if number not in labels:
                    raise Defect('Objects have a class number with no name', number, 'Add it to the list of classes.')
                objects.add(record, labels[number], **_shape(values, record, has_keypoints))
    objects.finish()


FORMAT = Format('YOLO', DETECTION, _recognises, _read)
