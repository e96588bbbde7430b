"""What the OpenMMLab toolboxes need in order to run on pretended GPUs."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Iterator
from unittest import mock

import torch
from torch import Tensor


@contextmanager
def on_cuda() -> Iterator[None]:
    """Makes 'cuda' the device of mmengine, if that is installed. It chose one when it was imported."""
    if not find_spec('mmengine'):
        yield
        return
    from mmengine.dist.utils import cast_data_device

    def cast(data: object, device: torch.device, out: object = None) -> object:
        """The original wants `data` and `out` to be of one class, which a pretended tensor and a CPU tensor are not."""
        if isinstance(data, Tensor) and isinstance(out, Tensor):
            return out.copy_(data.to(device))
        return cast_data_device(data, device, out)

    with ExitStack() as patches:
        patches.enter_context(mock.patch('mmengine.device.utils.DEVICE', 'cuda'))
        for module in 'mmengine.dist.utils', 'mmengine.dist.dist':
            patches.enter_context(mock.patch(f'{module}.cast_data_device', cast))
        yield
