"""PNG masks in Pascal VOC's folders, as CVAT imports them under the name Segmentation mask 1.1."""

from __future__ import annotations

from io import BytesIO
from pathlib import PurePath

import numpy as np
from PIL import Image

from ...errors import InputError
from ...viz.drawing import decode_cropped
from ..detection import DetectionResult
from ..segmentation import SegmentationResult
from .base import DatasetWriter, Files, is_one_line, lines
from .shapes import Shape

_MAX_LABEL = 254  # 255 is void
_BACKGROUND = 'background'
# VOC's palette deals an index's bits to red, green and blue in turn, from their highest bit down.
_BITS = np.arange(256)[:, None, None] >> np.arange(9).reshape(3, 3) & 1
_VOC_COLOURS = (_BITS << np.array([[7], [6], [5]])).sum(1).astype(np.uint8)


def _png(labels: np.ndarray, colours: np.ndarray) -> bytes:
    image, file = Image.fromarray(labels.astype(np.uint8)), BytesIO()
    image.putpalette(colours.tobytes().ljust(_VOC_COLOURS.size, b'\0'))  # a short palette would give fewer bits
    image.save(file, 'PNG')
    return file.getvalue()


class MaskWriter(DatasetWriter):
    """A pixel's index in the palette is its class's line in labelmap.txt, and its colour is the one on that line."""

    name, image_folder = 'masks', 'JPEGImages/'
    _colours = _VOC_COLOURS

    def can_name(self, name: str) -> bool:
        return is_one_line(name) and not {':', '"'} & set(name)

    def check_model(self, is_segmentor: bool, has_masks: bool) -> None:
        super().check_model(is_segmentor, has_masks)
        self._listed = self.classes if is_segmentor else [_BACKGROUND, *self.classes]
        remedy = 'Use --save-as coco, yolo or labelme.'
        if not has_masks:
            raise InputError(f'--save-as masks cannot hold boxes, and this detector finds no masks. {remedy}')
        if len(self._listed) > _MAX_LABEL + 1:
            raise InputError(f'--save-as masks cannot hold {len(self._listed)} classes, but {_MAX_LABEL + 1}. {remedy}')
        if self._listed.count(_BACKGROUND) > 1:
            raise InputError(f'--save-as masks cannot hold objects of a class named {_BACKGROUND!r}. {remedy}')

    def label_files(self, name: PurePath, result: DetectionResult | SegmentationResult, shapes: list[Shape]) -> Files:
        """Returns the mask of classes, and for a detector also the mask of objects."""
        if isinstance(result, SegmentationResult):
            colours = result.label_colours()
            self._colours = colours if len(np.unique(colours, axis=0)) == len(colours) else _VOC_COLOURS
            return {f'SegmentationClass/{name.stem}.png': _png(result.class_ids, self._colours)}
        objects, classes = self._paint(shapes, result.width, result.height)
        return {
            f'SegmentationClass/{name.stem}.png': _png(np.array(classes, np.uint8)[objects], _VOC_COLOURS),
            f'SegmentationObject/{name.stem}.png': _png(objects, _VOC_COLOURS),
        }

    def _paint(self, shapes: list[Shape], width: int, height: int) -> tuple[np.ndarray, list[int]]:
        """Returns each pixel's object, counted from 1, and each object's label. The first of `shapes` lie on top."""
        if len(shapes) > _MAX_LABEL:
            raise InputError(f'--save-as masks cannot hold its {len(shapes)} objects, but {_MAX_LABEL} at most')
        objects, classes = np.zeros((height, width), np.uint8), [0]
        for shape in shapes:
            patch, left, top = decode_cropped(shape.mask, (width, height))  # type: ignore[arg-type]
            window = objects[top : top + patch.shape[0], left : left + patch.shape[1]]
            visible = patch & (window == 0)
            if not visible.any():
                self.changes['lie wholly under objects with higher scores, and were left out'] += 1
                continue
            if (visible != patch).any():
                self.changes['overlap an object with a higher score, which got the shared pixels'] += 1
            window[visible] = len(classes)
            classes.append(shape.class_id + 1)
        return objects, classes

    def index_files(self) -> Files:
        rows = [f'{name}:{red},{green},{blue}::' for name, (red, green, blue) in zip(self._listed, self._colours)]
        return {
            'labelmap.txt': lines(['# label:color_rgb:parts:actions', *rows]),
            'ImageSets/Segmentation/default.txt': lines([name.stem for name in self.added]),
        }
