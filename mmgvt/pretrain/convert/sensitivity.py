"""Measures how much a trained model's outputs depend on each direction of its backbone, and each channel of its heads.

The measure is the Fisher information: the second moment of the gradient, for labels drawn from the model's own
predictions. So it needs no labels.
"""

from __future__ import annotations

from typing import Any, Iterable, List, NamedTuple, cast

import torch
from torch import Tensor

from ...network import GVT
from ...network.stage import Stage
from ..regression import EPS, rows
from .heads import (
    BINARY_LOGITS,
    CLASS_LOGITS,
    best_proposals,
    head_layers,
    output_layers,
    recording,
    run_heads,
    short_name,
)
from .losses import class_balance

_TOKENS = 2048  # of the last stage, on which it is measured


class Sensitivity(NamedTuple):
    stages: list[Tensor]  # for each stage of the backbone, a (channels, channels) matrix of trace 1
    channels: dict[str, Tensor]  # for each layer of the neck and heads, the importance of each output channel


def _random_gradient(name: str, output: Tensor) -> Tensor:
    """Returns a gradient for a head's output, whose variance is the output's Fisher information."""
    noise = torch.randn_like(output)
    if short_name(name) in CLASS_LOGITS:
        probabilities = output.softmax(1)
        noise = noise * probabilities.sqrt()
        return (noise - probabilities * noise.sum(1, keepdim=True)) * class_balance(probabilities)[:, None]
    if short_name(name) in BINARY_LOGITS:
        return noise * (output.sigmoid() * (-output).sigmoid()).sqrt()
    return noise * (short_name(name) == 'fc_reg')  # the box head corrects the RPN's errors


def _residual_streams(backbone: GVT, images: Tensor) -> list[list[Any]]:
    """Returns each stage's tokens before and after every block."""
    x, states = backbone.tokenize(images).requires_grad_(), []
    for stage in cast(List[Stage], backbone.stages):
        states.append([stage.downsample(x)])
        for block in stage.blocks:
            states[-1].append(block(states[-1][-1]))
        x = states[-1][-1]
    return states


def measure_sensitivity(
    teacher: Any, backbone: GVT, out_indices: Iterable[int], batches: Iterable[dict[str, Any]]
) -> Sensitivity:
    """Returns the sensitivity of `teacher`'s outputs, with `backbone` in place of its own, over normalised batches."""
    stages: list[Any] = [0.0] * len(backbone.stages)
    channels: dict[str, Any] = dict.fromkeys(head_layers(teacher), 0.0)
    tokens = 0
    for batch in batches:
        states = _residual_streams(backbone, batch['inputs'])
        maps = [getattr(backbone, f'norm{index}')(states[index][-1]) for index in out_indices]
        with torch.no_grad():
            boxes = best_proposals(teacher, maps, batch['data_samples'])
        with recording(teacher, channels) as outputs:
            run_heads(teacher, maps, boxes)
        loss: Any = 0.0
        for name in output_layers(teacher):
            gradients = [_random_gradient(name, output.detach()) for output in outputs[name]]
            size = torch.cat([gradient.flatten() for gradient in gradients]).norm() + EPS  # so each head counts alike
            loss += sum((output * gradient).sum() for output, gradient in zip(outputs[name], gradients)) / size
        for x in (x for group in (*states, *outputs.values()) for x in group):
            x.retain_grad()
        loss.backward()
        with torch.no_grad():
            for index, group in enumerate(states):
                for state in group:
                    gradient = rows(state.grad * state.std(3, keepdim=True))  # by the normalised token
                    stages[index] += gradient.T @ gradient
            for name, calls in outputs.items():
                for effect in (output * output.grad for output in calls if output.grad is not None):
                    channels[name] += rows(effect.movedim(1, -1)).square().sum(0)
        tokens += states[-1][-1].shape[:3].numel()
        if tokens >= _TOKENS:
            break
    return Sensitivity([matrix / (matrix.trace() + EPS) for matrix in stages], channels)
