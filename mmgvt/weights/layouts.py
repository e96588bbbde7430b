"""Renames the keys of published Swin and NAT checkpoints: their authors', timm's and OpenMMLab's."""

from __future__ import annotations

import re
from typing import Mapping

from torch import Tensor

BLOCK_KEY = re.compile(r'(|.*?\.)(?:stages|layers|levels)[._]\d+\.blocks\.\d+\.')

_RENAMES = (
    (r'^patch_embed\.proj\.1\.', 'stem.conv2.'),
    (r'^patch_embed\.(proj\.0|proj|projection)\.', 'stem.conv1.'),
    (r'^patch_embed\.', 'stem.'),
    (r'^(layers|levels)[._]', 'stages.'),
    (r'\.attn\.(w_msa\.)?', '.local_mixer.'),
    (r'\.rpb$', '.relative_position_bias_table'),
    (r'\.ffn\.layers\.0\.0\.', '.ffn.fc1.'),
    (r'\.ffn\.layers\.1\.', '.ffn.fc2.'),
    (r'\.mlp\.', '.ffn.'),
    (r'^norm\.', 'norm3.'),
)
_NOT_WEIGHTS = re.compile(r'(head|neck|fc|classifier)\.|.*\.(relative_position_index|attn_mask)$')
_DOWNSAMPLER = re.compile(r'stages\.(\d+)\.(downsample\..*)')


def to_our_layout(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out classifier heads and cached masks. Our own keys pass unchanged."""
    renamed = {}
    for key, tensor in state.items():
        if not _NOT_WEIGHTS.match(key):
            for pattern, replacement in _RENAMES:
                key = re.sub(pattern, replacement, key)
            renamed[key] = tensor
    shift = int(any(key.startswith('stages.0.downsample.') for key in renamed))  # theirs end a stage; ours begin one
    unfolded = any('.w_msa.' in key for key in state)
    converted = {}
    for key, tensor in renamed.items():
        match = _DOWNSAMPLER.match(key)
        if match:
            key = f'stages.{int(match[1]) + shift}.{match[2]}'
            if unfolded:  # OpenMMLab merges patches in (channel, row, column) order; Swin in the reverse
                tensor = tensor.unflatten(-1, (-1, 2, 2)).transpose(-1, -3).flatten(-3)
        converted[key] = tensor
    return converted
