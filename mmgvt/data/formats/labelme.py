"""labelme's JSON: a file for each image, with its `shapes`. Shapes of one label and `group_id` are one object."""

from __future__ import annotations

import base64
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..findings import Defect
from ..index import DatasetIndex
from ..io import rle
from ..io.contents import LABELME
from ..io.folder import Folder
from ..io.images import require_readable_size
from ..io.names import clean_name
from ..io.text import read_json
from ..records import AnnotatedImage, Size
from ..validate.class_lists import listed_class_names
from ..validate.geometry import decode_mask, parse_numbers
from ..validate.images import has_size
from ..validate.label_files import pair_with_images, read_labelled_images
from ..validate.objects import ObjectCollector
from .base import DETECTION, Format, ReadOptions

_IGNORED, _BACKGROUND = '__ignore__', ('_background_', '__background__')  # which is painted over earlier shapes
_WITH_AREA = ('polygon', 'rectangle', 'circle', 'mask', 'rotation', 'oriented_rectangle', 'quadrilateral')
_WITHOUT_AREA = ('point', 'points', 'line', 'linestrip')
_CIRCLE_CORNERS = 48


def _parse(path: Path) -> dict[str, Any]:
    document = read_json(path)
    if not isinstance(document.get('shapes'), list) or not all(isinstance(shape, dict) for shape in document['shapes']):
        raise Defect('Files have no list of `shapes`, as labelme writes it')
    return document


def _points(shape: dict[str, Any]) -> list[float]:
    points = shape.get('points')
    if not isinstance(points, list) or len(points) < 2 or not all(isinstance(x, list) and len(x) == 2 for x in points):
        raise Defect('Shapes lack their points', points)
    return list(parse_numbers([value for point in points for value in point]))


def _outline(shape: dict[str, Any]) -> list[float]:
    points, kind = _points(shape), shape.get('shape_type') or 'polygon'
    if kind not in _WITH_AREA:
        raise Defect('Shapes are of an unknown type', kind, 'Draw them as polygons or rectangles.')
    if kind == 'rectangle':
        left, top, right, bottom = min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])
        return [left, top, right, top, right, bottom, left, bottom]
    if kind == 'circle':  # its centre, and a point on it
        radius, angles = math.dist(points[:2], points[2:4]), np.linspace(0, 2 * np.pi, _CIRCLE_CORNERS, endpoint=False)
        return (np.stack([np.cos(angles), np.sin(angles)], 1) * radius + points[:2]).ravel().round(2).tolist()
    return points


def _decode_painted(shape: dict[str, Any], size: Size) -> np.ndarray:
    """Decodes a shape of the type 'mask' to (H, W) booleans. It holds an image, whose corner is its first point."""
    left, top = (int(np.clip(value, -max(size), max(size))) for value in _points(shape)[:2])
    canvas = Image.new('L', size)
    try:
        with Image.open(io.BytesIO(base64.b64decode(shape['mask']))) as patch:
            require_readable_size(patch.width * patch.height)
            canvas.paste(Image.fromarray(np.atleast_3d(np.asarray(patch)).max(2) > 0), (left, top))
    except (KeyError, TypeError, ValueError, OSError, Image.DecompressionBombError) as error:
        raise Defect('Shapes hold a mask that cannot be read', error) from error
    return np.asarray(canvas) > 0


def _pixels(shapes: list[dict[str, Any]], size: Size) -> np.ndarray:
    pixels = decode_mask([_outline(shape) for shape in shapes if shape.get('shape_type') != 'mask'], size)
    for shape in (shape for shape in shapes if shape.get('shape_type') == 'mask'):
        pixels |= _decode_painted(shape, size)
    return pixels


def _shape_of(shapes: list[dict[str, Any]], holes: list[dict[str, Any]], size: Size) -> dict[str, Any]:
    outlines = [_outline(shape) for shape in shapes if shape.get('shape_type') != 'mask']
    if all(shape.get('shape_type') == 'rectangle' for shape in shapes):
        xs, ys = ([value for outline in outlines for value in outline[axis::2]] for axis in (0, 1))
        return dict(box=[min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)])
    if len(outlines) == len(shapes) and not holes:
        return dict(mask=outlines)
    return dict(mask=rle.encode(_pixels(shapes, size) & ~_pixels(holes, size), 0, 0, size))


def _is_ignored(shape: dict[str, Any]) -> bool:
    """Returns whether a shape is marked as difficult or as a crowd, as X-AnyLabeling and ISAT do."""
    fields = (each for each in (shape, shape.get('flags'), shape.get('attributes')) if isinstance(each, dict))
    return any(each.get(key) in (True, '1', 'true') for each in fields for key in ('difficult', 'iscrowd', 'ignore'))


def _add_objects(shapes: list[dict[str, Any]], record: AnnotatedImage, file: Path, objects: ObjectCollector) -> None:
    grouped: dict[tuple[str, str], list[int]] = {}
    backgrounds = []
    for position, shape in enumerate(shapes):
        name, group = clean_name(str(shape.get('label') or '')), shape.get('group_id')
        if shape.get('shape_type') in _WITHOUT_AREA:
            objects.index.note('Points and lines are no objects, and are left out', file, shape['shape_type'])
        elif name in _BACKGROUND:
            backgrounds.append(position)
        elif name != _IGNORED:
            location = f'shape {position + 1}' if group in (None, '') else f'group {group}'
            grouped.setdefault((name, location), []).append(position)
    for (name, location), positions in grouped.items():
        parts, holes = [shapes[x] for x in positions], [shapes[x] for x in backgrounds if x > positions[0]]
        outlines = [shape for shape in parts if shape.get('shape_type') != 'rectangle'] or parts  # which is their box
        with objects.dropping(file, location, name):
            shape = _shape_of(outlines, holes, record.size)
            objects.add(record, objects.label_for(name), crowd=any(map(_is_ignored, parts)), **shape)


def _read(index: DatasetIndex[AnnotatedImage], folder: Folder, options: ReadOptions) -> None:
    labels_of, objects = pair_with_images(folder.label_files(LABELME), folder, index), ObjectCollector(index)
    for image, info, split in read_labelled_images(labels_of, folder, index):
        with index.reading(file := labels_of[image]) as path:
            document = _parse(path)
            if has_size(image, info, (document.get('imageWidth'), document.get('imageHeight')), file, index):
                _add_objects(document['shapes'], objects.add_image(image, info.size, split), file, objects)
    objects.finish(listed_class_names(folder, index))


FORMAT = Format('labelme', DETECTION, lambda folder: bool(folder.label_files(LABELME)), _read)
