"""The kernels' self-test for a whole model."""

from __future__ import annotations

import torch
from torch import nn

from .. import fusion
from ..ops.triton import self_test
from ..ops.triton.probes import Probe
from .gvt import GVT


def automatic_networks(model: nn.Module) -> list[GVT]:
    """Returns each GVT in `model` whose backend is 'auto'. Only those wait for the self-test."""
    return [module for module in model.modules() if isinstance(module, GVT) and module.backend == 'auto']


def probes_of_model(model: nn.Module, dtype: torch.dtype, training: bool) -> list[Probe]:
    """Returns the probes that `model` needs under autocast to `dtype`. It may be on any device, even the meta one."""
    return fusion.probes_of(automatic_networks(model), dtype, training)


def self_test_ahead(model: nn.Module, device: torch.device, dtype: torch.dtype, training: bool) -> None:
    """Runs all of a model's probes at once. Call it before the model is moved to `device`.

    The self-test starts processes, which a GPU in exclusive-process mode admits only while no other process holds it.
    """
    if device.type == 'cuda':
        index = torch.cuda.current_device() if device.index is None else device.index
        self_test.run_supported(probes_of_model(model, dtype, training), index)
