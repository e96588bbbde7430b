"""Pascal VOC's XML: a file for each image, with each object's name and the corners of its box."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from ..findings import Defect
from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.names import clean_name
from ..io.text import read_bytes
from ..records import AnnotatedImage
from ..validate.class_lists import listed_class_names
from ..validate.images import has_size
from ..validate.label_files import pair_with_images, read_labelled_images, sample_of
from ..validate.objects import ObjectCollector
from .base import DETECTION, Format, ReadOptions

_CORNERS = ('xmin', 'ymin', 'xmax', 'ymax')


class _Object(NamedTuple):
    name: str
    corners: list[float]
    polygons: list[list[float]]  # which Roboflow and supervision add
    is_difficult: bool


def _parse(path: Path) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(read_bytes(path).lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise Defect('Files are not valid XML', error, 'Save them again, in UTF-8.') from error
    for element in root.iter():
        element.tag = element.tag.rpartition('}')[2].lower()
    return root


def _number(element: ElementTree.Element, path: str) -> float:
    text = element.findtext(path)
    try:
        return float((text or '').replace(',', '.'))
    except ValueError:
        raise Defect('Objects lack a corner of their box', f'<{path}> is {text!r}') from None


def _object(element: ElementTree.Element) -> _Object:
    polygons = [
        [_number(polygon, f'{axis}{point}') for point in range(1, len(polygon) // 2 + 1) for axis in 'xy']
        for polygon in element.findall('polygon')
        if polygon.find('x1') is not None
    ]
    corners = [_number(element, f'bndbox/{corner}') for corner in _CORNERS]
    is_difficult = (element.findtext('difficult') or '').strip().lower() in ('1', 'true')
    return _Object(clean_name(element.findtext('name') or ''), corners, polygons, is_difficult)


def _recognises(folder: Folder) -> bool:
    for file in sample_of(folder.with_suffix('.xml')):
        with suppress(Defect):
            if re.search(rb'(?i)<\0?b\0?n\0?d\0?b\0?o\0?x', read_bytes(folder.root / file)):  # in UTF-8 or UTF-16
                return True
    return False


def _read(index: DatasetIndex[AnnotatedImage], folder: Folder, options: ReadOptions) -> None:
    files = [file for file in folder.with_suffix('.xml') if not file.name.lower().endswith('.aux.xml')]  # GIS metadata
    labels_of, objects = pair_with_images(files, folder, index), ObjectCollector(index)
    found: list[tuple[AnnotatedImage, Path, _Object]] = []
    for image, info, split in read_labelled_images(labels_of, folder, index):
        with index.reading(file := labels_of[image]) as path:
            root = _parse(path)
            if has_size(image, info, (root.findtext('size/width'), root.findtext('size/height')), file, index):
                record = objects.add_image(image, info.size, split)
                for element in root.findall('object'):
                    with objects.dropping(file):
                        found.append((record, file, _object(element)))

    # VOC counts pixels from 1, and a box includes its last. CVAT counts from 0, and gives itself away by its numbers.
    first = int(all(value >= 1 and value % 1 == 0 for _, _, each in found for value in each.corners))
    for record, file, each in found:
        (left, right), (top, bottom) = sorted(each.corners[::2]), sorted(each.corners[1::2])
        box = [left - first, top - first, right - left + first, bottom - top + first]
        polygons = [[value - first for value in polygon] for polygon in each.polygons]
        with objects.dropping(file, each.name):
            objects.add(record, objects.label_for(each.name), box, polygons or None, each.is_difficult)
    objects.finish(listed_class_names(folder))


FORMAT = Format('Pascal VOC XML', DETECTION, _recognises, _read)
