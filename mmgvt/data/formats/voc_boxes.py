"""Pascal VOC's XML: a file for each image, with each object's name and the corners of its box."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from ..findings import Defect
from ..index import DatasetIndex
from ..io.contents import VOC
from ..io.folder import Folder
from ..io.names import clean_name
from ..io.text import read_bytes
from ..records import AnnotatedImage
from ..validate.class_lists import listed_class_names
from ..validate.geometry import upright_box
from ..validate.images import has_size
from ..validate.label_files import pair_with_images, read_labelled_images
from ..validate.objects import ObjectCollector
from .base import DETECTION, Format, ReadOptions

_CORNERS = ('xmin', 'ymin', 'xmax', 'ymax')


class _Object(NamedTuple):
    name: str
    corners: list[float]
    polygons: list[list[float]]  # which Roboflow and supervision add
    is_difficult: bool
    degrees: float  # by which the box is turned about its centre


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


def _name(element: ElementTree.Element) -> str:
    return clean_name(element.findtext('name') or '')


def _object(element: ElementTree.Element) -> _Object:
    polygons = [
        [_number(polygon, f'{axis}{point}') for point in range(1, len(polygon) // 2 + 1) for axis in 'xy']
        for polygon in element.findall('polygon')
        if polygon.find('x1') is not None
    ]
    if element.find('robndbox') is not None:  # as roLabelImg writes a turned box
        x, y, width, height, angle = (_number(element, f'robndbox/{key}') for key in ('cx', 'cy', 'w', 'h', 'angle'))
        corners, degrees = [x - width / 2, y - height / 2, x + width / 2, y + height / 2], math.degrees(angle)
    else:
        corners = [_number(element, f'bndbox/{corner}') for corner in _CORNERS]
        turns = (x for x in element.findall('attributes/attribute') if x.findtext('name') == 'rotation')  # CVAT's
        degrees = sum(_number(attribute, 'value') for attribute in turns)
    is_difficult = (element.findtext('difficult') or '').strip().lower() in ('1', 'true')
    return _Object(_name(element), corners, polygons, is_difficult, degrees)


def _read(index: DatasetIndex[AnnotatedImage], folder: Folder, options: ReadOptions) -> None:
    labels_of, objects = pair_with_images(folder.label_files(VOC), folder, index), ObjectCollector(index)
    found: list[tuple[AnnotatedImage, Path, _Object]] = []
    for image, info, split in read_labelled_images(labels_of, folder, index):
        with index.reading(file := labels_of[image]) as path:
            root = _parse(path)
            if has_size(image, info, (root.findtext('size/width'), root.findtext('size/height')), file, index):
                record = objects.add_image(image, info.size, split)
                for element in root.findall('object'):
                    with objects.dropping(file, name=_name(element)):
                        found.append((record, file, _object(element)))

    # VOC counts pixels from 1, and a box includes its last. CVAT counts from 0, and gives itself away by its numbers.
    first = int(all(x >= 1 and x % 1 == 0 and not each.degrees for _, _, each in found for x in each.corners))
    for record, file, each in found:
        (left, right), (top, bottom) = sorted(each.corners[::2]), sorted(each.corners[1::2])
        box = [left - first, top - first, right - left + first, bottom - top + first]
        polygons = [[value - first for value in polygon] for polygon in each.polygons]
        with objects.dropping(file, each.name, each.name):
            upright = upright_box(box, each.degrees, record.size)
            objects.add(record, objects.label_for(each.name), upright, polygons or None, each.is_difficult)
    objects.finish(listed_class_names(folder, index))


FORMAT = Format('Pascal VOC XML', DETECTION, lambda folder: bool(folder.label_files(VOC)), _read)
