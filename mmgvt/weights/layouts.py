"""Converts the state-dict keys of other libraries' Swin and NAT to GVT's."""

from __future__ import annotations

import re
from typing import Callable, Collection, Dict, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from ..errors import CheckpointError

Tensors = Dict[str, Tensor]

# Matches a key of a block in any layout. Its one group is the prefix before the backbone's keys.
BLOCK_KEY = re.compile(
    r'(|.*?\.)(?:(?:stages|layers|levels)[._]\d+\.blocks\.\d+\.(?:norm[12]|local_mixer)'
    r'|features\.\d\.\d+\.norm1'  # torchvision
    r'|(?:swin\.)?encoder\.layers\.\d+\.blocks\.\d+\.layernorm_before)\.'  # transformers
)
_IGNORED_KEY = re.compile(r'(head|neck|fc|classifier|decoder)\.|(.*\.)?(relative_position_index|attn_mask|mask_token)$')
_UNSUPPORTED = {
    'Swin V2': r'\.(attn|w_msa|attention|attention\.self)\.logit_scale$',
    "transformers' NAT or DiNAT": r'encoder\.levels\.\d+\.layers\.',
}


class KeyLayout(NamedTuple):
    """Describes how one library names a backbone's tensors."""

    name: str
    marker: str  # a pattern that matches one of its keys, and no key of GVT or of a later layout
    renames: Sequence[tuple[str, str | Callable[[re.Match], str]]]
    rearrange: Callable[[Tensors], Tensors] = dict  # applied after the renames


def rename(key: str, renames: Sequence[tuple[str, str | Callable[[re.Match], str]]]) -> str:
    """Applies each (pattern, replacement) to the key in turn."""
    for pattern, replacement in renames:
        key = re.sub(pattern, replacement, key)
    return key


def _reorder_patch_merging(state: Tensors) -> Tensors:
    """OpenMMLab merges patches in (channel, row, column) order, and Swin in the reverse order."""
    return {
        key: tensor.unflatten(-1, (-1, 2, 2)).transpose(-1, -3).flatten(-3) if '.downsample.' in key else tensor
        for key, tensor in state.items()
    }


def _join_qkv(state: Tensors) -> Tensors:
    """transformers has separate query, key and value layers. An incomplete set stays, and is reported as unexpected."""
    for query in [key for key in state if '.local_mixer.q.' in key]:
        keys = [query.replace('.q.', f'.{part}.') for part in 'qkv']
        if all(key in state and state[key].shape == state[query].shape for key in keys):
            state[query.replace('.q.', '.qkv.')] = torch.cat([state.pop(key) for key in keys])
    return state


# In most layouts a downsampler ends a stage. In GVT, as in timm, it begins the next one.
_MOVE_DOWNSAMPLER = (r'^stages\.(\d+)\.downsample\.', lambda match: f'stages.{int(match[1]) + 1}.downsample.')
_COMMON = (
    (r'^patch_embed\.proj(ection)?\.', 'stem.conv1.'),
    (r'^patch_embed\.', 'stem.'),
    (r'^(layers|levels)[._]', 'stages.'),  # timm writes `layers_0` with features_only
    (r'\.attn\.(w_msa\.)?', '.local_mixer.'),
    (r'\.mlp\.', '.ffn.'),
    (r'^norm\.', 'norm3.'),  # a classifier's only output norm
)
_NAT = (
    (r'^patch_embed\.proj\.([01])\.', lambda match: f'stem.conv{int(match[1]) + 1}.'),
    (r'\.rpb$', '.relative_position_bias_table'),
)
_OPENMMLAB = ((r'\.ffn\.layers\.0\.0\.', '.ffn.fc1.'), (r'\.ffn\.layers\.1\.', '.ffn.fc2.'))
_TORCHVISION = (
    (r'^features\.0\.0\.', 'stem.conv1.'),
    (r'^features\.0\.2\.', 'stem.norm.'),
    (r'^features\.([1357])\.', lambda match: f'stages.{int(match[1]) // 2}.blocks.'),
    (r'^features\.([246])\.', lambda match: f'stages.{int(match[1]) // 2}.downsample.'),
    (r'\.mlp\.0\.', '.ffn.fc1.'),
    (r'\.mlp\.3\.', '.ffn.fc2.'),
)
_TRANSFORMERS = (  # its files have the first of two alternatives, and the state dicts of version 5 the second
    (r'^(swin\.)?(encoder\.)?', ''),
    (r'^embeddings\.(patch_embeddings\.)?', 'patch_embed.'),
    (r'\.layernorm_before\.', '.norm1.'),
    (r'\.layernorm_after\.', '.norm2.'),
    (r'\.attention\.(?:self\.)?([qkv])(uery|ey|alue|_proj)\.', r'.attn.\1.'),
    (r'\.attention\.(self|relative_position_bias)\.', '.attn.'),
    (r'\.attention\.(output\.dense|o_proj)\.', '.attn.proj.'),
    (r'\.intermediate\.dense\.', '.ffn.fc1.'),
    (r'\.output\.dense\.', '.ffn.fc2.'),
    (r'^layernorm\.', 'norm3.'),
    (r'^hidden_states_norms\.stage(\d)\.', lambda match: f'norm{int(match[1]) - 1}.'),
)
OPENMMLAB_SWIN = KeyLayout(
    "OpenMMLab's Swin", r'stages\..*\.w_msa\.', (*_OPENMMLAB, *_COMMON, _MOVE_DOWNSAMPLER), _reorder_patch_merging
)
LAYOUTS = (
    OPENMMLAB_SWIN,
    KeyLayout('NAT', r'levels[._]\d+\.blocks\.', (*_NAT, *_COMMON, _MOVE_DOWNSAMPLER)),
    KeyLayout('Swin', r'layers[._]0\.downsample\.', (*_COMMON, _MOVE_DOWNSAMPLER)),
    KeyLayout("timm's Swin", r'layers[._]\d+\.blocks\.', _COMMON),
    KeyLayout("torchvision's Swin", r'features\.1\.0\.attn\.', (*_TORCHVISION, *_COMMON)),
    KeyLayout(
        "transformers' Swin", r'.*\.layernorm_before\.', (*_TRANSFORMERS, *_COMMON, _MOVE_DOWNSAMPLER), _join_qkv
    ),
)


def require_known_layout(keys: Collection[str], source: str) -> None:
    """Raises unless the keys, under any prefix, include those of a GVT or of a model in `LAYOUTS`."""
    for name, pattern in _UNSUPPORTED.items():
        if any(re.search(pattern, key) for key in keys):
            raise CheckpointError(f'{source} holds {name}, which mmgvt cannot load')
    if not any(map(BLOCK_KEY.match, keys)):
        raise CheckpointError(
            f'{source} has no blocks in the key layout of GVT, {", ".join(layout.name for layout in LAYOUTS)}. '
            f'Its first keys are {list(keys)[:3]}.'
        )


def convert_keys(state: Mapping[str, Tensor]) -> tuple[Tensors, KeyLayout | None]:
    """Returns the tensors under GVT's keys, without heads and cached masks, and their layout if it was another."""
    weights = {key: tensor for key, tensor in state.items() if not _IGNORED_KEY.match(key)}
    for layout in LAYOUTS:
        if any(re.match(layout.marker, key) for key in weights):
            # transformers' backbone also has a classifier's norm, which it never uses. Its output norm must win.
            keys = sorted(weights, key=lambda key: key.startswith('hidden_states_norms.'))
            return layout.rearrange({rename(key, layout.renames): weights[key] for key in keys}), layout
    return weights, None
