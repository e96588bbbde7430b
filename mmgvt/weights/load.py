"""Loads a checkpoint's tensors into a GVT. Any difference that is not known to be harmless is an error."""

from __future__ import annotations

import math
import os
import re
import warnings
from typing import Collection, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import CheckpointError
from ..network import GVT, stamp
from ..network.architecture import STAGES
from .layouts import BLOCK_KEY, OPENMMLAB_SWIN, KeyLayout, Tensors, convert_keys, require_known_layout
from .read import StateDict, read_checkpoint, state_dict_of

_KEYS_SHOWN = 4


def _abridged(keys: list[str]) -> str:
    return ', '.join(keys[:_KEYS_SHOWN]) + (f' and {len(keys) - _KEYS_SHOWN} more' if len(keys) > _KEYS_SHOWN else '')


def require_match(expected: Mapping[str, Tensor], found: Mapping[str, Tensor], source: str) -> None:
    """Raises unless `found` has exactly the keys and shapes of `expected`, and no NaN."""
    shared = [key for key in expected if key in found]
    misshapen = [key for key in shared if found[key].shape != expected[key].shape]
    problems = {
        'Missing': [key for key in expected if key not in found and not key.endswith('num_batches_tracked')],
        'Unexpected': [key for key in found if key not in expected],
        'Wrong shape': [f'{key} {tuple(found[key].shape)} for {tuple(expected[key].shape)}' for key in misshapen],
        'With NaN': [key for key in shared if found[key].isnan().any()],
    }
    if any(problems.values()):
        matched, total = len(shared) - len(misshapen), len(expected)
        details = ' '.join(f'{problem}: {_abridged(keys)}.' for problem, keys in problems.items() if keys)
        raise CheckpointError(
            f'{source} does not fit: it matches {matched} of {total} tensors ({100 * matched // total}%). {details}'
        )


def _resample_bias_table(table: Tensor, like: Tensor) -> Tensor | None:
    """Resizes a table to the shape of `like`: (heads, side, side) for NAT, and (side * side, heads) for Swin."""
    if table.dim() == like.dim() == 3 and len(table) == len(like):
        return F.interpolate(table[None].float(), like.shape[1:], mode='bicubic')[0]
    if table.dim() == like.dim() == 2 and table.shape[1] == like.shape[1]:
        old, new = math.isqrt(len(table)), math.isqrt(len(like))
        if old * old == len(table):
            return F.interpolate(table.t().reshape(1, -1, old, old).float(), new, mode='bicubic')[0].flatten(1).t()
    return None


def _adapt_stem(weight: Tensor, like: Tensor) -> Tensor | None:
    """Shares the filters among the new channels, so that a grey image gives the response that it gave before."""
    if weight.dim() != 4 or (len(weight), weight.shape[2:]) != (len(like), like.shape[2:]):
        return None
    old, new = weight.shape[1], like.shape[1]
    pairs = torch.zeros(old, new)
    pairs[torch.arange(max(old, new)) % old, torch.arange(max(old, new)) % new] = 1
    return torch.einsum('oiyx,in->onyx', weight.float(), (pairs / pairs.sum(1, keepdim=True)).to(weight.device))


def unit_layer_scales(network: GVT, metadata: stamp.Metadata) -> Tensors:
    """Returns ones for each layer scale that the network has and the checkpoint's model did not have."""
    scales = {key: re.fullmatch(r'stages\.(\d)\.blocks\.\d+\.gamma[12]', key) for key, _ in network.named_parameters()}
    lacking = [key for key, match in scales.items() if match and stamp.lacks_layer_scale(metadata, int(match[1]))]
    return {key: torch.ones_like(network.get_parameter(key)) for key in lacking}


def _small_maps(network: GVT, layout: KeyLayout, keys: Collection[str], metadata: stamp.Metadata, source: str) -> str:
    """Returns how the model that saved `keys` treats small maps: 'fit' for a classifier, 'pad' for a dense task.

    A library's dense backbone has numbered output norms, and its classifier has not. But mmpretrain's classifier has
    the very keys of mmdet's and mmseg's backbone. Only the module's version, which torch records, tells those apart.
    """
    if not any(re.match(r'norm\d\.|hidden_states_norms\.', key) for key in keys):
        return 'fit'
    if layout is not OPENMMLAB_SWIN:
        return 'pad'
    if 'version' in metadata:
        return 'pad' if metadata['version'] == 1 else 'fit'
    guess = 'pad' if any(re.match(r'norm[0-2]\.', key) for key in keys) else 'fit'
    if not network._chosen_small_maps:
        warnings.warn(
            f'{source} does not record which toolbox saved it, so small_maps={guess!r} is a guess. Give the backbone '
            "small_maps='pad' if it was mmdet or mmseg, and small_maps='fit' if it was mmpretrain.",
            stacklevel=2,
        )
    return guess


def _is_used(network: GVT, key: str) -> bool:
    """Tells whether the network has the stage or the output norm that a key belongs to."""
    stage, norm = re.match(r'stages\.([0-3])\.', key), re.match(r'norm([0-3])\.', key)
    return int(stage[1]) < len(network.stages) if stage else not norm or int(norm[1]) in network.out_indices


def adapt_state_dict(
    network: GVT, state: Mapping[str, Tensor], metadata: stamp.Metadata, source: str
) -> tuple[Tensors, str]:
    """Adapts a backbone's tensors to `network`, and returns a complete state dict and a line for the log.

    It also sets the network's `donor` and `small_maps` to those of the weights.
    """
    notes = stamp.compare(network.architecture, metadata, source)
    require_known_layout(state, source)
    converted, layout = convert_keys(state)
    expected, found = network.state_dict(), unit_layer_scales(network, metadata)
    found.update({key: tensor for key, tensor in converted.items() if _is_used(network, key)})

    resampled = 0
    for key in [key for key in expected if key in found and found[key].shape != expected[key].shape]:
        if key.endswith('_bias_table') and (table := _resample_bias_table(found[key], expected[key])) is not None:
            found[key], resampled = table, resampled + 1
        elif key == 'stem.conv1.weight' and (stem := _adapt_stem(found[key], expected[key])) is not None:
            notes.append(f'stem adapted from {found[key].shape[1]} to {stem.shape[1]} channels')
            found[key] = stem
    if resampled:
        notes.append(f'{resampled} bias tables resampled')

    earlier_norms = [f'norm{i}' for i in network.out_indices if i < STAGES - 1]  # a classifier has only the last
    new = [norm for norm in earlier_norms if not any(key.startswith(f'{norm}.') for key in found)]
    require_match({key: value for key, value in expected.items() if key.split('.')[0] not in new}, found, source)
    if new:
        notes.append(f'new output norms: {", ".join(new)}')
    if rule := _small_maps(network, layout, state, metadata, source) if layout else stamp.small_maps_of(metadata):
        network.adopt_small_maps(rule)
    if layout:
        notes.append(f'converted from the key layout of {layout.name}, with small_maps={network.small_maps!r}')
    if donor := stamp.donor_of(metadata):
        network.donor = donor
        notes.append(f'made from {donor}, whose licence may apply')
    return {**expected, **found}, '; '.join([f'GVT loaded {len(found)} tensors from {source}', *notes])


def backbone_of(state: StateDict, prefix: str | None, source: str) -> StateDict:
    """Returns the backbone's tensors and metadata. `prefix` is needed only if `state` holds several backbones."""
    require_known_layout(state, source)
    prefixes = sorted({match[1] for match in map(BLOCK_KEY.match, state) if match})
    if prefix:
        chosen = [each for each in prefixes if f'.{prefix.strip(".")}.' in f'.{each}']
        if not chosen and prefix.strip('.') != 'backbone':  # configs pass that one out of habit
            raise CheckpointError(f'{source} has no backbone under prefix={prefix!r}; it has {prefixes}')
        prefixes = chosen or prefixes
    if len(prefixes) > 1:
        raise CheckpointError(f'{source} holds several backbones. Choose one with prefix=: {prefixes}')
    prefix = prefixes[0]
    backbone = StateDict((key[len(prefix) :], tensor) for key, tensor in state.items() if key.startswith(prefix))
    backbone._metadata = {'': state._metadata.get(prefix[:-1], {})}
    return backbone


def load_weights(network: GVT, source: str | os.PathLike, prefix: str | None = None) -> str:
    """Loads a GVT from a path, a work folder, a URL or `hf-hub:OWNER/NAME`, and returns a line for the log.

    The checkpoint may be a backbone's or a whole model's. `prefix` is needed only if it holds several backbones. It
    may begin with the name of the dict that holds the one to load, such as 'teacher' or 'state_dict_ema'.
    """
    checkpoint = read_checkpoint(source)
    state, (wrapper, _, rest) = state_dict_of(checkpoint), (prefix or '').partition('.')
    if not any(key.startswith(f'{wrapper}.') for key in state) and (named := state_dict_of(checkpoint.get(wrapper))):
        state, prefix = named, rest
    return load_state(network, state, str(source), prefix)


def load_state(network: GVT, state: StateDict, source: str, prefix: str | None = None) -> str:
    """Loads a GVT from tensors that were read from `source`, and returns a line for the log."""
    backbone = backbone_of(state, prefix, source)
    adapted, summary = adapt_state_dict(network, backbone, backbone._metadata[''], source)
    network.load_state_dict(adapted)
    return summary
