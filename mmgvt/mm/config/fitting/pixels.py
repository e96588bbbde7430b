"""Training on images that are not 8-bit colour."""

from __future__ import annotations

from typing import Sequence

import numpy as np
from mmengine.config import Config

from ....data import DatasetIndex
from ...config_nodes import backbones_in, dicts_in, pipeline_of, replace_steps, type_name
from ...datasets import PLACEHOLDER_BACKEND_ARGS

_COLOUR_STEPS = ('PhotoMetricDistortion', 'RandAugment', 'RandomErasing', 'ColorJitter')
_IMAGES_SAMPLED = 64
_MIN_DEVIATION = 1e-6  # relative; less is rounding, in a constant band


def _statistics(index: DatasetIndex) -> dict[str, list[float]]:
    """Returns each channel's mean and deviation over a sample of the training images, without missing values."""
    records, moments = index.splits['train'], np.zeros((3, index.channels))
    centre = np.mean(index.model_input.value_range)  # so that the squares lose no precision
    for record in records[:: -(-len(records) // _IMAGES_SAMPLED)]:
        pixels = index.model_input.convert(record.image)
        for channel in range(index.channels):
            values = pixels[..., channel][~np.isnan(pixels[..., channel])].astype(np.float64) - centre
            moments[:, channel] += values.size, values.sum(), values @ values
    mean, square = moments[1:] / moments[0].clip(1)
    deviation = np.sqrt((square - mean**2).clip(0))
    is_varied = deviation > _MIN_DEVIATION * np.abs(mean)
    return dict(mean=(mean + centre).tolist(), std=np.where(is_varied, deviation, 1).tolist())


def normalize_by_statistics(
    cfg: Config, index: DatasetIndex, steps: Sequence[dict], statistics: dict | None = None
) -> None:
    """Makes the pipelines' `steps` normalise the images by their own statistics, and the model take their channels.

    A config that has a `LoadNormalizedImage` already keeps it.
    """
    if not any(type_name(step) == 'LoadNormalizedImage' for step in steps):
        settings = dict(statistics or _statistics(index), model_input=index.model_input.to_dict())
        replace_steps(steps, 'LoadImageFromFile', dict(type='LoadNormalizedImage', **settings))
        if cfg.get('test_dataloader'):  # the toolboxes' inferencers take this pipeline, and look for their own loader
            placeholder = dict(type='LoadImageFromFile', backend_args=dict(PLACEHOLDER_BACKEND_ARGS))
            pipeline_of(cfg.test_dataloader).insert(0, placeholder)
    for step in steps:
        if step.get('backend') == 'pillow':  # which resizes only uint8 images
            step['backend'] = 'cv2'
    for dataset in (node for node in dicts_in(cfg.train_dataloader.dataset) if 'pipeline' in node):
        dataset['pipeline'][:] = [step for step in dataset['pipeline'] if type_name(step) not in _COLOUR_STEPS]
    for preprocessor in filter(None, (cfg.model.get('data_preprocessor'), cfg.get('data_preprocessor'))):
        for key in 'mean', 'std', 'bgr_to_rgb', 'to_rgb':
            preprocessor.pop(key, None)
    for backbone in backbones_in(cfg.model):
        backbone['in_channels'] = index.channels
    index.note('The images are not 8-bit colour: they are normalised by their own statistics.')
