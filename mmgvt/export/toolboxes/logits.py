"""Exports a classifier or a segmentor as a function of normalised images, and compares it with the toolbox's."""

from __future__ import annotations

import copy
import math
from functools import partial
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch
import torch.nn.functional as F
from mmengine.config import Config
from onnx import ModelProto
from torch import Tensor, nn

from ...mm.config_nodes import preprocessor_of, type_name
from ...ops.pooling import averaging_matrix
from ..dense import Comparison, record_dense, save_if_equal
from ..windows import record_sliding
from .settings import image_steps, refuse, require, require_plain_preprocessor

_OVERHANG = (17, 9)  # by which an image exceeds a sliding window, in the comparison that has several


class _MatrixPool(nn.Module):
    """Computes adaptive average pooling, which ONNX lacks, as two matrix products."""

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        self.size = (size, size) if isinstance(size, int) else size

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (averaging_matrix(length, cells, x) for length, cells in zip(x.shape[2:], self.size))
        return rows @ x @ columns.t()


class _Logits(nn.Module):
    """Returns a tuple of one tensor: a classifier's (B, classes) logits, or a segmentor's (B, classes, H, W)."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)  # the original stays as it is, for the comparison
        for parent in list(self.model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.AdaptiveAvgPool2d) and child.output_size not in (1, (1, 1)):
                    setattr(parent, name, _MatrixPool(child.output_size))  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> tuple[Tensor]:
        logits = self.model(images, mode='tensor')
        if logits.dim() == 4:
            logits = F.interpolate(logits, images.shape[2:], mode='bilinear', align_corners=self.model.align_corners)
            logits = _for_each_class(self.model, logits)
        return (logits,)


def _for_each_class(segmentor: Any, logits: Tensor) -> Tensor:
    """Gives a binary head's one logit a second one, its threshold's, so that the larger of the two is the class."""
    if segmentor.out_channels > 1:
        return logits
    threshold = segmentor.decode_head.threshold
    return torch.cat([torch.full_like(logits, math.log(threshold / (1 - threshold))), logits], 1)


def _toolbox_logits(model: Any, images: Tensor) -> tuple[Tensor]:
    """Returns the logits from which the toolbox itself predicts."""
    if not hasattr(model, 'decode_head'):
        return (model(images, mode='tensor'),)
    size = images.shape[2:]
    return (_for_each_class(model, model.inference(images, [dict(ori_shape=size, img_shape=size)] * len(images))),)


def _require_supported(cfg: Config, model: Any) -> None:
    require_plain_preprocessor(cfg)
    require('data_preprocessor.test_cfg', preprocessor_of(cfg).get('test_cfg') or None, [None])
    require('data_preprocessor.pad_size_divisor', preprocessor_of(cfg).get('pad_size_divisor', 1), [1])
    for step in image_steps(cfg):  # the metadata tells the caller how to resize and crop, and nothing else
        if not ('scale' in step or 'Resize' in type_name(step) or 'Crop' in type_name(step)):
            raise refuse('a step of the test pipeline that has type', type_name(step))
    if hasattr(model, 'decode_head'):
        predict = getattr(model.decode_head, 'predict', None)
        if getattr(predict, '__qualname__', '') != 'BaseDecodeHead.predict':
            raise refuse('model.decode_head.type', type_name(cfg.model.decode_head) or type_name(cfg.model))


def sliding_windows(model: Any) -> dict[str, list[int]] | None:
    """Returns the `crop_size` and `stride` of a segmentor that predicts in sliding windows, or else None."""
    settings = getattr(model, 'test_cfg', None) or {}
    return {key: list(settings[key]) for key in ('crop_size', 'stride')} if settings.get('mode') == 'slide' else None


def record_logits(model: Any, channels: int) -> ModelProto:
    """Returns the graph of a model that sees an image whole, without verifying it."""
    return record_dense(_Logits(model).eval(), channels, ['logits'])


def export_logits(
    cfg: Config, model: Any, channels: int, path: Path, size: tuple[int, int], metadata: Mapping[str, str]
) -> list[Comparison]:
    """Writes the model if its logits on noise are the toolbox's, and returns the comparisons."""
    _require_supported(cfg, model)
    sizes = [size]
    if windows := sliding_windows(model):
        recorded = record_sliding(_Logits(model).eval(), channels, *windows.values())
        sizes.append((windows['crop_size'][0] + _OVERHANG[0], windows['crop_size'][1] + _OVERHANG[1]))
    else:
        recorded = record_logits(model, channels)
    return save_if_equal(recorded, partial(_toolbox_logits, model), path, channels, sizes, metadata)
