"""Telling what each file that is no image holds: labels that we read, labels that we do not, or neither."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from contextlib import suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from .appearance import by_folder_and_type
from .masks import Pair
from .names import folded, is_class_list, is_image, is_split_list, stem_of, words

READ = COCO, YOLO, VOC, LABELME = 'coco', 'yolo', 'voc', 'labelme'  # as --format names them
_SUFFIXES = {'.txt': YOLO, '.xml': VOC, '.json': LABELME}  # of the formats that have a file for each image
FOR_EACH_IMAGE = 'for each image'
_NO_OBJECTS, _LABELLED_LIST = 'no objects', 'a list of images with their labels'
_BYTES_READ = 1 << 16
_MAX_NAMESAKES = 2  # of images among a folder's YAML files, by chance
OTHER_COCO_TASK = "COCO's JSON for another task than objects"
_DATA_YAML = re.compile(rb'(?mi)(?:^|[{,]) *["\']?(?:names|nc|train)["\']? *:')
_YOLO_LINE = re.compile(rb'(?m)^[ \t"]*\d+(?:[.,]0*(?:e\+0+)?)?(?:[ \t,;"]+[-+]?\.?\d[\d.e+-]*){4}')
# A suffix, what the start of such a file holds, and its format.
_UNREAD_FORMATS = (
    ('.xml', rb'<annotations>', "CVAT's own XML"),
    ('.xml', rb'<pt>', "LabelMe's XML"),
    ('.json', rb'"dm_format_version"|"items"\s*:', "Datumaro's JSON"),
    ('.json', rb'"from_name"|"original_width"|"annotation_id"', "Label Studio's JSON"),
    ('.json', rb'"regions"|_via_', "VIA's JSON"),
    ('.json', rb'"coordinates"', "CreateML's JSON or GeoJSON"),
    ('.json', rb'"classTitle"', "Supervisely's JSON"),
    ('.json', rb'"ISAT"', "ISAT's own JSON"),
    ('.txt', rb'(?m)^(?:-?[\d.]+ +){8}[A-Za-z]', "DOTA's text format"),
    ('.txt', rb'(?m)^[A-Za-z_]+(?: +-?[\d.]+){14}', "KITTI's text format"),
    ('.txt', rb'\.jpg\s+\d+\s*\n(?:\d+ ){9}\d', "WIDER FACE's text format"),
    ('.txt', rb'PASCAL Annotation Version', "PASCAL's text format"),
    ('.txt', rb'(?mi)^\S+\.(?:jpe?g|png|bmp|tiff?|webp)[ \t,;]+\S', _LABELLED_LIST),
)
_UNREAD_SUFFIXES = {
    **dict.fromkeys(('.csv', '.tsv'), 'a CSV table'),
    **dict.fromkeys(('.xls', '.xlsx', '.ods', '.parquet'), 'a table'),
    **dict.fromkeys(('.tfrecord', '.tfrecords', '.record'), 'TFRecord'),
    **dict.fromkeys(('.jsonl', '.ndjson', '.odgt'), 'JSON Lines'),
    **dict.fromkeys(('.geojson', '.shp', '.gpkg'), 'a map of shapes'),
    '.mat': "MATLAB's format",
}
_TEXT_SUFFIXES = ('.txt', '.json', '.xml', '.yaml', '.yml', '.lst', '.list', '')
# Why a file holds no labels, by its name.
_NO_LABELS = {
    'documents and code': r'(?:readme|licen[cs]e|copying|citation|changelog|requirements)\b.*|notes\.txt'
    r'|.*\.(?:md|rst|pdf|docx?|html|py|ipynb|sh|m|c|cpp|h|toml|log)',
    'archives, which are not opened': r'.*\.(?:zip|tar|gz|tgz|rar|7z)(?<!\.nii\.gz)',
    'videos': r'.*\.(?:mp4|mov|avi|mkv|webm)',
    'metadata and caches': r'thumbs\.db|desktop\.ini|.*\.(?:aux\.xml|xmp|aae|tfw|jgw|pgw|prj|ovr|cache|bak)',
}


class Contents(NamedTuple):
    """A folder's files that are no images, by what they hold."""

    labels: dict[str, list[Path]]  # by the format that reads them
    unread: dict[Path, str]  # the files that look like labels but that no format reads, with what they are in
    no_labels: dict[Path, str]  # with what they are instead
    lists: set[Path]  # the files that are named as lists of classes or splits, and label no image of that name


def _start_of(path: Path) -> bytes:
    """Returns a file's first bytes. Text in UTF-16 is recognised too, so that its reader can say what is wrong."""
    with suppress(OSError), open(path, 'rb') as stream:
        return stream.read(_BYTES_READ).replace(b'\0', b'').lstrip(b'\xef\xbb\xbf\xff\xfe').replace(b'\r', b'\n')
    return b''


def _json_format(path: Path) -> str | None:
    """Returns a JSON file's format by its keys. It does not parse, so that a truncated file is recognised too."""
    with suppress(OSError, ValueError), open(path, 'rb') as file, mmap(file.fileno(), 0, access=ACCESS_READ) as text:
        code = 'utf-16-le' if b'\0' in text[:4] else 'utf-8'

        def has(*keys: str) -> bool:
            return any(text.find(f'"{key}"'.encode(code), 0) >= 0 for key in keys)

        if has('images') and has('file_name', 'coco_url'):
            is_named = {'captions', 'info', 'labels'} & set(words(path.name))
            is_other = has('segments_info') or (not has('bbox', 'segmentation') and (is_named or has('caption')))
            return OTHER_COCO_TASK if is_other else COCO
        if has('shapes'):
            return LABELME
    return None


def _format_of(path: Path) -> str | None:
    """Returns the name of the format that a file's content shows, whether or not we read that format."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        return _UNREAD_SUFFIXES.get(suffix)
    if suffix == '.json' and (found := _json_format(path)):
        return found
    start = _start_of(path)
    if suffix == '.xml' and re.search(rb'(?i)<(?:\w+:|ro)?bndbox', start):
        return VOC
    for each, pattern, name in _UNREAD_FORMATS:
        if each == suffix and re.search(pattern, start):
            return name
    if suffix == '.txt' and _YOLO_LINE.search(start):
        return YOLO
    return _NO_OBJECTS if not start.strip() or re.search(rb'(?i)<annotation[\s>]', start) else None


def _names_images(path: Path, names: set[str]) -> bool:
    """Returns whether a text file names two images or more. A bare number counts only at the start of a line."""
    text = _start_of(path).decode(errors='replace').casefold()
    found = {word for word in re.split(r'[\s,;:="\'<>/\\\[\]{}]+', text) if not word.isdecimal()}
    found.update(re.findall(r'(?m)^\W*(\d+)\b', text))
    return len(found & names) > 1


def _has_label_column(path: Path, stems: set[str]) -> bool:
    """Returns whether a list's first lines are each an image's name, with no suffix, and something more."""
    rows = [
        re.split(r'[\s,;]+', folded(line)) for line in _start_of(path).decode(errors='replace').split('\n')[:9] if line
    ]
    return bool(rows) and all(len(row) > 1 and row[0] in stems and ' '.join(row) not in stems for row in rows)


def _is_named_as_list(file: Path) -> bool:
    return is_class_list(file) or is_split_list(file) or 'imagesets' in map(folded, file.parts)


def _labels_namesake(file: Path, root: Path, stems: set[str], is_among_labels: bool) -> bool:
    """Returns whether a file such as train.txt labels an image of its name. If its text is no sign, its place is."""
    found = _format_of(root / file)
    if found not in (None, _NO_OBJECTS):
        return found != _LABELLED_LIST
    if found is None:
        lines = _start_of(root / file).decode(errors='replace').replace('\\', '/').split('\n')
        names = (line.strip().strip('"').rpartition('/')[2] for line in lines)
        if is_class_list(file) or any(is_image(Path(x)) or folded(x) in stems for x in names if x):
            return False
    return is_among_labels


def _find_lists(root: Path, files: Sequence[Path], stems: set[str]) -> set[Path]:
    """Returns the files that are lists by their names, and the YAML files that describe data."""
    lists = set(filter(_is_named_as_list, files))
    namesakes = {file for file in files if file.suffix.lower() in _SUFFIXES and stem_of(file.name) in stems}
    homes = {file.parts[:-1] for file in namesakes - lists if file.suffix.lower() == '.txt' and not _reason(file)}
    homes.update(file.parts[:-1] for file in namesakes & lists if _format_of(root / file) == YOLO)
    lists -= {file for file in namesakes & lists if _labels_namesake(file, root, stems, file.parts[:-1] in homes)}
    yamls = [file for file in files if file.suffix.lower() in ('.yaml', '.yml')]
    for group in by_folder_and_type(yamls):
        if sum(stem_of(file.name) in stems for file in group) <= _MAX_NAMESAKES:  # or there is one for each image
            lists.update(file for file in group if _DATA_YAML.search(_start_of(root / file)))
    return lists


def _reason(file: Path) -> str | None:
    """Returns why a file holds no labels, if its name says so."""
    return next((reason for reason, pattern in _NO_LABELS.items() if re.fullmatch(pattern, folded(file.name))), None)


def _formats_with_no_objects(formats: Mapping[Path, str | None], has_class_list: bool) -> set[str]:
    """Returns the formats of the files that have no object, if no file has any. An empty text file proves little."""
    empty = [file for file, found in formats.items() if found == _NO_OBJECTS]
    if set(formats.values()) & set(READ):
        return set()
    found = {VOC for file in empty if file.suffix.lower() == '.xml'}
    texts = (file for file in empty if file.suffix.lower() == '.txt')
    return found or {YOLO for file in texts if has_class_list or 'labels' in map(folded, file.parts)}


def _other_coco_tasks(files: Sequence[Path]) -> list[Path]:
    """Returns the files of keypoints and of stuff that COCO itself keeps beside its files of instances."""
    has_instances = any('instances' in words(file.name) for file in files)
    return [file for file in files if has_instances and {'keypoints', 'stuff'} & set(words(file.name))]


def read_contents(root: Path, files: Sequence[Path], images: Sequence[Path], pair: Pair) -> Contents:
    """Sorts the `files` by their content. A faulty file among those of a format is that format's, to report on."""
    contents = Contents(defaultdict(list), {}, {}, set())
    stems = {stem_of(image.name) for image in images} if files else set()
    formats: dict[Path, str | None] = {}
    contents.lists.update(_find_lists(root, files, stems))
    for file in files:
        name = folded(file.name)
        is_label = file.suffix.lower() in _SUFFIXES and stem_of(name) in stems  # README.txt may label README.jpg
        if not is_label and (reason := _reason(file)):
            contents.no_labels[file] = reason
        elif file not in contents.lists:
            formats[file] = _format_of(root / file)
        elif file.suffix.lower() == '.txt' and (found := _format_of(root / file)) not in (None, YOLO, _NO_OBJECTS):
            contents.unread[file] = str(found)
        elif (is_split_list(file) or name == 'labels.txt') and _has_label_column(root / file, stems):
            contents.unread[file] = _LABELLED_LIST
    pairs = pair(images, [file for file, found in formats.items() if found != COCO])
    formats.update(dict.fromkeys(_other_coco_tasks([x for x in formats if formats[x] == COCO]), OTHER_COCO_TASK))
    present, suffixes = set(formats.values()), Counter(x.suffix.lower() for x in formats if not formats[x])
    has_class_list = any(is_class_list(file) or file.suffix.lower() in ('.yaml', '.yml') for file in contents.lists)
    present |= _formats_with_no_objects(formats, has_class_list)
    names = stems | {folded(image.name) for image in images if formats}
    for group in by_folder_and_type(formats):
        usual, shown = _SUFFIXES.get(group[0].suffix.lower()), Counter(formats[file] for file in group)
        if shown[YOLO] == 1 and not any(pairs[file] for file in group):  # one table of numbers
            formats.update({file: None for file in group if formats[file] == YOLO})
        is_many = suffixes[group[0].suffix.lower()] >= max(3, len(images) / 2)
        for file in group:
            found, is_paired = formats[file], bool(pairs.get(file))
            if is_paired and usual and (found == _NO_OBJECTS and usual in present or not found and shown[usual]):
                found = usual
            if found in READ:
                contents.labels[found].append(file)
            elif found not in (None, _NO_OBJECTS):
                contents.unread[file] = str(found)
            elif is_paired or is_many:
                contents.unread[file] = f'a {file.suffix or "suffixless"} file {FOR_EACH_IMAGE}'
            elif file.suffix.lower() in _TEXT_SUFFIXES and _names_images(root / file, names):
                contents.unread[file] = 'a file that names the images'
    return contents
