"""A donor: a pretrained Swin or NAT, loaded into an ungrouped `GVT`."""

from __future__ import annotations

import math
import re
import zlib
from typing import Any, Iterable, Mapping

import torch
from torch import Tensor, nn

from ..errors import CheckpointError
from ..network import GVT
from ..network.architecture import STAGES, Architecture
from ..utils.sharing import public_name
from ..weights.layouts import convert_keys
from ..weights.load import adapt_state_dict, backbone_of
from ..weights.read import read_checkpoint, state_dict_of
from .normalizer import Normalizer

SWIN_TINY = 'hf-hub:timm/swin_tiny_patch4_window7_224.ms_in1k'
SWIN_SMALL = 'hf-hub:timm/swin_small_patch4_window7_224.ms_in1k'
SWIN_BASE = 'hf-hub:timm/swin_base_patch4_window7_224.ms_in1k'
_SWIN_BASE_WIDTH, _SWIN_SMALL_DEPTH = 128, 18  # of the first stage, and of the third

BIAS_TABLE = 'relative_position_bias_table'
_CLASSIFIER = re.compile(r'(head|head\.fc|classifier)\.weight')


def default_donor(student: Architecture) -> str:
    """Returns the smallest Swin that is as wide as the student's local groups, at a depth that it can follow."""
    grouping = student.grouping
    if student.embed_dims * (grouping.groups - grouping.global_groups) // grouping.groups >= _SWIN_BASE_WIDTH:
        return SWIN_BASE
    return SWIN_SMALL if student.depths[2] >= _SWIN_SMALL_DEPTH else SWIN_TINY


def checksum(tensors: Iterable[Tensor]) -> str:
    """Returns a checksum of the tensors' values, which does not depend on their order."""
    return f'{sum(zlib.crc32(tensor.float().contiguous().numpy().data) for tensor in tensors) % 2**32:08x}'


def neighborhood_table(table: Tensor) -> Tensor:
    """Returns a position bias table in NAT's layout: (heads, side, side), by the key's offset from the query."""
    side = math.isqrt(len(table))
    return table if table.dim() == 3 else table.t().reshape(-1, side, side).flip(1, 2)


def window_table(table: Tensor) -> Tensor:
    """Converts NAT's position bias table to Swin's layout: (side * side, heads), by the query's offset from the key."""
    return table.flip(1, 2).flatten(1).t()


def _infer_settings(state: Mapping[str, Tensor], source: str) -> dict[str, Any]:
    """Returns the `GVT` arguments of the Swin or NAT that these tensors belong to, read from their shapes."""
    tables = [state.get(f'stages.{stage}.blocks.0.local_mixer.{BIAS_TABLE}') for stage in range(STAGES)]
    hidden, qkv = (state.get(f'stages.0.blocks.0.{layer}.weight') for layer in ('ffn.fc1', 'local_mixer.qkv'))
    width = len(state.get('stem.norm.weight', ()))
    if hidden is None or qkv is None or qkv.shape != (3 * width, width) or any(table is None for table in tables):
        raise CheckpointError(f'{source} cannot be a donor: it is not a whole Swin (version 1) or NAT')
    square_tables = [neighborhood_table(table) for table in tables if table is not None]
    arch = dict(
        embed_dims=width,
        depths=[
            sum(bool(re.fullmatch(rf'stages\.{stage}\.blocks\.\d+\.norm1\.weight', key)) for key in state)
            for stage in range(STAGES)
        ],
        num_heads=[len(table) for table in square_tables],
        mlp_ratio=len(hidden) / width,
        layer_scale=1.0 if 'stages.0.blocks.0.gamma1' in state else None,
        stem='conv' if 'stem.conv2.weight' in state else 'patch',
    )
    side = (square_tables[0].shape[1] + 1) // 2
    is_swin = state[f'stages.0.blocks.0.local_mixer.{BIAS_TABLE}'].dim() == 2
    mixer = dict(block='swin', window_size=side) if is_swin else dict(block='nat', kernel_size=side)
    return dict(arch=arch, groups=1, rescale=False, drop_path_rate=0.0, init='small', **mixer)


def _with_sliding_windows(network: GVT, settings: Mapping[str, Any], in_channels: int) -> GVT:
    """Returns the same Swin with each token at the centre of its own window."""
    kept = {name: value for name, value in settings.items() if name not in ('block', 'window_size')}
    sliding = GVT(block='nat', kernel_size=settings['window_size'], in_channels=in_channels, **kept)
    state = network.state_dict()
    sliding.load_state_dict({key: neighborhood_table(x) if key.endswith(BIAS_TABLE) else x for key, x in state.items()})
    return sliding


class Donor(nn.Module):
    """Maps (B, 3, H, W) RGB pixels from 0 to 255 to four NCHW maps.

    Args:
        source: A path, a URL or `hf-hub:OWNER/NAME`. The architecture is read from the shapes of its tensors.
        sliding: Runs a Swin with neighbourhoods in place of windows, which a NAT student can follow.
        in_channels: For images that are not RGB. The stem's filters are shared among their channels.
        normalizer: For images that are not RGB. By default ImageNet's, with which Swin and NAT were trained.
    """

    def __init__(
        self, source: str, sliding: bool = False, in_channels: int = 3, normalizer: Normalizer | None = None
    ) -> None:
        super().__init__()
        full_state = state_dict_of(read_checkpoint(source))
        state, _ = convert_keys(backbone_of(full_state, None, source))
        settings = _infer_settings(state, source)
        self.source, self.identity = source, f'{settings["block"]} with weights {checksum(full_state.values())}'
        self.normalize = normalizer or Normalizer()
        self.network = GVT(in_channels=in_channels, small_maps='fit', **settings)
        self.network.load_state_dict(adapt_state_dict(self.network, state, {}, source)[0])
        if sliding and settings.get('window_size', 0) % 2:  # a neighbourhood's side is odd
            self.network = _with_sliding_windows(self.network, settings, in_channels)
        self.channels = self.network.out_channels
        self.classifier = _classifier(full_state, self.channels[-1])
        self.classes = self.classifier.out_features if self.classifier else 0
        # Weights carry this wherever they go, so it names no folder and no part of an address that may be private.
        self.credit = f'{public_name(source)} ({self.identity})'
        self.eval().requires_grad_(False)

    @staticmethod
    def for_student(student: Architecture, source: str | None, **input_settings: Any) -> Donor:
        """Loads `source` or the student's default donor. A Swin keeps its windows only if the student has windows."""
        return Donor(source or default_donor(student), sliding=student.block != 'swin', **input_settings)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return list(self.network(self.normalize(pixels)))

    def classify(self, pixels: Tensor, last_map: Tensor) -> Tensor:
        """Returns the logits that the donor would give if `last_map` were its last map. It must have `classes`."""
        assert self.classifier is not None
        return self.classifier(last_map.mean((2, 3)))


def _classifier(state: Mapping[str, Tensor], channels: int) -> nn.Linear | None:
    key = next(filter(_CLASSIFIER.fullmatch, state), None)
    if key is None or state[key].shape[1:] != (channels,):
        return None
    layer = nn.Linear(channels, len(state[key]))
    bias = state.get(key.replace('weight', 'bias'), torch.zeros(len(state[key])))
    layer.load_state_dict(dict(weight=state[key], bias=bias))
    return layer
