"""Finds the modules of a neck and heads that the CPU kernels can compute, and chooses their methods.

Feature maps stay channels-last, if every module is known to accept that.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any, Callable, Dict

import torch
from torch import Tensor, nn

from ...fusion.describe.edits import edit_of, global_hook
from ...network import GVT
from ...ops import backends, choices
from ...ops.cpu import heads, library
from ...ops.mode import Mode

Methods = Dict[str, Callable[..., Any]]  # by name
ChooseMethods = Callable[[Any, torch.memory_format], Methods]  # for a module and the layout of its output

PART, WINOGRAD, ROI_ALIGN = 'neck or head', 'cpu winograd', 'cpu RoIAlign'
_MIN_CHANNELS = 16  # with fewer, Winograd's transforms cost more than they save
_THREE_BY_THREE = (3, 3), (1, 1), (1, 1), (0, 0), (1, 1), 1
# mmseg resizes logits in planes, and a box head flattens its RoIs in that order.
_GIVES_PLANES = re.compile(r'(conv_seg|bbox_roi_extractor(\.\d+)?)$')
_GUARDS = 'mmgvt.mm.inference.guards'

# Some of mmcv's operators read any map as if it were contiguous. These classes use none, and no `view` of a map.
_TAKE_ANY_LAYOUT = {
    *('ConvModule', 'Conv2d', 'ConvTranspose2d', 'Linear', 'MaxPool2d', 'RoIAlign'),
    *('FPN', 'RPNHead', 'StandardRoIHead', 'CascadeRoIHead', 'SingleRoIExtractor', 'FCNMaskHead'),
    *('ConvFCBBoxHead', 'Shared2FCBBoxHead', 'Shared4Conv1FCBBoxHead', 'UPerHead', 'PPM', 'FCNHead'),
}
_TOOLBOXES = ('mmcv.', 'mmdet.', 'mmseg.')


def is_unedited(module: nn.Module, *kinds: type) -> bool:
    """Returns whether the module is an unedited one of `kinds`. The hooks of `guards` change nothing here."""
    return type(module) in kinds and not edit_of(module, type(module), '', harmless_hooks=_GUARDS)


def is_toolbox_module(module: nn.Module, name: str) -> bool:
    """Returns whether the module is an unedited one of the toolboxes' class of that name, without importing any."""
    kind = type(module)
    return kind.__name__ == name and kind.__module__.startswith(_TOOLBOXES) and is_unedited(module, kind)


def form_of(conv: Any) -> tuple[object, ...]:
    """Returns a convolution's kernel size, stride, padding, output padding, dilation and groups."""
    return tuple(conv.weight.shape[2:]), conv.stride, conv.padding, conv.output_padding, conv.dilation, conv.groups


def is_plain_convolution(module: Any) -> bool:
    from mmcv.cnn import Conv2d

    return is_unedited(module, nn.Conv2d, Conv2d) and module.padding_mode == 'zeros'


def kernels_support(x: Tensor, *weights: Tensor) -> bool:
    mode = Mode.of('auto', x)
    are_plain = all(type(weight) in backends.PLAIN_TENSORS and weight.dtype == torch.float32 for weight in weights)
    reason = backends.unsupported_reason('cpu', mode) or mode.formula_reason()
    return are_plain and not (reason or mode.compiling)


def kernels_predict(x: Tensor, *weights: Tensor) -> bool:
    """Returns whether the kernels that have no gradients can serve."""
    return not torch.is_grad_enabled() and kernels_support(x, *weights)


def torch_is_faster(x: Tensor) -> bool:
    """On Intel's processors the kernels gain nothing from bfloat16, and torch's matrix units outrun them."""
    return library.bfloat16_level() == library.SLOW_BFLOAT16 and Mode.of('auto', x).compute_dtype == torch.bfloat16


def suits_winograd(conv: nn.Conv2d, x: Tensor, min_pixels: int) -> bool:
    if x.dim() != 4 or form_of(conv) != _THREE_BY_THREE or min(conv.weight.shape[:2]) < _MIN_CHANNELS:
        return False
    return x.numel() >= min_pixels * x.shape[1] and not torch_is_faster(x)


def kernel_can_align(layer: Any, x: Tensor) -> bool:
    """Returns whether the kernel computes what this RoIAlign does, on this map."""
    return (
        layer.aligned and layer.pool_mode == 'avg' and x.dtype == torch.float32 and x.dim() == 4 and kernels_support(x)
    )


def are_ordered(rois: Tensor) -> bool:
    """Returns whether there are RoIs, all in finite float32, and none ends before it begins."""
    return rois.dtype == torch.float32 and bool(
        len(rois) and rois.isfinite().all() and (rois[:, 3:] >= rois[:, 1:3]).all()
    )


def in_map_pixels(rois: Tensor, scale: Tensor | float) -> Tensor:
    """Returns mmcv's RoIs as the kernel's boxes."""
    return torch.cat([rois[:, :1], rois[:, 1:] * scale - 0.5], 1).detach()


def _roi_align(layer: Any, layout: torch.memory_format, x: Tensor, rois: Tensor) -> Tensor:
    if not (kernel_can_align(layer, x) and are_ordered(rois)):
        return type(layer).forward(layer, x.contiguous(), rois)
    choices.note(PART, ROI_ALIGN, {})
    boxes = in_map_pixels(rois, layer.spatial_scale)
    out = heads.roi_align(x.permute(0, 2, 3, 1), boxes, *layer.output_size, layer.sampling_ratio)
    return out.permute(0, 3, 1, 2).contiguous(memory_format=layout)


def roi_align_methods(module: nn.Module, layout: torch.memory_format) -> Methods:
    """Returns a faster `forward`, with gradients, if the module is mmcv's RoIAlign."""
    return dict(forward=partial(_roi_align, module, layout)) if is_toolbox_module(module, 'RoIAlign') else {}


def _takes_any_layout(module: nn.Module) -> bool:
    package, name = type(module).__module__, type(module).__name__
    is_listed = package.startswith(_TOOLBOXES) and (name in _TAKE_ANY_LAYOUT or '.losses.' in package)
    is_plain = package.startswith(('torch.nn.', 'mmengine.')) or name.endswith(('DataPreprocessor', 'DataPreProcessor'))
    return (is_listed or is_plain) and is_unedited(module, type(module))


def uses_cpu_kernels(model: nn.Module) -> bool:
    """Returns whether the model's backbone is a GVT that runs on the CPU kernels."""
    backbone = getattr(model, 'backbone', None)
    if not isinstance(backbone, GVT):
        return False
    return backends.cpu_layer_unsupported_reason(Mode.of(backbone.backend, next(backbone.parameters()))) is None


def choose_methods(model: nn.Module, *choosers: ChooseMethods) -> dict[nn.Module, Methods]:
    """Returns faster methods for the neck's and heads' modules, if the backbone runs on the CPU kernels."""
    if not uses_cpu_kernels(model) or global_hook():
        return {}
    skipped = {model, *model.get_submodule('backbone').modules()}
    names = {module: name for name, module in model.named_modules() if module not in skipped}
    is_known = type(model).__module__.startswith(_TOOLBOXES) and all(map(_takes_any_layout, names))
    chosen = {}
    for module, name in names.items():
        layout = torch.channels_last if is_known and not _GIVES_PLANES.search(name) else torch.contiguous_format
        chosen[module] = {key: method for choose in choosers for key, method in choose(module, layout).items()}
    return chosen
