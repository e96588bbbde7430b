"""A frozen `forward` for mmseg's UPerHead, which never enlarges a map in order to convolve it."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ...ops.cpu import resize
from .layers import FrozenConvModule, makes_new_map
from .modules import Methods, is_toolbox_module, kernels_predict


class _FrozenHead:
    def __init__(self, head: Any) -> None:
        self.head = head
        self.pyramid = FrozenConvModule(head.bottleneck, torch.channels_last)
        self.fusion = FrozenConvModule(head.fpn_bottleneck, torch.channels_last)

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        head, align_corners = self.head, self.head.align_corners
        if not all(map(kernels_predict, inputs)):
            return type(head).forward(head, inputs)
        *finer, coarsest = (inputs[index] for index in head.in_index)
        pooled = [pool(coarsest) for pool in head.psp_modules]
        above = self.pyramid.of_parts([coarsest, *pooled], head.psp_modules.align_corners)
        levels = [above]
        for x, lateral, output in list(zip(finer, head.lateral_convs, head.fpn_convs))[::-1]:
            summed = lateral(x).float().permute(0, 2, 3, 1).contiguous()
            resize.add_resized(above.float().permute(0, 2, 3, 1), summed, align_corners)
            above = summed.permute(0, 3, 1, 2)
            levels.insert(0, output(above))
        return head.cls_seg(self.fusion.of_parts(levels, align_corners))


def frozen_methods(module: Any, layout: torch.memory_format) -> Methods:
    """Returns a frozen `forward` if the module is an unedited UPerHead, in a model that takes channels-last maps."""
    if layout != torch.channels_last or not is_toolbox_module(module, 'UPerHead'):
        return {}
    is_usual = is_toolbox_module(module.psp_modules, 'PPM') and all(map(makes_new_map, module.lateral_convs))
    can_freeze = all(map(FrozenConvModule.can_freeze, (module.bottleneck, module.fpn_bottleneck)))
    return dict(forward=_FrozenHead(module)) if is_usual and can_freeze else {}
