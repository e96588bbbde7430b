"""Training on images that are not 8-bit colour."""

from __future__ import annotations

from typing import Sequence

import numpy as np
from mmengine.config import Config

from ....data import DatasetIndex
from ....data.io.images import read_pixels
from ...config_nodes import backbones_in, dicts_in, replace_steps, type_name

_COLOUR_STEPS = ('PhotoMetricDistortion', 'RandAugment', 'RandomErasing', 'ColorJitter')
_IMAGES_SAMPLED = 64


def _statistics(index: DatasetIndex) -> dict[str, list[float]]:
    """Returns each channel's mean and deviation over a sample of the training images."""
    records = index.splits['train']
    moments = []
    for record in records[:: -(-len(records) // _IMAGES_SAMPLED)]:
        pixels = read_pixels(record.image, index.channels).astype(np.float64)
        moments.append([pixels.mean((0, 1)), pixels.var((0, 1))])
    means, variances = np.array(moments).transpose(1, 0, 2)
    deviation = np.sqrt(variances.mean(0) + means.var(0))
    return dict(mean=means.mean(0).tolist(), std=np.where(deviation > 0, deviation, 1).tolist())


def normalize_by_statistics(cfg: Config, index: DatasetIndex, steps: Sequence[dict]) -> None:
    """Makes the pipelines' `steps` normalise the images by their own statistics, and the model take their channels."""
    replace_steps(steps, 'LoadImageFromFile', dict(type='LoadNormalizedImage', **_statistics(index)))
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
