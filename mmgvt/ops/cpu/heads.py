"""The operators that serve the toolboxes' necks and heads at prediction time. Maps are (B, C, H, W), and are fastest
with their channels last, which the results have."""

from __future__ import annotations

from torch import Tensor

from ..parameters import MaybeTensor
from ..registry import define
from . import kernels
from .interface import WINOGRAD_PANEL
from .maps import contiguous, empty

_POINTS = 36


def _pixels(x: Tensor) -> Tensor:
    pixels = x.permute(0, 2, 3, 1)
    return pixels if pixels.stride(3) == 1 else pixels.contiguous()


def _convolve(x: Tensor, weight: Tensor, scale: MaybeTensor, bias: MaybeTensor, relu: bool) -> Tensor:
    outputs, inputs = weight.shape[:2]
    if weight.shape != (outputs, x.shape[1], 3, 3) or any(
        v is not None and v.shape != (outputs,) for v in (scale, bias)
    ):
        raise ValueError(f'A weight of {tuple(weight.shape)}, or its scale or bias, does not fit {tuple(x.shape)}')
    weights = empty(-(-outputs // WINOGRAD_PANEL), _POINTS, inputs, WINOGRAD_PANEL)
    kernels.run('winograd_weights', weight.contiguous().flatten(2), contiguous(scale), weights)
    out = empty(len(x), *x.shape[2:], outputs)
    kernels.run('winograd', _pixels(x), weights, contiguous(bias), relu, out)
    return out.permute(0, 3, 1, 2)


def _align(x: Tensor, boxes: Tensor, height: int, width: int, samples: int) -> Tensor:
    images, sides = boxes[:, 0], boxes[:, 3:] - boxes[:, 1:3]
    if not (((images >= 0) & (images < len(x))).all() and ((sides >= 0) & sides.isfinite()).all()):
        raise ValueError('Each box must name an image, and have finite sides that are not negative')
    out = empty(len(boxes), height, width, x.shape[1])
    kernels.run('roi_align', _pixels(x), boxes.contiguous(), samples, out)
    return out.permute(0, 3, 1, 2)


# scale * convolution(x) + bias, of stride 1 and padded by 1; and then ReLU if `relu` is set.
convolve_3x3 = define(
    'convolve_3x3(Tensor x, Tensor weight, Tensor? scale, Tensor? bias, bool relu) -> Tensor',
    _convolve,
    lambda x, weight, *_: x.new_empty(x.shape[0], *x.shape[2:], weight.shape[0]).permute(0, 3, 1, 2),
)
# Each of the (N, 5) boxes is an image and two corners, where a pixel's centre is a whole number.
roi_align = define(
    'roi_align(Tensor x, Tensor boxes, int height, int width, int samples) -> Tensor',
    _align,
    lambda x, boxes, height, width, _: x.new_empty(boxes.shape[0], height, width, x.shape[1]).permute(0, 3, 1, 2),
)
