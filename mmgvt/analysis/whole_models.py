"""Builds Mask R-CNN and UperNet with random weights, for `mmgvt benchmark` to time from pixels to a prediction."""

from __future__ import annotations

from typing import Any

import torch

from ..mm.config import load_config
from ..mm.inference.amp import autocast_to, fastest_dtype
from ..mm.inference.fast_heads import fast_heads, uses_cpu_kernels
from ..mm.inference.guards import keep_boxes_in_float32
from ..mm.model import build_model
from .speed import Step

CONFIGS = {'mask-rcnn': 'mask-rcnn_gvt-nat-t_fpn_1x_coco', 'upernet': 'upernet_gvt-nat-t_8xb2-160k_ade20k-512x512'}
BACKBONES: dict[str, dict[str, Any]] = {
    'gvt': dict(type='GVTBackbone'),
    'gvt-torch': dict(type='GVTBackbone', backend='torch'),
    'swin-tiny': dict(type='GVTBackbone', arch='swin-tiny'),
    'mmdet-swin': dict(type='SwinTransformer'),  # for UperNet, mmseg's
}
_SWIN_CHANNELS = [96, 192, 384, 768]
_CONFIDENT_LOGIT = 5.0


def make_step(kind: str, backbone: str, images: torch.Tensor, dtype: torch.dtype) -> Step:
    """Returns a function that predicts once. The detector is made sure of one class, to give 100 objects and masks."""
    cfg = load_config(CONFIGS[kind])
    cfg.model.backbone = BACKBONES[backbone]
    if 'swin' in backbone and 'neck' in cfg.model:
        cfg.model.neck.in_channels = _SWIN_CHANNELS
    elif 'swin' in backbone:
        cfg.model.decode_head.in_channels, cfg.model.auxiliary_head.in_channels = _SWIN_CHANNELS, _SWIN_CHANNELS[2]
    model, size = build_model(cfg).to(images.device), tuple(images.shape[2:])
    if 'roi_head' in cfg.model:
        from mmdet.structures import DetDataSample as Sample

        model.roi_head.bbox_head.fc_cls.bias.data[0] = _CONFIDENT_LOGIT
        keep_boxes_in_float32(model)
    else:
        from mmseg.structures import SegDataSample as Sample
    pixels = list((images * 64 + 128).clamp(0, 255).byte())
    if uses_cpu_kernels(model):  # as `Predictor` would; a peer is timed in the type that was asked for
        dtype = fastest_dtype(model, dtype, training=False)

    @torch.no_grad()
    def step() -> object:
        samples = [Sample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1, 1))) for _ in pixels]
        with fast_heads(model), autocast_to(model, dtype):
            return model.test_step(dict(inputs=pixels, data_samples=samples))

    return step
