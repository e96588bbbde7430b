"""What --size does: it scales every resize, crop and window of a config by one factor."""

from __future__ import annotations

import copy
from typing import Any

from mmengine.config import Config

from ...errors import InputError
from ..config_nodes import dicts_in, loaders_of, pipeline_of, preprocessor_of, type_name

MIN_SIZE = 32  # the stride of the last feature map
_SIZE_KEYS = ('scale', 'scales', 'crop_size', 'size', 'max_size', 'img_scale', 'border', 'random_size_range', 'stride')


def size_of(cfg: Config) -> int | None:
    """Returns the shorter side that the model sees when it predicts, or None if the config resizes to no fixed size.

    For a classifier that is the side of its crop, and for a detector with tiles the side to which a tile is resized.
    """
    if type_name(cfg.model) == 'TiledDetector':
        return cfg.model.tiles.size
    loader = cfg.get('test_dataloader') or cfg.get('val_dataloader')
    for step in reversed(pipeline_of(loader) if loader else ()):
        if size := step.get('crop_size') or ('Resize' in type_name(step) and step.get('scale')):
            return size if isinstance(size, int) else min(size)
    return None


def set_size(cfg: Config, size: int | None) -> Config:
    """Returns a copy of `cfg` whose model sees images with a shorter side of `size`. With None, nothing changes.

    The limit on the longer side, the training scales and crops, the padding, sliding windows and the scales of
    test-time augmentation keep their proportions. A tile covers the same part of the image as before.
    """
    cfg = copy.deepcopy(cfg)
    if size is None:
        return cfg
    if isinstance(size, bool) or not isinstance(size, int) or size < MIN_SIZE:
        raise InputError(f'--size must be a whole number of pixels, at least {MIN_SIZE}; got {size!r}')
    if not (present := size_of(cfg)):
        raise InputError('--size needs a config whose test pipeline resizes to a fixed scale, and this one has none')
    pipelines = [cfg[loader].dataset for loader in loaders_of(cfg)] + [
        cfg.get('test_pipeline'),
        cfg.get('tta_pipeline'),
    ]
    scale_sizes([pipelines, preprocessor_of(cfg), cfg.model.get('test_cfg')], size / present)
    if type_name(cfg.model) == 'TiledDetector':
        cfg.model.tiles.size = size
    return cfg


def scale_sizes(settings: object, factor: float) -> None:
    """Multiplies, in place, each size in pixels within some transforms' settings."""
    for node in {id(node): node for node in dicts_in(settings)}.values():  # pipelines may share a step
        if 'relative' not in node.get('crop_type', ''):
            node.update({key: _scaled(node[key], factor) for key in _SIZE_KEYS if key in node})


def _scaled(sizes: Any, factor: float) -> Any:
    if isinstance(sizes, (list, tuple)):
        return type(sizes)(_scaled(each, factor) for each in sizes)
    is_pixels = type(sizes) is int and sizes != -1  # a float is a ratio, and -1 leaves a side free
    return round(factor * sizes) if is_pixels else sizes
