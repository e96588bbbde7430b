"""labelme's JSON: a file for each image, with its `shapes`. Shapes of one label and `group_id` are one object."""

from __future__ import annotations

import base64
import io
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..findings import Defect
from ..index import DatasetIndex
from ..io import rle
from ..io.folder import Folder
from ..io.images import require_readable_size
from ..io.names import clean_name, stem_of
from ..io.text import read_json
from ..records import AnnotatedImage, Size
from ..validate.class_lists import listed_class_names
from ..validate.geometry import decode_mask, parse_numbers
from ..validate.images import has_size
from ..validate.label_files import pair_with_images, read_labelled_images, sample_of
from ..validate.objects import ObjectCollector
from .base import DETECTION, Format, ReadOptions

_NO_CLASS = ('__ignore__', '_background_')
_WITH_AREA = ('polygon', 'rectangle', 'circle', 'mask', 'rotation', 'oriented_rectangle')
_CIRCLE_CORNERS = 48


def _parse(path: Path) -> dict[str, Any]:
    document = read_json(path)
    if not isinstance(document.get('shapes'), list) or not all(isinstance(shape, dict) for shape in document['shapes']):
        raise Defect('Files have no list of `shapes`, as labelme writes it')
    return document


def _candidates(folder: Folder) -> list[Path]:
    files = folder.with_suffix('.json')
    stems = {stem_of(image.name) for image in folder.photos} if files else set()
    homes = {file.parent for file in files if stem_of(file.name) in stems}
    return [file for file in files if file.parent in homes]


def _recognises(folder: Folder) -> bool:
    for file in sample_of(_candidates(folder)):
        with suppress(Defect):
            return bool(_parse(folder.root / file))
    return False


def _points(shape: dict[str, Any]) -> list[float]:
    points = shape.get('points')
    if not isinstance(points, list) or len(points) < 2 or not all(isinstance(x, list) and len(x) == 2 for x in points):
        raise Defect('Shapes lack their points', points)
    return list(parse_numbers([value for point in points for value in point]))


def _outline(shape: dict[str, Any]) -> list[float]:
    points, kind = _points(shape), shape.get('shape_type')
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


def _shape_of(shapes: list[dict[str, Any]], size: Size) -> dict[str, Any]:
    outlines = [_outline(shape) for shape in shapes if shape.get('shape_type') != 'mask']
    if all(shape.get('shape_type') == 'rectangle' for shape in shapes):
        xs, ys = ([value for outline in outlines for value in outline[axis::2]] for axis in (0, 1))
        return dict(box=[min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)])
    if len(outlines) == len(shapes):
        return dict(mask=outlines)
    pixels = decode_mask(list(outlines), size)
    for shape in (shape for shape in shapes if shape.get('shape_type') == 'mask'):
        pixels |= _decode_painted(shape, size)
    return dict(mask=rle.encode(pixels, 0, 0, size))


def _add_objects(shapes: list[dict[str, Any]], record: AnnotatedImage, file: Path, objects: ObjectCollector) -> None:
    grouped: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for position, shape in enumerate(shapes):
        name, group = clean_name(str(shape.get('label') or '')), shape.get('group_id')
        if (shape.get('shape_type') or 'polygon') not in _WITH_AREA:
            objects.index.note('Points and lines are no objects, and are left out', file, shape['shape_type'])
        elif name not in _NO_CLASS:
            grouped.setdefault((name, f'shape {position + 1}' if group is None else f'group {group}'), []).append(shape)
    for (name, location), parts in grouped.items():
        parts = [shape for shape in parts if shape.get('shape_type') != 'rectangle'] or parts  # which is their box
        with objects.dropping(file, location):
            objects.add(record, objects.label_for(name), **_shape_of(parts, record.size))


def _read(index: DatasetIndex[AnnotatedImage], folder: Folder, options: ReadOptions) -> None:
    labels_of, objects = pair_with_images(_candidates(folder), folder, index), ObjectCollector(index)
    for image, info, split in read_labelled_images(labels_of, folder, index):
        with index.reading(file := labels_of[image]) as path:
            document = _parse(path)
            if has_size(image, info, (document.get('imageWidth'), document.get('imageHeight')), file, index):
                _add_objects(document['shapes'], objects.add_image(image, info.size, split), file, objects)
    objects.finish(listed_class_names(folder))


FORMAT = Format('labelme', DETECTION, _recognises, _read)
