"""A frozen FCNMaskHead of mmdet: its last two layers in one pass, and its masks pasted by a kernel."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import choices
from ...ops.cpu import heads
from ...ops.cpu.maps import empty
from .. import compat
from .layers import POINTWISE, product
from .modules import PART, Methods, form_of, is_plain_convolution, is_toolbox_module, is_unedited, kernels_predict

LOGITS, PASTED = 'cpu mask logits', 'cpu pasted masks'
_UPSAMPLING = (2, 2), (2, 2), (0, 0), (0, 0), (1, 1), 1  # which turns each pixel into its own 2x2 block
_VALUES_AT_ONCE = 1 << 21  # of the upsampled maps, so that they stay in the cache


def _forward(head: Any, x: Tensor) -> Tensor:
    """Computes the logits of each 2x2 block where the upsampling leaves it, and only then interleaves them."""
    upsample, last = head.upsample, head.conv_logits
    if not len(x) or not kernels_predict(x, upsample.weight, last.weight):
        return type(head).forward(head, x)
    choices.note(PART, LOGITS, {})
    for conv in head.convs:
        x = conv(x)
    count, _, height, width = x.shape
    weight = upsample.weight.permute(2, 3, 1, 0).flatten(0, 2)
    bias = None if upsample.bias is None else upsample.bias.repeat(4)
    out = empty(count, height, 2, width, 2, len(last.weight))
    at_once = max(1, _VALUES_AT_ONCE // (height * width * len(weight)))
    for some, target in zip(x.permute(0, 2, 3, 1).split(at_once), out.split(at_once)):
        blocks = product(some, weight, bias).relu_().unflatten(3, (2, 2, -1))
        target.copy_(product(blocks, last.weight.flatten(1), last.bias).transpose(2, 3))
    return out.view(count, 2 * height, 2 * width, -1).permute(0, 3, 1, 2)


def _paste(
    head: Any,
    mask_preds: Tensor,
    bboxes: Tensor,
    labels: Tensor,
    img_meta: dict,
    rcnn_test_cfg: Any,
    rescale: bool = False,
    activate_map: bool = False,
) -> Tensor:
    """Stands in for `_predict_by_feat_single`. Like that, it also scales `bboxes` to the original image, in place."""
    boxes, threshold = bboxes / bboxes.new_tensor(img_meta['scale_factor']).repeat(2), rcnn_test_cfg.mask_thr_binary
    is_usual = rescale and threshold >= 0 and kernels_predict(boxes, boxes) and heads.have_area(boxes)
    if not is_usual:
        arguments = mask_preds, bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map
        return compat.paste_as_mmdet_does(head, *arguments)
    choices.note(PART, PASTED, {})
    own = torch.as_tensor(mask_preds)[torch.arange(len(boxes)), 0 if head.class_agnostic else labels].float()
    bboxes.copy_(boxes)
    return heads.paste_masks(own if activate_map else own.sigmoid(), boxes, img_meta['ori_shape'][:2], threshold)


def _has_usual_end(head: Any) -> bool:
    from mmcv.cnn import ConvTranspose2d

    upsamples = head.upsample_method == 'deconv' and is_unedited(head.upsample, nn.ConvTranspose2d, ConvTranspose2d)
    is_plain = upsamples and is_unedited(head.relu, nn.ReLU) and is_plain_convolution(head.conv_logits)
    return is_plain and (form_of(head.upsample), form_of(head.conv_logits)) == (_UPSAMPLING, POINTWISE)


def frozen_methods(module: Any, layout: torch.memory_format) -> Methods:
    """Returns faster methods if the module is an unedited FCNMaskHead."""
    if not is_toolbox_module(module, 'FCNMaskHead'):
        return {}
    methods: Methods = dict(_predict_by_feat_single=partial(_paste, module))
    if layout == torch.channels_last and _has_usual_end(module):
        methods['forward'] = partial(_forward, module)
    return methods
