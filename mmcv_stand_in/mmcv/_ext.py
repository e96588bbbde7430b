"""A stand-in for `mmcv._ext`, the compiled module of mmcv, written on torch and torchvision.

It has NMS, box overlaps, average-pooled RoIAlign, sigmoid focal loss and multi-scale deformable attention. Any other
operator raises `NotImplementedError` when it is called. Python prefers an extension module to a source file of the
same name, so this file has no effect in an mmcv that was compiled.

The signatures are the compiled module's: mmcv passes most settings by keyword, and allocates the tensors that the
results are written to. Half precision is computed in float32, with or without autocast, and rounded once at the end.
"""

from __future__ import annotations

from typing import Callable, NoReturn

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

_RAISE_IF_NOT_DETERMINISTIC = 2
_AVERAGE_POOLING = 1  # RoIAlign's `pool_mode`
_OVER_UNION = 0  # the `mode` of `bbox_overlaps`


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """Returns a function that raises, since `import mmcv.ops` asserts that every operator exists."""
    if name.startswith('_'):
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')

    def missing(*args: object, **kwargs: object) -> NoReturn:
        raise _missing_operator(name)

    return missing


def _missing_operator(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"mmcv's operator {name} needs a compiled mmcv. This mmcv has only mmgvt's stand-in, which covers NMS, "
        'box overlaps, average-pooled RoIAlign, sigmoid focal loss and deformable attention. '
        'Install a compiled mmcv that matches your torch, and it will be used instead.'
    )


def _upcast(*tensors: Tensor) -> list[Tensor]:
    """Casts the tensors to one type, which is float32 unless one of them is float64."""
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return [tensor.to(dtype) for tensor in tensors]


def get_compiler_version() -> str:
    """Returns what mmcv's `collect_env` prints in place of a compiler."""
    return "n/a (mmgvt's stand-in)"


get_compiling_cuda_version = get_compiler_version


def _exclusive_corners(boxes: Tensor, offset: int) -> Tensor:
    """Returns boxes whose width is x2 - x1. With an offset of 1, mmcv counts the last row and column as inside."""
    return boxes + boxes.new_tensor([0, 0, offset, offset]) if offset else boxes


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Returns the indices of the boxes that non-maximum suppression keeps, best first."""
    boxes, scores = _upcast(boxes, scores)
    return torchvision.ops.nms(_exclusive_corners(boxes, offset), scores, iou_threshold)


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def bbox_overlaps(bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode: int, aligned: bool, offset: int) -> None:
    """Writes to `ious` each pair's intersection, over its union (mode 0) or over its first box's area (mode 1)."""
    first, second = (_exclusive_corners(boxes, offset) for boxes in _upcast(bboxes1, bboxes2))
    if not aligned:
        first = first.unsqueeze(1)
    top_left = torch.maximum(first[..., :2], second[..., :2])
    bottom_right = torch.minimum(first[..., 2:], second[..., 2:])
    width, height = (bottom_right - top_left).clamp(min=0).unbind(-1)
    intersection = width * height
    whole = _area(first) + _area(second) - intersection if mode == _OVER_UNION else _area(first)
    ious.copy_(intersection / whole.clamp(min=offset))


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """Writes to `output` the features of `input` (N, C, H, W) in each of the `rois` (image, x1, y1, x2, y2)."""
    if pool_mode != _AVERAGE_POOLING:
        raise _missing_operator("roi_align_forward with pool_mode='max'")
    settings = spatial_scale, aligned_height, aligned_width, sampling_ratio, aligned
    output.copy_(torch.ops.torchvision.roi_align(*_upcast(input, rois), *settings))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """Writes to `grad_input` the gradient of RoIAlign's input."""
    if pool_mode != _AVERAGE_POOLING:
        raise _missing_operator("roi_align_backward with pool_mode='max'")
    settings = spatial_scale, aligned_height, aligned_width, *grad_input.shape, sampling_ratio, aligned
    # On a GPU it sums with atomics, as mmcv's own does. With deterministic=True, torchvision would raise for that.
    is_strict = torch.get_deterministic_debug_mode() == _RAISE_IF_NOT_DETERMINISTIC
    if is_strict:
        torch.set_deterministic_debug_mode('warn')
    try:
        grad_input.copy_(torch.ops.torchvision._roi_align_backward(*_upcast(grad_output, rois), *settings))
    finally:
        if is_strict:
            torch.set_deterministic_debug_mode('error')


def _focal_terms(logits: Tensor, target: Tensor, weight: Tensor, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns three (N, classes) tensors: +1 at the target and -1 elsewhere, the logits times that, and loss weights.

    A target equal to the number of classes is the background. It has no entry in `weight`, and counts as 1.
    """
    logits, weight = _upcast(logits, weight)
    is_target = (target.unsqueeze(1) == torch.arange(logits.shape[1], device=logits.device)).to(logits.dtype)
    scale = alpha * is_target + (1 - alpha) * (1 - is_target)
    if weight.numel():
        scale = scale * F.pad(weight, (0, 1), value=1.0)[target].unsqueeze(1)
    sign = 2 * is_target - 1
    return sign, sign * logits, scale


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """Writes to `output` the focal loss of each logit in `input` (N, classes)."""
    _, margin, scale = _focal_terms(input, target, weight, alpha)
    output.copy_(-scale * torch.sigmoid(-margin) ** gamma * F.logsigmoid(margin))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Writes to `grad_input` each loss's derivative, in a closed form that stays finite for a gamma below 1."""
    sign, margin, scale = _focal_terms(input, target, weight, alpha)
    right, wrong = torch.sigmoid(margin), torch.sigmoid(-margin)
    grad_input.copy_(sign * scale * wrong**gamma * (gamma * right * F.logsigmoid(margin) - wrong))


def _deformable_attention(value: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor) -> Tensor:
    # Imported late, because that module imports this one.
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    # A list of sizes costs one wait for the GPU, where the tensor would cost several for each level.
    return multi_scale_deformable_attn_pytorch(value, shapes.tolist(), locations, weights)


def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    """Returns multi-scale deformable attention, as (N, queries, heads * channels), by mmcv's own form in torch."""
    upcast_value, locations, weights = _upcast(value, sampling_locations, attention_weights)
    return _deformable_attention(upcast_value, locations, weights, value_spatial_shapes).to(value.dtype)


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    """Writes deformable attention's three gradients, by computing it again under autograd."""
    inputs = _upcast(value, sampling_locations, attention_weights)
    value, locations, weights = (tensor.detach().requires_grad_() for tensor in inputs)
    with torch.enable_grad():
        output = _deformable_attention(value, locations, weights, value_spatial_shapes)
    gradients = torch.autograd.grad(output, (value, locations, weights), grad_output.to(output.dtype))
    for destination, gradient in zip((grad_value, grad_sampling_loc, grad_attn_weight), gradients):
        destination.copy_(gradient)
