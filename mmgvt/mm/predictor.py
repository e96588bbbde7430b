"""`mmgvt.Predictor`, which runs a trained model on images."""

from __future__ import annotations

import os
import sys
from itertools import islice
from pathlib import Path
from threading import Lock
from typing import Any, Callable, Iterable, Iterator, Tuple, Union

import numpy as np
import torch
from mmengine.device import get_device
from PIL import Image

from ..data.io.folder import list_files
from ..data.io.model_input import ImageSource
from ..data.io.names import is_image, printable
from ..errors import InputError
from ..network.probes import self_test_ahead
from ..results import Result
from ..utils import arguments
from ..weights.work_dir import checkpoint_for
from .config import ConfigSource, Overrides, load_config
from .config.precision import prediction_dtype
from .config.size import set_size
from .heads.frozen import freeze
from .inference.amp import autocast_to, fastest_dtype
from .inference.guards import keep_boxes_in_float32
from .inference.pipeline import Inference
from .tasks.thresholds import default_threshold, reporting_down_to

LoadedImage = Tuple[Union[Path, np.ndarray], np.ndarray]  # the result's `image`, and the pixels for the model
_KINDS_NAMED = 20


def _check_threshold(score_thr: float | None) -> None:
    if score_thr is not None and not 0 <= score_thr <= 1:
        raise InputError(f'score_thr must be from 0 to 1, got {score_thr}')


def files_in(folder: Path, is_wanted: Callable[[Path], bool], what: str) -> list[Path]:
    """Returns the wanted files below a folder, in the order of their names, and says which kinds it passes over."""
    found = [folder / path for path in list_files(folder)]
    if others := [path.suffix.lower() or path.name for path in found if not is_wanted(path)]:
        kinds = ', '.join(sorted(set(others))[:_KINDS_NAMED])
        print(printable(f'Skipping {len(others):,} file(s) in {folder} that are not {what}: {kinds}'), file=sys.stderr)
    return list(filter(is_wanted, found))


def _is_folder(image: object) -> bool:
    return isinstance(image, (str, os.PathLike)) and image != '' and Path(image).expanduser().is_dir()


def _is_single(images: object) -> bool:
    """Returns whether this is one image or one folder, and not a collection of them."""
    return isinstance(images, (str, os.PathLike, Image.Image)) or (isinstance(images, np.ndarray) and images.ndim < 4)


def _each_image(images: Any) -> Iterator[ImageSource]:
    """Yields the images, with the images of a folder in its place."""
    for image in [images] if _is_single(images) else images:
        if not _is_folder(image):
            yield image
        elif inside := files_in(Path(image).expanduser(), is_image, 'images'):
            yield from inside
        else:
            raise InputError(f'There are no images in {image}')


class Predictor:
    """A trained detector, segmentor or classifier.

    Args:
        config: A run's work folder, a published .safetensors file, or a config.
        checkpoint: By default, the work folder's best.
        device: By default, a GPU if there is one.
        score_thr: Detections under it are left out. By default it is the checkpoint's own, which had the best F1 on
            validation, or 0.3 if the checkpoint stores none.
        size: The shorter side, in pixels, at which the model sees an image. By default it is the config's.
        amp: True for mixed precision, and False for float32. By default the config decides: the shipped ones take mixed
            precision on a GPU, where the fused kernels need it.
        batch_size: How many images of one size go through the model at once.
        cfg_options: Overrides of the config, by dotted key.

    Example:
        >>> result = Predictor('work_dirs/run')('photo.jpg')
        >>> result.names, result.boxes
        >>> result.draw().save('found.jpg')
    """

    def __init__(
        self,
        config: ConfigSource,
        checkpoint: str | Path | None = None,
        *,
        device: str | torch.device | None = None,
        score_thr: float | None = None,
        size: int | None = None,
        amp: bool | None = None,
        batch_size: int = 1,
        cfg_options: Overrides = None,
    ) -> None:
        _check_threshold(score_thr)
        self.batch_size, self._lock = arguments.integer('batch_size', batch_size), Lock()
        cfg, self.device = set_size(load_config(config, cfg_options), size), torch.device(device or get_device())
        self._inference = Inference(cfg, checkpoint_for(config, checkpoint))
        self.task, self.classes = self._inference.task, list(self._inference.meta['classes'])
        dtype = prediction_dtype(cfg, amp, self.device)
        self_test_ahead(self._inference.model, self.device, dtype, training=False)
        self.model = self._inference.model.to(self.device)
        self.score_thr = default_threshold(self.model, self._inference.meta) if score_thr is None else score_thr
        self._dtype = fastest_dtype(self.model, dtype, training=False)
        if self._dtype != torch.float32:
            keep_boxes_in_float32(self.model)
        freeze(self.model)

    def __call__(self, images: ImageSource | Iterable[ImageSource], *, score_thr: float | None = None) -> Any:
        """Returns one result for a path, a PIL image or an (H, W, 3) RGB array, and a list for several or a folder.

        By the model's task, each is a `DetectionResult`, a `SegmentationResult` or a `ClassificationResult`.
        `score_thr` replaces the predictor's threshold for this call.
        """
        stream, results = self.stream(images, score_thr=score_thr), []
        if _is_single(images) and not _is_folder(images):
            return next(stream)
        for result in stream:
            result.release_pixels(self._inference.model_input)  # a folder's pixels may not fit in memory
            results.append(result)
        return results

    def stream(
        self, images: ImageSource | Iterable[ImageSource], *, score_thr: float | None = None
    ) -> Iterator[Result]:
        """Yields the results one by one, for more images than fit in memory."""
        return self.stream_loaded(map(self.load, _each_image(images)), score_thr)

    def stream_loaded(self, images: Iterable[LoadedImage], score_thr: float | None = None) -> Iterator[Result]:
        """Yields the results of images that `load` has returned."""
        _check_threshold(threshold := self.score_thr if score_thr is None else score_thr)
        loaded = iter(images)
        while batch := list(islice(loaded, self.batch_size)):
            with self._lock, reporting_down_to(self.model, threshold), autocast_to(self.model, self._dtype):
                samples = self._inference([pixels for _, pixels in batch])
            for (source, pixels), sample in zip(batch, samples):
                result = self.task.result(source, sample, self._inference.meta, threshold)
                result.hold_pixels(pixels)
                yield result

    def load(self, image: ImageSource) -> LoadedImage:
        """Reads an image, and converts it for the model. Any thread may call it."""
        pixels = self._inference.model_input.convert(image)
        return Path(image).expanduser().absolute() if isinstance(image, (str, os.PathLike)) else pixels, pixels
