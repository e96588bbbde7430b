"""Builds Mask R-CNN and UperNet with random weights, for `mmgvt benchmark` to time whole predictions and steps."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Sequence

import numpy as np
import torch
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.structures import InstanceData, PixelData

from ..mm.config import load_config
from ..mm.config_nodes import pipeline_of, type_name
from ..mm.heads.frozen import freeze
from ..mm.heads.modules import uses_cpu_kernels
from ..mm.heads.training import speed_up_training
from ..mm.inference.amp import autocast_to, fastest_dtype
from ..mm.inference.guards import allow_batch_of_one, keep_boxes_in_float32
from ..mm.inference.pipeline import Inference
from ..mm.model import build_model
from . import runtimes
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
_OBJECTS = 7  # in a training image, as on average in COCO


def config_of(kind: str, backbone: str, size: tuple[int, int]) -> Config:
    """Returns the shipped config on one of `BACKBONES`, which predicts an image of `size` without resizing it."""
    cfg = load_config(CONFIGS[kind])
    cfg.model.backbone = BACKBONES[backbone]
    if 'swin' in backbone and 'neck' in cfg.model:
        cfg.model.neck.in_channels = _SWIN_CHANNELS
    elif 'swin' in backbone:
        cfg.model.decode_head.in_channels, cfg.model.auxiliary_head.in_channels = _SWIN_CHANNELS, _SWIN_CHANNELS[2]
    for step in pipeline_of(cfg.test_dataloader):
        if type_name(step) == 'Resize':
            step['scale'] = max(size), min(size)
    return cfg


def confident_model(cfg: Config) -> Any:
    """Builds the model. A detector is made sure of one class, to give 100 objects and masks."""
    model = build_model(cfg)
    if 'roi_head' in cfg.model:
        model.roi_head.bbox_head.fc_cls.bias.data[0] = _CONFIDENT_LOGIT
    return model


def save_confident_model(cfg: Config, path: Path, classes: Sequence[str] = ()) -> Path:
    """Saves `confident_model` as a checkpoint, whose classes are numbers by default, and returns `path`."""
    model = confident_model(cfg)
    count = (model.roi_head.bbox_head if 'roi_head' in cfg.model else model.decode_head).num_classes
    meta = dict(dataset_meta=dict(classes=tuple(classes or map(str, range(count)))))
    torch.save(dict(state_dict=model.state_dict(), meta=meta), path)
    return path


def _sample(model: Any, size: tuple[int, int], is_labelled: bool) -> Any:
    meta = dict(img_shape=size, ori_shape=size, scale_factor=(1, 1))
    if not hasattr(model, 'roi_head'):
        from mmseg.structures import SegDataSample

        labels = dict(gt_sem_seg=PixelData(data=torch.randint(150, (1, *size)))) if is_labelled else {}
        return SegDataSample(metainfo=meta, **labels)
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks

    if not is_labelled:
        return DetDataSample(metainfo=meta)
    corners, sides = (torch.rand(2, _OBJECTS, 2) * 0.4 + 0.1) * torch.tensor(size[::-1])
    objects = InstanceData(bboxes=torch.cat([corners, corners + sides], 1), labels=torch.arange(_OBJECTS))
    objects.masks = BitmapMasks(np.ones((_OBJECTS, *size), np.uint8), *size)
    return DetDataSample(metainfo=meta, gt_instances=objects)


def _pixels(images: torch.Tensor) -> torch.Tensor:
    return (images * 64 + 128).clamp(0, 255).byte()


def make_step(kind: str, backbone: str, images: torch.Tensor, dtype: torch.dtype, train: bool = False) -> Step:
    """Returns a function that predicts once with a frozen model, or takes a whole training step."""
    size = images.shape[2], images.shape[3]
    cfg, pixels = config_of(kind, backbone, size), list(_pixels(images))
    model = confident_model(cfg).to(images.device).train(train)
    keep_boxes_in_float32(model)
    if uses_cpu_kernels(model):  # as a run would; a peer is timed in the type that was asked for
        dtype = fastest_dtype(model, dtype, training=train)
    if train:
        allow_batch_of_one(model)
        optimizer = dict(type='AdamW', lr=1e-6, fused=True if torch.__version__ >= '2.4' else None)
        wrapper = build_optim_wrapper(model, dict(type='OptimWrapper', optimizer=optimizer))
    else:
        freeze(model)

    def step() -> object:
        batch = dict(inputs=pixels, data_samples=[_sample(model, size, train) for _ in pixels])
        with torch.set_grad_enabled(train), autocast_to(model, dtype):
            if not train:
                return model.test_step(batch)
            with speed_up_training(model):
                return model.train_step(batch, wrapper)

    return step


def make_runtime_step(kind: str, backbone: str, runtime: str, images: torch.Tensor, dtype: torch.dtype) -> Step:
    """Returns a function that runs the whole model's export on each image. A segmentor's ends at its logits."""
    from ..export.toolboxes import detector, logits  # which need onnx

    cfg = config_of(kind, backbone, (images.shape[2], images.shape[3]))
    if 'roi_head' not in cfg.model:
        graph = logits.record_logits(confident_model(cfg), images.shape[1])
        return runtimes.make_step(runtime, graph.SerializeToString(), images, dtype)
    with TemporaryDirectory() as folder:
        graph = detector.graph_of_detector(cfg, Inference(cfg, save_confident_model(cfg, Path(folder, 'model.pth'))))
    image = _pixels(images[0]).permute(1, 2, 0).contiguous()
    step = runtimes.make_step(runtime, graph.SerializeToString(), image, dtype, name='image')
    return lambda: [step() for _ in images]
