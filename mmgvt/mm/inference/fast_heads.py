"""Speeds up the toolboxes' necks and heads for prediction on a CPU, by replacing their `forward` for a while.

Batch norm and ReLU are folded into each convolution, and a 3x3 convolution uses Winograd's method. Feature maps stay
channels-last, also in RoIAlign. No weight is kept between calls, and the modules are left as they were.
"""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any, Callable, Iterator

import torch
import torch.nn.functional as F
from mmengine.model import revert_sync_batchnorm
from torch import Tensor, nn

from ...fusion.describe.edits import edit_of, global_hook
from ...network import GVT
from ...ops import backends, choices
from ...ops.cpu import heads, library
from ...ops.mode import Mode
from . import guards

WINOGRAD, FOLDED, ROI_ALIGN = 'cpu winograd', 'folded convolution', 'cpu RoIAlign'
_MIN_PIXELS, _MIN_CHANNELS = 1024, 16  # with fewer, Winograd's transforms cost more than they save

# Some of mmcv's operators read any map as if it were contiguous. These classes use none, and no `view` of a map.
_TAKE_ANY_LAYOUT = {
    *('ConvModule', 'Conv2d', 'ConvTranspose2d', 'Linear', 'MaxPool2d', 'RoIAlign'),
    *('FPN', 'RPNHead', 'StandardRoIHead', 'CascadeRoIHead', 'SingleRoIExtractor', 'FCNMaskHead'),
    *('ConvFCBBoxHead', 'Shared2FCBBoxHead', 'Shared4Conv1FCBBoxHead', 'UPerHead', 'PPM', 'FCNHead'),
}
_TOOLBOXES = ('mmcv.', 'mmdet.', 'mmseg.')


def _is_unedited(module: nn.Module, *kinds: type) -> bool:
    """Returns whether the module is an unedited one of `kinds`. The hooks of `guards` change nothing here."""
    return type(module) in kinds and not edit_of(module, type(module), '', harmless_hooks=guards.__name__)


def _is_plain_convolution(module: Any) -> bool:
    from mmcv.cnn import Conv2d

    return _is_unedited(module, nn.Conv2d, Conv2d) and module.padding_mode == 'zeros'


@lru_cache(maxsize=None)
def _batch_norm_types() -> tuple[type, ...]:
    return nn.BatchNorm2d, nn.SyncBatchNorm, type(revert_sync_batchnorm(nn.SyncBatchNorm(1)))


def _is_foldable_norm(norm: Any) -> bool:
    uses_running_stats = _is_unedited(norm, *_batch_norm_types()) and not norm.training
    return uses_running_stats and norm.affine and norm.running_mean is not None


def _kernels_support(x: Tensor, *weights: Tensor) -> bool:
    mode = Mode.of('auto', x)
    are_plain = all(type(weight) in backends.PLAIN_TENSORS and weight.dtype == torch.float32 for weight in weights)
    return (
        x.dim() == 4
        and are_plain
        and not (backends.unsupported_reason('cpu', mode) or mode.inference_unsupported_reason())
    )


def _suits_winograd(conv: nn.Conv2d, x: Tensor) -> bool:
    form = tuple(conv.weight.shape[2:]), conv.stride, conv.padding, conv.dilation, conv.groups
    if form != ((3, 3), (1, 1), (1, 1), (1, 1), 1) or min(conv.weight.shape[:2]) < _MIN_CHANNELS:
        return False
    # On Intel's processors the kernels gain nothing from bfloat16, and torch's matrix units outrun them.
    has_matrix_units = library.bfloat16_level() == library.SLOW_BFLOAT16
    torch_is_faster = has_matrix_units and Mode.of('auto', x).compute_dtype == torch.bfloat16
    return x.numel() >= _MIN_PIXELS * x.shape[1] and not torch_is_faster


def _convolve(conv: nn.Conv2d, x: Tensor, norm: Any = None, with_relu: bool = False) -> Tensor:
    """Applies a convolution with an optional batch norm and ReLU folded in. The result is channels-last."""
    scale, bias = None, conv.bias
    if norm is not None:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        bias = norm.bias + scale * (-norm.running_mean if conv.bias is None else conv.bias - norm.running_mean)
    path = WINOGRAD if _suits_winograd(conv, x) else FOLDED
    choices.note('neck or head', path, {})
    if path == WINOGRAD:
        return heads.convolve_3x3(x.float(), conv.weight, scale, bias, with_relu)
    weight = conv.weight if scale is None else conv.weight * scale[:, None, None, None]
    x = x.contiguous(memory_format=torch.channels_last)
    out = F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    return out.relu_() if with_relu else out


def _conv_forward(conv: nn.Conv2d, layout: torch.memory_format, x: Tensor) -> Tensor:
    if not _kernels_support(x, conv.weight):
        return type(conv).forward(conv, x)
    return _convolve(conv, x).contiguous(memory_format=layout)


def _conv_module_forward(module: Any, layout: torch.memory_format, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    norm = module.norm if module.with_norm else None
    is_foldable = norm is None or _is_foldable_norm(norm)
    if args or kwargs or not is_foldable or not _kernels_support(x, module.conv.weight):
        return type(module).forward(module, x, *args, **kwargs)
    with_relu = module.with_activation and _is_unedited(module.activate, nn.ReLU)
    out = _convolve(module.conv, x, norm, with_relu).contiguous(memory_format=layout)
    return module.activate(out) if module.with_activation and not with_relu else out


def _roi_align_forward(layer: Any, layout: torch.memory_format, x: Tensor, rois: Tensor) -> Tensor:
    is_usual = layer.aligned and layer.pool_mode == 'avg' and x.dtype == rois.dtype == torch.float32
    is_supported = is_usual and len(rois) and _kernels_support(x)
    if not (is_supported and rois.isfinite().all() and (rois[:, 3:] >= rois[:, 1:3]).all()):
        return type(layer).forward(layer, x.contiguous(), rois)
    choices.note('neck or head', ROI_ALIGN, {})
    boxes = torch.cat([rois[:, :1], rois[:, 1:] * layer.spatial_scale - 0.5], 1)
    return heads.roi_align(x, boxes, *layer.output_size, layer.sampling_ratio).contiguous(memory_format=layout)


def _faster_forward(module: Any) -> Callable[..., Tensor] | None:
    from mmcv.cnn import ConvModule

    if _is_unedited(module, ConvModule) and _is_plain_convolution(module.conv):
        is_usual = module.order == ('conv', 'norm', 'act') and not module.with_explicit_padding
        return _conv_module_forward if is_usual else None
    if _is_plain_convolution(module):
        return _conv_forward
    is_roi_align = (type(module).__module__, type(module).__name__) == ('mmcv.ops.roi_align', 'RoIAlign')
    return _roi_align_forward if is_roi_align and _is_unedited(module, type(module)) else None


def _takes_any_layout(module: nn.Module) -> bool:
    package, name = type(module).__module__, type(module).__name__
    is_listed = package.startswith(_TOOLBOXES) and (name in _TAKE_ANY_LAYOUT or '.losses.' in package)
    is_plain = package.startswith(('torch.nn.', 'mmengine.')) or name.endswith(('DataPreprocessor', 'DataPreProcessor'))
    return (is_listed or is_plain) and _is_unedited(module, type(module))


def uses_cpu_kernels(model: nn.Module) -> bool:
    """Returns whether the model's backbone is a GVT that runs on the CPU kernels."""
    backbone = getattr(model, 'backbone', None)
    if not isinstance(backbone, GVT):
        return False
    return backends.cpu_layer_unsupported_reason(Mode.of(backbone.backend, next(backbone.parameters()))) is None


@contextmanager
def fast_heads(model: nn.Module) -> Iterator[None]:
    """Speeds up the model's neck and heads within a block, if its backbone is a GVT that runs on the CPU kernels."""
    with ExitStack() as patches:
        if uses_cpu_kernels(model) and not global_hook():
            skipped = {model, *model.get_submodule('backbone').modules()}
            head_modules = [module for module in model.modules() if module not in skipped]
            is_known = type(model).__module__.startswith(_TOOLBOXES) and all(map(_takes_any_layout, head_modules))
            layout = torch.channels_last if is_known else torch.contiguous_format
            for module, forward in [(module, _faster_forward(module)) for module in head_modules]:
                if forward is not None:
                    module.forward = partial(forward, module, layout)  # type: ignore[method-assign]
                    patches.callback(delattr, module, 'forward')
        yield
