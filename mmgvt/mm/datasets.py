"""The dataset and the loading steps that `--data` puts in a config. They read files exactly as `mmgvt check` does."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Dict, Sequence

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.fileio import LocalBackend, register_backend
from mmengine.registry import DATASETS, TRANSFORMS

from ..data.io.images import read_pixels
from ..data.validate.semantic import read_class_ids

Results = Dict[str, Any]  # what one step of a pipeline hands to the next

DECODING_BACKEND_ARGS = dict(backend='mmgvt')  # makes LoadImageFromFile read through `DecodingBackend`


@register_backend(DECODING_BACKEND_ARGS['backend'], force=True)
class DecodingBackend(LocalBackend):
    """Decodes each image as `mmgvt check` does, and hands it to the toolboxes' loader as an uncompressed PPM file.

    The pipeline thus keeps its LoadImageFromFile, which the toolboxes' inference helpers look for by name.
    """

    def get(self, filepath: str | Path) -> bytes:
        pixels = read_pixels(Path(filepath), 3)
        if pixels.dtype != np.uint8:
            raise ValueError(f'The model takes 8-bit images, and {filepath} has more bits or is an array file')
        return f'P6 {pixels.shape[1]} {pixels.shape[0]} 255\n'.encode() + pixels.tobytes()


@DATASETS.register_module()
class ListedDataset(BaseDataset):
    """A dataset whose samples are listed in a JSON file of mmengine's own format."""


@TRANSFORMS.register_module()
class LoadColourWindow:
    """Loads only the `window` of an image that an earlier step has chosen, in BGR order as LoadImageFromFile does."""

    def __call__(self, results: Results) -> Results:
        pixels = read_pixels(Path(results['img_path']), 3, results['window'])[..., ::-1].copy()
        return {**results, 'img': pixels, 'img_shape': pixels.shape[:2], 'ori_shape': pixels.shape[:2]}


@TRANSFORMS.register_module()
class LoadNormalizedImage:
    """Loads any number of channels at any depth, and normalises them: the toolboxes' preprocessors take 1 or 3."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean, self.std = np.array(mean, np.float32), np.array(std, np.float32)

    def __call__(self, results: Results) -> Results:
        pixels = read_pixels(Path(results['img_path']), len(self.mean), results.get('window'))
        size = pixels.shape[:2]
        return {**results, 'img': self.normalize(pixels), 'img_shape': size, 'ori_shape': size}

    def normalize(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels.astype(np.float32) - self.mean) / self.std


@TRANSFORMS.register_module()
class LoadLabelMap:
    """Loads a mask. Pixels of the value or colour `labels[i]` become class i, and all others are ignored."""

    def __init__(self, labels: Sequence[int], is_smoothed: bool = False) -> None:
        self.labels, self.is_smoothed = list(labels), is_smoothed

    def __call__(self, results: Results) -> Results:
        if 'seg_map_path' not in results:  # mmseg's inferencer leaves out only its own loader
            return results
        classes = read_class_ids(Path(results['seg_map_path']), self.labels, self.is_smoothed)
        return {**results, 'gt_seg_map': classes, 'seg_fields': ['gt_seg_map']}
