"""Wraps a classifier or a segmentor as a plain function of normalised images, for export."""

from __future__ import annotations

from typing import Sequence

import torch.nn.functional as F
from mmengine.model import BaseModel
from torch import Tensor, nn

from ...ops.pooling import averaging_matrix


class _MatrixPool(nn.Module):
    """Computes adaptive average pooling, which ONNX lacks, as two matrix products."""

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        self.size = (size, size) if isinstance(size, int) else size

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (averaging_matrix(length, cells, x) for length, cells in zip(x.shape[2:], self.size))
        return rows @ x @ columns.t()


class Logits(nn.Module):
    """Returns a tuple of one tensor: a classifier's (B, classes) logits, or a segmentor's (B, classes, H, W)."""

    def __init__(self, model: BaseModel) -> None:
        super().__init__()
        self.model = model
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.AdaptiveAvgPool2d) and child.output_size not in (1, (1, 1)):
                    setattr(parent, name, _MatrixPool(child.output_size))  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> tuple[Tensor]:
        logits = self.model(images, mode='tensor')
        if logits.dim() == 4:
            logits = F.interpolate(logits, images.shape[2:], mode='bilinear', align_corners=self.model.align_corners)
        return (logits,)
