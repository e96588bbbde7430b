"""Freezing the networks in a model, so that they plan their kernels' calls once for each size of image."""

from __future__ import annotations

from contextlib import ExitStack

from torch import nn

from .stage import Stage


def freeze_networks(model: nn.Module) -> ExitStack:
    """Freezes every GVT in the model, until the returned context is closed."""
    undo = ExitStack()
    for stage in (module for module in model.modules() if isinstance(module, Stage)):
        stage.plans.set_frozen(True)
        undo.callback(stage.plans.set_frozen, False)
    return undo
