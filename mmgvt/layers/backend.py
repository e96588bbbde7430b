"""How the backend's name reaches the layers, which only pass it on to their operators."""

from __future__ import annotations

from torch import nn


class HasBackend:
    """A mixin for modules that pass `self.backend` on. One added to a built model is eager until `set_backend`."""

    backend = 'torch'


def set_backend(model: nn.Module, backend: str) -> None:
    """Sets the backend of every module in `model` that has one."""
    for module in model.modules():
        if isinstance(module, HasBackend):
            module.backend = backend
