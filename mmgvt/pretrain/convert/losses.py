"""The losses that make a student's neck and heads give what the teacher's give."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..regression import floored_std
from .heads import (
    BINARY_LOGITS,
    CLASS_LOGITS,
    head_layers,
    output_layers,
    recording,
    roi_extractors,
    run_heads,
    short_name,
)

_TEMPERATURE = 2.0
_BALANCE = 0.5  # a class's weight is its share of the batch to the power of minus this
_RAREST = 0.002  # no class counts as rarer than this share
_FEATURE_LAYERS, _FEATURE_WEIGHT = ('lateral_convs', '.bottleneck.'), 2.0


def class_balance(probabilities: Tensor) -> Tensor:
    """Returns a weight of mean 1 for each position of (B, classes, ...) probabilities. Rare classes weigh more."""
    by_class = probabilities.movedim(1, -1)
    weights = by_class @ (by_class.flatten(0, -2).mean(0) + _RAREST) ** -_BALANCE
    return weights / weights.mean()


def _output_loss(name: str, student: Tensor, teacher: Tensor) -> Tensor:
    if short_name(name) in CLASS_LOGITS:
        log_student, log_teacher = ((logits / _TEMPERATURE).log_softmax(1) for logits in (student, teacher))
        divergence = F.kl_div(log_student, log_teacher, reduction='none', log_target=True).sum(1)
        return _TEMPERATURE**2 * (divergence * class_balance(teacher.softmax(1))).mean()
    if short_name(name) in BINARY_LOGITS:
        entropy = F.binary_cross_entropy_with_logits(teacher, teacher.sigmoid())
        return F.binary_cross_entropy_with_logits(student, teacher.sigmoid()) - entropy
    return F.smooth_l1_loss(student, teacher)


def _feature_loss(student: Tensor, teacher: Tensor) -> Tensor:
    variance = teacher.transpose(0, 1).flatten(1).var(1, unbiased=False)
    return ((student - teacher).movedim(1, -1) / floored_std(variance)).square().mean()


def loss_with_teacher(
    student: Any, teacher: Any, channels: Mapping[str, Sequence[int]], images: Tensor, samples: list
) -> dict[str, Any]:
    """Returns the student's losses on the labels, and its distances from the teacher's features and outputs.

    `channels` holds the teacher's channels that each narrower layer kept. A detector's heads are compared on the boxes
    that the student sampled.
    """
    for module in student.modules():  # the teacher has no dropout either
        if isinstance(module, nn.Dropout2d):
            module.eval()
    outputs = output_layers(student)
    features = [name for name in head_layers(student) if any(part in name for part in _FEATURE_LAYERS)]
    recording_boxes = recording(student, roi_extractors(student), lambda inputs, output: inputs[1])
    with recording_boxes as boxes, recording(student, features + outputs) as student_records:
        losses = type(student).loss(student, images, samples)
    with recording(teacher, features + outputs) as teacher_records, torch.no_grad():
        run_heads(teacher, teacher.backbone(images), boxes)

    def distance(name: str) -> Any:
        kept = channels.get(name, slice(None))
        pairs = [
            (x.float(), y[:, kept].float()) for x, y in zip(student_records[name], teacher_records[name]) if len(y)
        ]
        each = [_output_loss(name, *pair) if name in outputs else _feature_loss(*pair) for pair in pairs]
        return sum(each, images.new_zeros(())) / max(1, len(each))

    with torch.autocast(images.device.type, enabled=False):
        losses['loss_teacher_outputs'] = sum(map(distance, outputs))
        if features:
            losses['loss_teacher_features'] = _FEATURE_WEIGHT * sum(map(distance, features)) / len(features)
    return losses
