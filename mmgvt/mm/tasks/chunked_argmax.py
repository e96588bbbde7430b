"""Computes a segmentor's labels at an image's full size, without holding all of its logits at that size."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.structures import PixelData
from torch import Tensor

from ...utils.patching import replace_methods

_VALUES_AT_ONCE = 1 << 23
MAX_LOGITS = 1 << 26  # for fewer, mmseg's own postprocessing runs


def resized_argmax(logits: Tensor, size: tuple[int, int], align_corners: bool) -> Tensor:
    """Returns the (1, H, W) argmax of (classes, h, w) logits that are resized bilinearly, a band of rows at a time."""
    rows = torch.arange(logits.shape[1], dtype=torch.float64, device=logits.device)[None, None]
    source_rows = F.interpolate(rows, size[0], mode='linear', align_corners=align_corners)[0, 0]
    labels = torch.empty(size, dtype=torch.long, device=logits.device)
    at_once, by_row = max(1, _VALUES_AT_ONCE // (len(logits) * size[1])), logits.float().permute(1, 2, 0).contiguous()
    for band, band_rows in zip(labels.split(at_once), source_rows.split(at_once)):
        above, below = by_row[band_rows.floor().long()], by_row[band_rows.ceil().long().clamp(max=len(by_row) - 1)]
        between = above.lerp(below, band_rows.frac().float()[:, None, None]).permute(2, 0, 1)[None]
        band[:] = F.interpolate(between, band.shape, mode='bilinear', align_corners=align_corners)[0].argmax(0)
    return labels[None]


@contextmanager
def chunked_argmax(model: BaseModel) -> Iterator[None]:
    """Within the block, a large image's `seg_logits` stay at the size that the model saw."""
    original = getattr(model, 'postprocess_result', None)
    if original is None:
        yield
        return

    def postprocess_result(logits: Tensor, samples: list | None = None) -> list:
        sizes, classes = [tuple(sample.ori_shape[:2]) for sample in samples or ()], logits.shape[1]
        if not samples or classes == 1 or all(classes * height * width <= MAX_LOGITS for height, width in sizes):
            return original(logits, samples)
        for sample in samples:
            left, right, top, bottom = sample.get('img_padding_size', sample.get('padding_size', (0, 0, 0, 0)))
            sample.set_metainfo(dict(ori_shape=(logits.shape[2] - top - bottom, logits.shape[3] - left - right)))
        for sample, size in zip(original(logits, samples), sizes):
            sample.set_metainfo(dict(ori_shape=size))
            sample.pred_sem_seg = PixelData(data=resized_argmax(sample.seg_logits.data, size, model.align_corners))
        return samples

    with replace_methods(model, dict(postprocess_result=postprocess_result)):
        yield
