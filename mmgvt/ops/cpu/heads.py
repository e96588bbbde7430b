"""The operators that serve the toolboxes' necks and heads. Maps are (B, H, W, C), and channels should be contiguous."""

from __future__ import annotations

from typing import NoReturn, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..parameters import MaybeTensor
from ..registry import Derivative, Gradients, define
from . import kernels
from .interface import PANEL
from .maps import contiguous, empty

_POINTS, _TAPS, _TILE = 36, 9, 4
_TILES_AT_ONCE = 576  # in a weight's gradient. With fewer, reading and writing its sums would take much of the time.


def _pixels(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _panels(channels: int) -> int:
    return -(-channels // PANEL)


def winograd_filters(weight: Tensor) -> Tensor:
    """Returns an (outputs, inputs, 3, 3) weight in the form that `winograd` takes, which is four times as large."""
    if weight.shape[2:] != (3, 3):
        raise ValueError(f'A weight of {tuple(weight.shape)} is not that of a 3x3 convolution')
    filters = empty(_panels(len(weight)), _POINTS, weight.shape[1], PANEL)
    kernels.run('winograd_weights', weight.contiguous().flatten(2), filters)
    return filters


def _run_winograd(x: Tensor, filters: Tensor, bias: MaybeTensor, outputs: int, relu: bool) -> Tensor:
    form = _panels(outputs), _POINTS, x.shape[3], PANEL
    if filters.shape != form or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f'The filters or the bias do not map {tuple(x.shape)} to {outputs} channels')
    out = empty(*x.shape[:3], outputs)
    kernels.run('winograd', _pixels(x), filters.contiguous(), contiguous(bias), relu, out)
    return out


def _run_weight_grad(grad: Tensor, x: Tensor) -> Tensor:
    if grad.shape[:3] != x.shape[:3]:
        raise ValueError(f'A gradient of {tuple(grad.shape)} does not fit {tuple(x.shape)}')
    inputs, outputs = x.shape[3], grad.shape[3]
    tiles = min(_TILES_AT_ONCE, len(x) * -(-x.shape[1] // _TILE) * -(-x.shape[2] // _TILE))
    # An odd number of tiles keeps a tile's 36 points in different sets of the cache.
    scratch = [empty(_panels(channels), _POINTS, tiles | 1, PANEL) for channels in (inputs, outputs)]
    sums = empty(_panels(outputs), _POINTS, inputs, PANEL)
    sums[-1].zero_()  # the kernel leaves the lanes beyond the last output
    kernels.run('winograd_weight_grad', _pixels(x), _pixels(grad), *scratch, sums)
    # The filters are linear in the taps, so the transforms of the nine unit filters carry the gradient back.
    to_taps = winograd_filters(torch.eye(_TAPS).view(_TAPS, 1, 3, 3))[0, :, 0, :_TAPS].T
    with torch.autocast('cpu', enabled=False):
        taps = (to_taps.contiguous() @ sums.flatten(2)).unflatten(2, (inputs, PANEL))
    return taps.permute(0, 3, 2, 1).reshape(-1, inputs, 3, 3)[:outputs].contiguous()


def _convolution_gradients(grad: Tensor, x: Tensor, weight: Tensor, bias: MaybeTensor) -> Gradients:
    return (
        convolve_3x3(grad, weight.flip(2, 3).transpose(0, 1), None) if x.requires_grad else None,
        _weight_grad(grad, x) if weight.requires_grad else None,
        None if bias is None else grad.sum((0, 1, 2)),
    )


def _convolution_formula(x: Tensor, weight: Tensor, bias: MaybeTensor) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1).permute(0, 2, 3, 1)


def _require_boxes(boxes: Tensor, images: int) -> None:
    indices, sides = boxes[:, 0], boxes[:, 3:] - boxes[:, 1:3]
    if not (((indices >= 0) & (indices < images)).all() and ((sides >= 0) & sides.isfinite()).all()):
        raise ValueError('Each box must name an image, and have finite sides that are not negative')


def _run_align(x: Tensor, boxes: Tensor, height: int, width: int, samples: int) -> Tensor:
    _require_boxes(boxes, len(x))
    out = empty(len(boxes), height, width, x.shape[3])
    kernels.run('roi_align', _pixels(x), boxes.contiguous(), samples, False, out)
    return out


def roi_align_levels(
    maps: Sequence[Tensor], boxes: Tensor, levels: Tensor, size: tuple[int, int], samples: int, in_planes: bool
) -> Tensor:
    """Computes `roi_align` of each box on the map that `levels` names, without gradients.

    The result is (boxes, channels, height, width), and is contiguous `in_planes` or else channels-last.
    """
    _require_boxes(boxes, min(map(len, maps)))
    channels = maps[0].shape[3]
    if any(x.shape[3] != channels for x in maps) or not ((levels >= 0) & (levels < len(maps))).all():
        raise ValueError('Each box must name one of the maps, and all maps must have the same channels')
    out = empty(len(boxes), channels, *size) if in_planes else empty(len(boxes), *size, channels)
    for level in levels.unique().tolist():
        own = torch.cat([boxes[:, :1].where(levels[:, None] == level, boxes.new_tensor(-1)), boxes[:, 1:]], 1)
        kernels.run('roi_align', _pixels(maps[level]), own, samples, in_planes, out)
    return out if in_planes else out.permute(0, 3, 1, 2)


def _run_align_backward(grad: Tensor, boxes: Tensor, extent: list[int], samples: int) -> Tensor:
    _require_boxes(boxes, extent[0])
    if len(grad) != len(boxes):
        raise ValueError(f'There are {len(boxes)} boxes, and gradients for {len(grad)}')
    dx = empty(*extent, grad.shape[3]).zero_()
    kernels.run('roi_align_backward', grad.contiguous(), boxes.contiguous(), samples, dx)
    return dx


def have_area(boxes: Tensor) -> bool:
    """Returns whether there are (N, 4) boxes, and all of their sides are finite and positive."""
    sides = boxes[:, 2:] - boxes[:, :2]
    return bool(len(boxes) and ((sides > 0) & sides.isfinite()).all())


def paste_masks(masks: Tensor, boxes: Tensor, size: Sequence[int], threshold: float) -> Tensor:
    """Stretches (N, h, w) masks over their (N, 4) boxes, and returns (N, *size) booleans: what reaches `threshold`."""
    if masks.dim() != 3 or boxes.shape != (len(masks), 4) or not have_area(boxes):
        raise ValueError('Each mask needs a box with finite and positive sides')
    out = torch.from_numpy(np.zeros((len(masks), *size), bool))  # which, unlike torch.zeros, touches no page
    kernels.run('paste_masks', masks.contiguous(), boxes.contiguous(), threshold, out)
    return out


def _no_second_derivative(*_: object) -> NoReturn:
    raise RuntimeError("RoIAlign has no second derivative, and nor has mmcv's")


# convolution(x) + bias, of stride 1 and padded by 1; and then ReLU if `relu` is set.
winograd = define(
    'winograd(Tensor x, Tensor filters, Tensor? bias, int outputs, bool relu) -> Tensor',
    _run_winograd,
    lambda x, filters, bias, outputs, _: x.new_empty(*x.shape[:3], outputs),
)
_weight_grad = define(
    'convolve_3x3_weight_grad(Tensor grad, Tensor x) -> Tensor',
    _run_weight_grad,
    lambda grad, x: x.new_empty(grad.shape[3], x.shape[3], 3, 3),
)
# The same from torch's weight, with gradients.
convolve_3x3 = define(
    'convolve_3x3(Tensor x, Tensor weight, Tensor? bias) -> Tensor',
    lambda x, weight, bias: _run_winograd(x, winograd_filters(weight), bias, len(weight), False),
    lambda x, weight, _: x.new_empty(*x.shape[:3], weight.shape[0]),
    Derivative(_convolution_gradients, _convolution_formula),
)
_align_backward = define(
    'roi_align_backward(Tensor grad, Tensor boxes, SymInt[] extent, int samples) -> Tensor',
    _run_align_backward,
    lambda grad, boxes, extent, _: grad.new_empty(*extent, grad.shape[3]),
)
# Each of the (N, 5) boxes is an image and two corners, where a pixel's centre is a whole number. They get no gradient.
roi_align = define(
    'roi_align(Tensor x, Tensor boxes, int height, int width, int samples) -> Tensor',
    _run_align,
    lambda x, boxes, height, width, _: x.new_empty(boxes.shape[0], height, width, x.shape[3]),
    Derivative(
        lambda grad, x, boxes, height, width, samples: (_align_backward(grad, boxes, x.shape[:3], samples), None),
        _no_second_derivative,
    ),
)
