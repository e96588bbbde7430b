"""Finds the modules of a neck and heads that the CPU kernels can compute, and replaces their `forward`.

Feature maps stay channels-last, if every module is known to accept that.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Dict, Optional

import torch
from torch import Tensor, nn

from ...fusion.describe.edits import edit_of, global_hook
from ...network import GVT
from ...ops import backends, choices
from ...ops.cpu import heads, library
from ...ops.mode import Mode

Forward = Callable[..., Tensor]
Forwards = Dict[nn.Module, Forward]
ChooseForward = Callable[[Any, torch.memory_format], Optional[Forward]]  # for a module and the layout of its output

PART, WINOGRAD, ROI_ALIGN = 'neck or head', 'cpu winograd', 'cpu RoIAlign'
_MIN_CHANNELS = 16  # with fewer, Winograd's transforms cost more than they save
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


def is_plain_convolution(module: Any) -> bool:
    from mmcv.cnn import Conv2d

    return is_unedited(module, nn.Conv2d, Conv2d) and module.padding_mode == 'zeros'


def kernels_support(x: Tensor, *weights: Tensor) -> bool:
    mode = Mode.of('auto', x)
    are_plain = all(type(weight) in backends.PLAIN_TENSORS and weight.dtype == torch.float32 for weight in weights)
    reason = backends.unsupported_reason('cpu', mode) or mode.formula_reason()
    return are_plain and not (reason or mode.compiling)


def torch_is_faster(x: Tensor) -> bool:
    """On Intel's processors the kernels gain nothing from bfloat16, and torch's matrix units outrun them."""
    return library.bfloat16_level() == library.SLOW_BFLOAT16 and Mode.of('auto', x).compute_dtype == torch.bfloat16


def suits_winograd(conv: nn.Conv2d, x: Tensor, min_pixels: int) -> bool:
    form = tuple(conv.weight.shape[2:]), conv.stride, conv.padding, conv.dilation, conv.groups
    if x.dim() != 4 or form != ((3, 3), (1, 1), (1, 1), (1, 1), 1) or min(conv.weight.shape[:2]) < _MIN_CHANNELS:
        return False
    return x.numel() >= min_pixels * x.shape[1] and not torch_is_faster(x)


def _roi_align(layer: Any, layout: torch.memory_format, x: Tensor, rois: Tensor) -> Tensor:
    is_usual = layer.aligned and layer.pool_mode == 'avg' and x.dtype == rois.dtype == torch.float32
    is_supported = is_usual and x.dim() == 4 and len(rois) and kernels_support(x)
    if not (is_supported and rois.isfinite().all() and (rois[:, 3:] >= rois[:, 1:3]).all()):
        return type(layer).forward(layer, x.contiguous(), rois)
    choices.note(PART, ROI_ALIGN, {})
    boxes = torch.cat([rois[:, :1], rois[:, 1:] * layer.spatial_scale - 0.5], 1).detach()
    out = heads.roi_align(x.permute(0, 2, 3, 1), boxes, *layer.output_size, layer.sampling_ratio)
    return out.permute(0, 3, 1, 2).contiguous(memory_format=layout)


def roi_align_forward(module: nn.Module, layout: torch.memory_format) -> Forward | None:
    """Returns a faster `forward`, with gradients, if the module is mmcv's RoIAlign."""
    is_roi_align = (type(module).__module__, type(module).__name__) == ('mmcv.ops.roi_align', 'RoIAlign')
    return partial(_roi_align, module, layout) if is_roi_align and is_unedited(module, type(module)) else None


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


def faster_forwards(model: nn.Module, choose: ChooseForward) -> Forwards:
    """Returns what `choose` gives for the modules of the neck and heads, if the backbone runs on the CPU kernels."""
    if not uses_cpu_kernels(model) or global_hook():
        return {}
    skipped = {model, *model.get_submodule('backbone').modules()}
    names = {module: name for name, module in model.named_modules() if module not in skipped}
    is_known = type(model).__module__.startswith(_TOOLBOXES) and all(map(_takes_any_layout, names))
    forwards = {}
    for module, name in names.items():
        is_last = is_known and not name.endswith('conv_seg')  # mmseg resizes logits faster if they are contiguous
        if forward := choose(module, torch.channels_last if is_last else torch.contiguous_format):
            forwards[module] = forward
    return forwards


def replace_forwards(forwards: Forwards) -> ExitStack:
    """Gives each module its `forward`, until the returned context is closed."""
    undo = ExitStack()
    for module, forward in forwards.items():
        module.forward = forward  # type: ignore[method-assign]
        undo.callback(delattr, module, 'forward')
    return undo
