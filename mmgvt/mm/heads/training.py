"""Trains a neck's and heads' 3x3 convolutions by Winograd's method, and RoIAlign by a kernel. No weight is kept."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import choices
from ...ops.cpu import heads
from ...utils.patching import replace_methods
from . import modules
from .modules import PART, WINOGRAD, Methods

_MIN_PIXELS = 1024  # with fewer, transforming the filters costs more than it saves


def _conv_forward(conv: nn.Conv2d, layout: torch.memory_format, x: Tensor) -> Tensor:
    if x.dim() != 4 or not modules.kernels_support(x, conv.weight):
        return type(conv).forward(conv, x)
    if not modules.suits_winograd(conv, x, _MIN_PIXELS):
        return type(conv).forward(conv, x.contiguous(memory_format=layout))
    choices.note(PART, WINOGRAD, {})
    out = heads.convolve_3x3(x.float().permute(0, 2, 3, 1), conv.weight, conv.bias)
    return out.permute(0, 3, 1, 2).contiguous(memory_format=layout)


def _convolution_methods(module: Any, layout: torch.memory_format) -> Methods:
    return dict(forward=partial(_conv_forward, module, layout)) if modules.is_plain_convolution(module) else {}


def speed_up_training(model: nn.Module) -> ExitStack:
    """Speeds up the convolutions and RoIAlign of the neck and heads, until the returned context is closed."""
    undo = ExitStack()
    for module, methods in modules.choose_methods(model, _convolution_methods, modules.roi_align_methods).items():
        undo.enter_context(replace_methods(module, methods))
    return undo
