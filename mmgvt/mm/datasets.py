"""The dataset and the loading steps that `--data` puts in a config. They read files exactly as `mmgvt check` does."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Dict, Mapping, Sequence

import numpy as np
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.fileio import LocalBackend, register_backend
from mmengine.registry import DATASETS, TRANSFORMS

from ..data.io.model_input import ModelInput
from ..data.validate.semantic import read_class_ids
from .config_nodes import pipeline_of, type_name

Results = Dict[str, Any]  # what one step of a pipeline hands to the next

DECODING_BACKEND_ARGS = dict(backend='mmgvt')  # makes LoadImageFromFile read through `DecodingBackend`
PLACEHOLDER_BACKEND_ARGS = dict(backend='mmgvt_placeholder')
OWN_BACKEND_ARGS = (DECODING_BACKEND_ARGS, PLACEHOLDER_BACKEND_ARGS)
_DEVIATIONS = 8  # whatever the distribution, under 2% of the values lie further from the mean


@register_backend(DECODING_BACKEND_ARGS['backend'], force=True)
class DecodingBackend(LocalBackend):
    """Decodes each image as `mmgvt check` does, and hands it to the toolboxes' loader as an uncompressed PPM file.

    The pipeline thus keeps its LoadImageFromFile, which the toolboxes' inference helpers look for by name.
    """

    def get(self, filepath: str | Path) -> bytes:
        pixels = ModelInput().convert(filepath)
        return f'P6 {pixels.shape[1]} {pixels.shape[0]} 255\n'.encode() + pixels.tobytes()


@register_backend(PLACEHOLDER_BACKEND_ARGS['backend'], force=True)
class PlaceholderBackend(LocalBackend):
    """Hands LoadImageFromFile one black pixel, and leaves the file to the `LoadNormalizedImage` that follows.

    The toolboxes' inferencers insist on a LoadImageFromFile, which cannot return every type and number of channels.
    """

    def get(self, filepath: str | Path) -> bytes:
        return b'P6 1 1 255\n' + bytes(3)


@DATASETS.register_module()
class ListedDataset(BaseDataset):
    """A dataset whose samples are listed in a JSON file of mmengine's own format."""


@TRANSFORMS.register_module()
class LoadColourWindow:
    """Loads an 8-bit colour image, or the `tile` of it that `RandomTile` has chosen, in the toolboxes' BGR order."""

    def read(self, image: Path | np.ndarray) -> np.ndarray:
        """Returns the whole of a file or of an RGB array, as the later steps take it."""
        return ModelInput().convert(image)[..., ::-1]

    def __call__(self, results: Results) -> Results:
        results = dict(results)
        if results.get('img_path'):
            path, tile = Path(results['img_path']), results.pop('tile', None)
            pixels = tile.load(path, self.read) if tile else self.read(path)
        else:  # from a toolbox's inference helper, whose colours are BGR
            given = np.atleast_3d(results['img'])
            pixels = self.read(given[..., ::-1] if given.shape[2] == 3 and given.dtype == np.uint8 else given)
        size = pixels.shape[:2]
        return {**results, 'img': np.array(pixels, order='C'), 'img_shape': size, 'ori_shape': size}


@TRANSFORMS.register_module()
class LoadNormalizedImage(LoadColourWindow):
    """Loads any number of channels at any depth, and normalises them: the toolboxes' preprocessors take 1 or 3.

    `model_input` has the fields of a `ModelInput`. A missing value becomes 0, which stands for the mean.
    """

    def __init__(self, mean: Sequence[float], std: Sequence[float], model_input: Mapping | None = None) -> None:
        self.mean, self.std = np.array(mean, np.float32), np.array(std, np.float32)
        self.model_input = ModelInput(**model_input) if model_input else _input_from_statistics(self.mean, self.std)

    def read(self, image: Path | np.ndarray) -> np.ndarray:
        return self.normalize(self.model_input.convert(image))

    def normalize(self, pixels: np.ndarray) -> np.ndarray:
        """Normalises pixels that `model_input` has converted."""
        return np.nan_to_num((pixels.astype(np.float32) - self.mean) / self.std, copy=False)


def _input_from_statistics(mean: np.ndarray, std: np.ndarray) -> ModelInput:
    """Returns what a mean and a deviation alone say of a model's input: not its type, but roughly its range."""
    value_range = float((mean - _DEVIATIONS * std).min()), float((mean + _DEVIATIONS * std).max())
    return ModelInput(len(mean), None, value_range, min_peak=float(np.abs(mean).min()))


def split_loading(pipeline: Sequence[dict]) -> tuple[list[dict], list[dict]]:
    """Returns the steps at a test pipeline's start that load the image, and the steps after them."""
    count = 2 if len(pipeline) > 1 and type_name(pipeline[1]) == 'LoadNormalizedImage' else 1
    return list(pipeline[:count]), list(pipeline[count:])


def normalizer_of(cfg: Config) -> LoadNormalizedImage | None:
    """Returns the step that loads a config's test images, or None if the model takes 8-bit colour."""
    load = split_loading(pipeline_of(cfg.test_dataloader))[0][-1]
    return LoadNormalizedImage(load['mean'], load['std'], load.get('model_input')) if 'mean' in load else None


def model_input_of(cfg: Config) -> ModelInput:
    """Returns the input that a config's model takes."""
    normalizer = normalizer_of(cfg)
    return normalizer.model_input if normalizer else ModelInput()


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
