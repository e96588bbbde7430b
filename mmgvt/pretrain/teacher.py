"""A pretrained timm model, as a fixed function from pixels to feature maps at GVT's four strides."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, InputError
from ..weights import read_checkpoint, state_dict_of
from .donor import checksum
from .normalizer import Normaliser

if TYPE_CHECKING:
    from timm.models import PretrainedCfg

STRIDES = (4, 8, 16, 32)
LARGEST_SIZE = 1024


def check_size(size: int) -> None:
    """A crop must divide into whole tokens at every stride."""
    if size % STRIDES[-1] or not 0 < size <= LARGEST_SIZE:
        raise InputError(f'--size must be a multiple of {STRIDES[-1]}, up to {LARGEST_SIZE}; got {size}')


def timm_settings(name: str) -> PretrainedCfg:
    """What timm records of a model's weights and input."""
    import timm

    try:
        settings = timm.get_pretrained_cfg(name)
    except RuntimeError as error:  # a known model with an unknown tag
        raise InputError(f'{error} timm has {timm.list_pretrained(name.partition(".")[0] + ".*")}') from error
    if settings is None:
        raise InputError(f'timm has no model {name!r}. Give a name such as convnext_tiny.fb_in1k.')
    return settings


def _create(name: str, state: Mapping[str, Tensor], source: str, **options: int) -> tuple[Any, Any]:
    """The whole model, and one that gives its feature maps."""
    import timm

    if not state:  # timm would fetch its own weights instead
        raise CheckpointError(f'{source} holds no tensors')
    try:  # whole at first, because `features_only` passes over missing tensors in silence
        whole = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=dict(state_dict=state), **options)
    except (RuntimeError, KeyError) as error:
        raise CheckpointError(f'{source} does not fit {name}: {str(error)[:400]}') from error
    try:
        overlay = dict(state_dict=whole.state_dict())
        maps = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, features_only=True, **options)
    except RuntimeError as error:
        raise InputError(f'timm cannot give the feature maps of {name}: {error}') from error
    return whole, maps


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
        self.identity = f'{name.partition(".")[0]} with weights {checksum(state)}'
        self.source, self.credit = name, f'{name} ({self.identity})'
        options = dict(img_size=size) if settings.fixed_input_size else {}
        self.whole, self.model = _create(name, state, source, **options)
        strides = self.model.feature_info.reduction()
        places = {stride: place for place, stride in enumerate(strides)}
        if not set(STRIDES) <= set(places):
            raise InputError(f'{name} has feature maps at strides {strides}, and a teacher needs them at {STRIDES}')
        self._places = [places[stride] for stride in STRIDES]
        self.channels = [self.model.feature_info.channels()[place] for place in self._places]
        self._is_nhwc = 'NHWC' in str(getattr(self.model, 'output_fmt', ''))
        self.classes = self.whole.num_classes
        self.normalise = Normaliser([255 * x for x in settings.mean], [255 * x for x in settings.std])
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """The maps at strides 4, 8, 16 and 32."""
        maps = self.model(self.normalise(pixels).contiguous(memory_format=torch.channels_last))
        return [maps[place].permute(0, 3, 1, 2) if self._is_nhwc else maps[place] for place in self._places]

    def classify(self, pixels: Tensor, last_map: Tensor) -> Tensor:
        """The logits that the model would give if this were its last map of the pixels."""
        module = self.whole.get_submodule(self.model.feature_info.module_name(self._places[-1]))
        replacement = last_map.permute(0, 2, 3, 1) if self._is_nhwc else last_map
        with module.register_forward_hook(lambda *_: replacement):
            return self.whole(self.normalise(pixels))
