"""Helpers that run layers on many crops, and set their weights."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Callable, Iterator

import torch
from torch import Tensor, nn

from ...layers import GroupedLinear, GroupedNorm
from ..regression import EPS, Affine, rows

_VALUES_AT_ONCE = 1 << 20


def in_batches(run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Returns `run(x)`, computed a few crops at a time."""
    return torch.cat([run(part) for part in x.split(max(1, _VALUES_AT_ONCE // x[0].numel()))])


def set_group(layer: GroupedLinear, group: int, fitted: Affine) -> None:
    """Sets one group's weights, and its bias if the layer has one."""
    layer.weight.view(layer.groups, layer.out_features, -1)[group] = fitted.weight
    if layer.bias is not None:
        layer.bias.view(layer.groups, -1)[group] = fitted.bias


@contextmanager
def bypassed(owner: nn.Module, path: str) -> Iterator[None]:
    """Replaces the submodule at `path` with the identity while the context lasts."""
    parent_path, _, name = path.rpartition('.')
    parent = owner.get_submodule(parent_path)
    layer = getattr(parent, name)
    setattr(parent, name, nn.Identity())
    try:
        yield
    finally:
        setattr(parent, name, layer)


def center_norm(norm: nn.Module, x: Tensor) -> Tensor:
    """Sets a block's norm to centre the tokens `x`, (B, H, W, groups, width), and returns its output.

    An optimiser's first steps move a layer's output less when its inputs have no common offset.
    """
    for layer in norm.modules():
        if isinstance(layer, nn.BatchNorm2d) and layer.running_var is not None and layer.running_mean is not None:
            layer.running_var[:], layer.running_mean[:] = torch.var_mean(rows(x.flatten(3)), 0)
    out = norm(x)
    if isinstance(norm, GroupedNorm) and norm.bias is not None:
        mean = rows(out.flatten(3)).mean(0)
        norm.bias.sub_(mean)
        out -= mean.view(x.shape[3:])
    return out


def standardize_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    """Sets an output norm to give each channel of the tokens `x` mean 0 and variance 1, and returns its output."""
    deviation, mean = torch.std_mean(rows(torch.nn.functional.layer_norm(x, x.shape[-1:], eps=norm.eps)), 0)
    norm.weight[:] = 1 / (deviation + 0.1 * deviation.mean() + EPS)
    norm.bias[:] = -mean * norm.weight
    return nn.LayerNorm.forward(norm, x)
