"""Frozen methods for mmdet's FPN, RPN and RoI extractor, which spare their largest temporary tensors."""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor

from ...ops import choices
from ...ops.cpu import heads
from . import modules
from .layers import makes_new_map
from .modules import PART, ROI_ALIGN, Methods, is_toolbox_module, kernels_predict

IN_PLACE = 'FPN in place'


def _neck_forward(neck: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Adds each coarser map to the 2x2 blocks of the next, without enlarging it first."""
    halves = all(x.shape[2:] == (2 * y.shape[2], 2 * y.shape[3]) for x, y in zip(inputs, inputs[1:]))
    if not (halves and len(inputs) == len(neck.lateral_convs) and kernels_predict(inputs[0])):
        return type(neck).forward(neck, inputs)
    choices.note(PART, IN_PLACE, {})
    laterals = [conv(x) for conv, x in zip(neck.lateral_convs, inputs)]
    for finer, coarser in zip(laterals[-2::-1], laterals[::-1]):
        finer.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).add_(coarser[:, :, :, None, :, None])
    outs = [conv(x) for conv, x in zip(neck.fpn_convs, laterals)]
    while len(outs) < neck.num_outs:
        outs.append(outs[-1][:, :, ::2, ::2].clone(memory_format=torch.channels_last))
    return tuple(outs)


def _rpn_level(head: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if not kernels_predict(x):
        return type(head).forward_single(head, x)
    hidden = head.rpn_conv(x).relu_()
    return head.rpn_cls(hidden), head.rpn_reg(hidden)


def _extractor_forward(
    extractor: Any, layout: torch.memory_format, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: Any = None
) -> Tensor:
    layers = list(extractor.roi_layers)[: len(feats)]
    are_alike = len(layers) == len(feats) and len({(each.output_size, each.sampling_ratio) for each in layers}) == 1
    is_usual = are_alike and roi_scale_factor is None and not torch.is_grad_enabled()
    if not (is_usual and modules.are_ordered(rois) and all(map(modules.kernel_can_align, layers, feats))):
        return type(extractor).forward(extractor, feats, rois, roi_scale_factor)
    choices.note(PART, ROI_ALIGN, {})
    levels = extractor.map_roi_levels(rois, len(feats))
    boxes = modules.in_map_pixels(rois, rois.new_tensor([each.spatial_scale for each in layers])[levels, None])
    pixels, in_planes = [x.permute(0, 2, 3, 1) for x in feats], layout == torch.contiguous_format
    return heads.roi_align_levels(pixels, boxes, levels, layers[0].output_size, layers[0].sampling_ratio, in_planes)


def frozen_methods(module: Any, layout: torch.memory_format) -> Methods:
    """Returns faster methods if the module is one of these, unedited and of the usual kind."""
    if is_toolbox_module(module, 'SingleRoIExtractor'):
        is_usual = all(is_toolbox_module(layer, 'RoIAlign') for layer in module.roi_layers)
        return dict(forward=partial(_extractor_forward, module, layout)) if is_usual else {}
    if layout != torch.channels_last:  # then a hook or an unknown module may keep a map that these write to
        return {}
    if is_toolbox_module(module, 'FPN') and not module.add_extra_convs and module.upsample_cfg == dict(mode='nearest'):
        return dict(forward=partial(_neck_forward, module)) if all(map(makes_new_map, module.lateral_convs)) else {}
    is_usual_rpn = is_toolbox_module(module, 'RPNHead') and makes_new_map(module.rpn_conv)
    return dict(forward_single=partial(_rpn_level, module)) if is_usual_rpn else {}
