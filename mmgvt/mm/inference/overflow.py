"""Repeats in float32 a prediction that overflows float16, as weights trained in another precision can.

The toolboxes would turn such logits into class 0, or into no detections, and score that with no warning.
"""

from __future__ import annotations

import logging
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator
from weakref import WeakSet

import torch
from mmengine.logging import print_log
from torch import Tensor, nn

from ...ops.torch_state import autocast_dtype
from ...ops.triton import self_test

# The toolboxes' names for a head's last layers. An overflow in any earlier layer reaches them as infinity or NaN.
_LAST_LAYERS = ('conv_seg', 'rpn_cls', 'rpn_reg', 'fc_cls', 'fc_reg', 'conv_logits', 'fc')
_WARNING = (
    'A prediction overflowed float16, so such batches are computed again in float32. That is slow: '
    '--amp-dtype bfloat16 or --no-amp avoids it.'
)

_warned_models: WeakSet[nn.Module] = WeakSet()


@contextmanager
def float32_after_overflow(model: nn.Module) -> Iterator[None]:
    """Within the block, a toolbox model on a GPU repeats in float32 each `predict` whose logits are not finite."""
    device, original_predict = next(model.parameters()).device, getattr(model, 'predict', None)
    if device.type != 'cuda' or original_predict is None or 'predict' in vars(model):
        yield
        return
    are_finite: list[Tensor] = []

    def check(layer: nn.Module, inputs: object, logits: Tensor) -> None:
        if logits.dtype == torch.float16:
            are_finite.append(logits.isfinite().all())

    def predict(*args: Any, **kwargs: Any) -> object:
        are_finite.clear()
        result = original_predict(*args, **kwargs)
        if autocast_dtype('cuda') != torch.float16 or not are_finite or torch.stack(are_finite).all():
            return result
        if model not in _warned_models:
            _warned_models.add(model)
            print_log(_WARNING, 'current', logging.WARNING)
        self_test.expect_float32(device)
        with torch.autocast('cuda', enabled=False):
            return original_predict(*args, **kwargs)

    with ExitStack() as undo:
        for name, layer in model.named_modules():
            if name.rpartition('.')[2] in _LAST_LAYERS and isinstance(layer, (nn.Conv2d, nn.Linear)):
                undo.callback(layer.register_forward_hook(check).remove)
        model.predict = predict  # type: ignore[assignment]
        undo.callback(delattr, model, 'predict')
        yield
