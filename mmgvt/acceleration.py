"""`mmgvt.accelerate`."""

from __future__ import annotations

import copy
from importlib.util import find_spec
from typing import TypeVar

import torch
from torch import nn

from .errors import InputError
from .network import GVT
from .network.frozen import freeze_networks

Model = TypeVar('Model', bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Returns a frozen copy of a GVT, or of a toolbox's model on one, that predicts faster on a CPU.

    The copy is in evaluation mode, and later changes to `model` do not reach it. Call it under `torch.no_grad()`, as
    the toolboxes' inference APIs do.
    """
    if not isinstance(model, nn.Module) or not any(isinstance(module, GVT) for module in model.modules()):
        raise InputError(f'accelerate takes a GVT or a model that holds one, and this is a {type(model).__name__}')
    with torch.inference_mode(False):  # so that the copy's tensors count their writes
        fast = copy.deepcopy(model).eval().requires_grad_(False)
    if find_spec('mmcv') and not isinstance(fast, GVT):
        from .mm.heads.frozen import freeze

        freeze(fast)
    else:
        freeze_networks(fast)
    return fast
