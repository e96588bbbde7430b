"""Freezes a toolbox's model for prediction."""

from __future__ import annotations

from contextlib import ExitStack

from torch import nn

from ...network.frozen import freeze_networks
from . import boxes, layers, masks, modules, upernet
from .logits import speed_up_logits
from .plan import Plan


def freeze(model: nn.Module) -> ExitStack:
    """Freezes the model in place, until the returned context is closed."""
    choosers = layers.frozen_methods, boxes.frozen_methods, masks.frozen_methods, upernet.frozen_methods
    undo = Plan(model, [*choosers, modules.roi_align_methods]).apply()
    undo.enter_context(speed_up_logits(model))
    undo.enter_context(freeze_networks(model))
    return undo
