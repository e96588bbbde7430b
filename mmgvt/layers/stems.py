"""The layers around the stages: tokenizers (NCHW images to NHWC at stride 4), downsamplers and output norms."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import backends
from ..ops.cpu.output_norm import output_norm
from .grouped import pad_to_multiple


class TokenNorm(nn.LayerNorm):
    """Returns the parameters' precision, so that the shortcut stays in float32 under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


class OutputNorm(nn.LayerNorm):
    """NHWC to NCHW. The result is contiguous, because some of mmcv's operators read any tensor as if it were."""

    def __init__(self, channels: int, backend: str) -> None:
        super().__init__(channels)
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        if backends.infers_natively(self.backend, x, self.weight):
            return output_norm(x, self.weight, self.bias, self.eps)
        return super().forward(x).permute(0, 3, 1, 2).contiguous()


class ConvTokenizer(nn.Module):
    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.conv1: Any = nn.Conv2d(in_channels, channels // 2, 3, 2, 1)
        self.conv2 = nn.Conv2d(channels // 2, channels, 3, 2, 1)
        self.norm = TokenNorm(channels)

    def _can_merge(self, images: Tensor) -> bool:
        if not backends.is_eager_cpu_inference(images):
            return False
        exact = all(side % 4 != 2 for side in images.shape[2:])  # else conv2's padding would see the last pixels
        plain = all(backends.untouched(conv, (nn.Conv2d,)) for conv in (self.conv1, self.conv2))
        return exact and plain and images.shape[1] < 8

    def _merged(self, images: Tensor) -> Tensor:
        """No activation parts the two convolutions, so one 7x7 does their work at a third of the cost.

        conv1's bias rides on a channel of ones, which makes it end at the border as it should.
        """
        first = torch.cat([self.conv1.weight, F.pad(self.conv1.bias[:, None, None, None], (1, 1, 1, 1))], 1)
        pixels = F.pad(images.permute(0, 2, 3, 1), (0, 1), value=1).contiguous().permute(0, 3, 1, 2)
        return F.conv2d(pixels, F.conv_transpose2d(self.conv2.weight, first, stride=2), self.conv2.bias, 4, 3)

    def forward(self, images: Tensor) -> Tensor:
        if self._can_merge(images):
            x = self._merged(images)
        else:
            x = self.conv2(self.conv1(images.contiguous(memory_format=torch.channels_last)))
        return self.norm(x.permute(0, 2, 3, 1))


class ConvDownsampler(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduction = nn.Conv2d(channels, 2 * channels, 3, 2, 1, bias=False)
        self.norm = TokenNorm(2 * channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.reduction(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class PatchEmbedding(nn.Module):
    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, channels, 4, 4)
        self.norm = TokenNorm(channels)

    def forward(self, images: Tensor) -> Tensor:
        padded = pad_to_multiple(images.permute(0, 2, 3, 1), 4).contiguous()
        return self.norm(self.conv1(padded.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class PatchMerging(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = TokenNorm(4 * channels)
        self.reduction = nn.Linear(4 * channels, 2 * channels, bias=False)
        nn.init.normal_(self.reduction.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        x = pad_to_multiple(x, 2)
        batch, height, width, channels = x.shape
        cells = x.reshape(batch, height // 2, 2, width // 2, 2, channels).permute(0, 1, 3, 4, 2, 5)
        return self.reduction(self.norm(cells.flatten(3))).to(x.dtype)


STEMS = {'conv': (ConvTokenizer, ConvDownsampler), 'patch': (PatchEmbedding, PatchMerging)}
