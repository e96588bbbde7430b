"""Counts parameters and multiply-accumulates (MACs) from shapes, so that every backend gives the same figure."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..blocks import GroupedBlock
from ..blocks.caformer import StarReLU
from ..layers import GroupedLinear, GroupedNorm
from ..network import GVT

IMAGENET_CLASSES, IMAGENET_SIZE = 1000, (224, 224)
NOT_COUNTED = 'norms, activations, softmax, biases and scales, pooling, resampling, RoIAlign and NMS'
_ELEMENTWISE = (nn.LayerNorm, nn.GroupNorm, _BatchNorm, GroupedNorm, GroupedBlock, StarReLU)


class Cost(NamedTuple):
    """Holds a model's number of parameters, and the MACs of one call."""

    parameters: int
    macs: int
    unknown: tuple[str, ...]  # classes of layers that have weights but no formula here


def _macs(module: nn.Module, inputs: tuple[Tensor, ...], out: Tensor) -> int | None:
    extra_macs = getattr(module, 'extra_macs', None)
    if extra_macs:  # the products that a module computes itself, beside its children's
        return extra_macs(inputs[0])
    if isinstance(module, (GroupedLinear, nn.Linear, nn.Conv2d)):
        return out.numel() * module.weight.shape[1:].numel()
    if isinstance(module, nn.ConvTranspose2d):
        return inputs[0].numel() * module.weight.shape[1:].numel()
    return None


def count(model: nn.Module, run: Callable[[], object]) -> Cost:
    """Counts the parameters of `model`, and the MACs of its layers while `run` calls it."""
    total, unknown = 0, set()

    def add(module: nn.Module, inputs: tuple[Tensor, ...], out: Tensor) -> None:
        nonlocal total
        macs = _macs(module, inputs, out)
        total += macs or 0
        if macs is None and list(module.parameters(recurse=False)) and not isinstance(module, _ELEMENTWISE):
            unknown.add(type(module).__name__)

    with torch.no_grad(), ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(add))
        run()
    return Cost(sum(parameter.numel() for parameter in model.parameters()), total, tuple(sorted(unknown)))


def classifier_cost(size: tuple[int, int] = IMAGENET_SIZE, **backbone: Any) -> Cost:
    """Counts `GVT(**backbone)` with a 1000-class head on one image, without computing or allocating anything."""
    with torch.device('meta'):
        network = GVT(**backbone, out_indices=(3,)).eval()
        head = nn.Linear(network.out_channels[0], IMAGENET_CLASSES)
        images = torch.empty(1, network.in_channels, *size)
    return count(nn.ModuleList([network, head]), lambda: head(network(images)[0].mean((2, 3))))
