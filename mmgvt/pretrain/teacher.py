"""A pretrained timm model, as a fixed function from pixels to feature maps at GVT's four strides."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, InputError
from ..weights import read_checkpoint, state_dict_of
from .donor import checksum
from .normalizer import Normalizer

if TYPE_CHECKING:
    from timm.models import PretrainedCfg

STRIDES = (4, 8, 16, 32)
_MAX_SIZE = 1024


def check_size(size: int) -> None:
    """Raises unless a crop of this size divides into whole tokens at every stride."""
    if size % STRIDES[-1] or not 0 < size <= _MAX_SIZE:
        raise InputError(f'--size must be a multiple of {STRIDES[-1]}, up to {_MAX_SIZE}; got {size}')


def timm_settings(name: str) -> PretrainedCfg:
    """Returns what timm records of a model's weights and input."""
    import timm

    try:
        settings = timm.get_pretrained_cfg(name)
    except RuntimeError as error:  # a known model with an unknown tag
        raise InputError(f'{error} timm has {timm.list_pretrained(name.partition(".")[0] + ".*")}') from error
    if settings is None:
        raise InputError(f'timm has no model {name!r}. Give a name such as convnext_tiny.fb_in1k.')
    return settings


def _create_models(name: str, state: Mapping[str, Tensor], source: str, **options: int) -> tuple[Any, Any]:
    """Returns the whole timm model, and a copy that gives its feature maps."""
    import timm

    if not state:  # timm would fetch its own weights instead
        raise CheckpointError(f'{source} holds no tensors')
    try:  # whole at first, because `features_only` passes over missing tensors in silence
        full_model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=dict(state_dict=state), **options)
    except (RuntimeError, KeyError) as error:
        raise CheckpointError(f'{source} does not fit {name}: {str(error)[:400]}') from error
    try:
        overlay = dict(state_dict=full_model.state_dict())
        maps = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, features_only=True, **options)
    except RuntimeError as error:
        raise InputError(f'timm cannot give the feature maps of {name}: {error}') from error
    return full_model, maps


class Teacher(nn.Module):
    """Maps (B, 3, H, W) RGB pixels from 0 to 255 to four NCHW maps.

    Args:
        name: A model that timm lists.
        size: The images' side, for the models that are built for one size, such as Swin.
        weights: A path, a URL or `hf-hub:OWNER/NAME`; by default the model's own, from the Hugging Face Hub.
    """

    def __init__(self, name: str, size: int, weights: str | None = None) -> None:
        super().__init__()
        settings = timm_settings(name)
        if not (weights or settings.hf_hub_id):
            raise InputError(
                f'timm has no weights for {name} on the Hugging Face Hub: give them with --teacher-weights'
            )
        source = weights or f'hf-hub:{settings.hf_hub_id}'
        state = state_dict_of(read_checkpoint(source))  # read here, so that timm unpickles nothing
        self.identity = f'{name.partition(".")[0]} with weights {checksum(state.values())}'
        self.source, self.credit = name, f'{name} ({self.identity})'
        options = dict(img_size=size) if settings.fixed_input_size else {}
        self.full_model, self.model = _create_models(name, state, source, **options)
        strides = self.model.feature_info.reduction()
        index_of_stride = {stride: index for index, stride in enumerate(strides)}
        if not set(STRIDES) <= set(index_of_stride):
            raise InputError(f'{name} has feature maps at strides {strides}, and a teacher needs them at {STRIDES}')
        self._indices = [index_of_stride[stride] for stride in STRIDES]
        self.channels = [self.model.feature_info.channels()[index] for index in self._indices]
        self._is_nhwc = 'NHWC' in str(getattr(self.model, 'output_fmt', ''))
        self.classes = self.full_model.num_classes
        self.normalize = Normalizer([255 * x for x in settings.mean], [255 * x for x in settings.std])
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = self.model(self.normalize(pixels).contiguous(memory_format=torch.channels_last))
        return [maps[index].permute(0, 3, 1, 2) if self._is_nhwc else maps[index] for index in self._indices]

    def classify(self, pixels: Tensor, last_map: Tensor) -> Tensor:
        """Returns the logits that the model would give if `last_map` were its last map of the pixels."""
        module = self.full_model.get_submodule(self.model.feature_info.module_name(self._indices[-1]))
        replacement = last_map.permute(0, 2, 3, 1) if self._is_nhwc else last_map
        with module.register_forward_hook(lambda *_: replacement):
            return self.full_model(self.normalize(pixels))
