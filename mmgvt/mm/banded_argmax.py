"""A segmentor's labels at an image's full size, without its logits at that size."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_VALUES_AT_ONCE = 1 << 23


def resized_argmax(logits: Tensor, size: tuple[int, int], align_corners: bool) -> Tensor:
    """The (1, H, W) argmax of (classes, h, w) logits that are resized bilinearly, a band of rows at a time."""
    rows = torch.arange(logits.shape[1], dtype=torch.float64, device=logits.device)[None, None]
    places = F.interpolate(rows, size[0], mode='linear', align_corners=align_corners)[0, 0]
    labels = torch.empty(size, dtype=torch.long, device=logits.device)
    at_once, by_row = max(1, _VALUES_AT_ONCE // (len(logits) * size[1])), logits.float().permute(1, 2, 0).contiguous()
    for band, place in zip(labels.split(at_once), places.split(at_once)):
        above, below = by_row[place.floor().long()], by_row[place.ceil().long().clamp(max=len(by_row) - 1)]
        between = above.lerp(below, place.frac().float()[:, None, None]).permute(2, 0, 1)[None]
        band[:] = F.interpolate(between, band.shape, mode='bilinear', align_corners=align_corners)[0].argmax(0)
    return labels[None]
