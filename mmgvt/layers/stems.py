"""The layers around the stages: tokenizers (NCHW images to NHWC at stride 4), downsamplers and output norms."""

from __future__ import annotations

from torch import Tensor, nn

from .. import ops
from .backend import HasBackend
from .grouped import INIT_STD


class TokenNorm(nn.LayerNorm):
    """A LayerNorm that returns its parameters' precision, so that the shortcut stays in float32 under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


class OutputNorm(HasBackend, nn.LayerNorm):
    """A LayerNorm from NHWC to NCHW. The result is contiguous, as some of mmcv's operators assume without checking."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm_to_nchw(x, self.normalized_shape[0], self.weight, self.bias, self.eps, self.backend)


class ConvTokenizer(nn.Module):
    """NAT's tokenizer: two strided convolutions and a norm."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, channels // 2, 3, stride=2, padding=1)
        self.conv2 = nn.Conv2d(channels // 2, channels, 3, stride=2, padding=1)
        self.norm = TokenNorm(channels)

    def forward(self, images: Tensor) -> Tensor:
        """Maps (B, in_channels, H, W) to (B, H / 4, W / 4, channels), rounded up."""
        channels_last = images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # vmap lacks `memory_format`
        x = self.conv2(self.conv1(channels_last))
        return self.norm(x.permute(0, 2, 3, 1))


class ConvDownsampler(nn.Module):
    """NAT's downsampler, to half the size and twice the width."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduction = nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1, bias=False)
        self.norm = TokenNorm(2 * channels)

    def forward(self, x: Tensor) -> Tensor:
        """Maps (B, H, W, C) to (B, H / 2, W / 2, 2 C), rounded up."""
        return self.norm(self.reduction(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class PatchEmbedding(nn.Module):
    """Swin's tokenizer: a linear map of each 4x4 patch, and a norm."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, channels, 4, stride=4)
        self.norm = TokenNorm(channels)

    def forward(self, images: Tensor) -> Tensor:
        """Maps (B, in_channels, H, W) to (B, H / 4, W / 4, channels), rounded up."""
        padded = ops.pad_to_multiple(images.permute(0, 2, 3, 1), 4).contiguous()
        return self.norm(self.conv1(padded.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


def patches_2x2(x: Tensor) -> Tensor:
    """Joins each 2x2 tokens of a (B, H, W, C) map into one, in Swin's order. An odd side is padded with zeros."""
    x = ops.pad_to_multiple(x, 2)
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // 2, 2, width // 2, 2, channels).permute(0, 1, 3, 4, 2, 5).flatten(3)


class PatchMerging(nn.Module):
    """Swin's downsampler, to half the size and twice the width."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = TokenNorm(4 * channels)
        self.reduction = nn.Linear(4 * channels, 2 * channels, bias=False)
        nn.init.normal_(self.reduction.weight, std=INIT_STD)

    def forward(self, x: Tensor) -> Tensor:
        """Maps (B, H, W, C) to (B, H / 2, W / 2, 2 C), rounded up."""
        return self.reduction(self.norm(patches_2x2(x))).to(x.dtype)


# For each `stem` of an `arch`, its tokenizer and its downsampler.
STEMS = {'conv': (ConvTokenizer, ConvDownsampler), 'patch': (PatchEmbedding, PatchMerging)}
