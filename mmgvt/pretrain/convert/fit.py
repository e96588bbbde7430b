"""Fits a whole student to a trained model by regression, with no gradient step."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch.utils.data import DataLoader

from ...ops.triton import self_test
from ..datasets import crop_size, dataset_crops, first_images
from ..donor import Donor
from ..inherit.fit import crops_needed, fit_to_donor
from ..normalizer import Normalizer
from .fit_heads import Channels, choose_channels, fit_heads
from .sensitivity import measure_sensitivity

_MAX_BATCHES = 200  # that a measurement reads, however small the images are


def _random_batches(loader: DataLoader, batch_size: int, model: Any) -> Iterator[dict[str, Any]]:
    """Yields normalised training images with their samples. It leaves the loader's sampler as it is."""
    for indices in torch.randint(len(loader.dataset), (_MAX_BATCHES, batch_size)).tolist():  # type: ignore[arg-type]
        yield model.data_preprocessor(loader.collate_fn([loader.dataset[index] for index in indices]), True)


def fit_student(
    student: Any, teacher: Any, checkpoint: str, loader: DataLoader, batch_size: int
) -> tuple[dict[str, torch.Tensor], Channels]:
    """Fits the student's backbone, unless it has no `init_cfg` of type 'Inherit', and then its neck and heads.

    Returns what `fit_heads` and `choose_channels` return. Both models see the images as the student normalises them.
    """
    backbone, device = student.backbone, next(student.parameters()).device
    self_test.expect_float32(device)
    unchanged = Normalizer([0.0], [1.0]).to(device)
    donor = Donor.for_student(backbone.architecture, checkpoint, in_channels=backbone.in_channels, normalizer=unchanged)
    batches = _random_batches(loader, batch_size, student)
    sensitivity = measure_sensitivity(teacher, donor.to(device).network, backbone.out_indices, batches)
    channels = choose_channels(student, teacher, sensitivity.channels)
    if backbone.inheritance:
        size = backbone.inheritance.size or crop_size(first_images(loader.dataset))
        pixels = dataset_crops(loader, size, reverse_channels=False)

        def crops(count: int) -> torch.Tensor:
            return student.data_preprocessor(dict(inputs=list(pixels(count))), False)['inputs']

        fit_to_donor(backbone, unchanged, donor, crops, crops_needed(backbone.architecture, size), sensitivity.stages)
    return fit_heads(student, teacher, channels, _random_batches(loader, batch_size, student)), channels
