"""Fits a checkpoint's tensors to a GVT. Whatever is not a known, harmless difference is an error."""

from __future__ import annotations

import math
import os
import re
from typing import Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import CheckpointError
from ..network import GVT, stamp
from ..network.architecture import STAGES
from .layouts import BLOCK_KEY, to_our_layout
from .read import StateDict, read_checkpoint, state_dict_of

_KEYS_SHOWN = 4


def _some(keys: Iterable[str]) -> str:
    keys = list(keys)
    return ', '.join(keys[:_KEYS_SHOWN]) + (f' and {len(keys) - _KEYS_SHOWN} more' if len(keys) > _KEYS_SHOWN else '')


def require_match(wanted: Mapping[str, Tensor], found: Mapping[str, Tensor], source: str) -> None:
    """Raises unless `found` has exactly the keys and shapes of `wanted`, and no NaN."""
    shared = [key for key in wanted if key in found]
    reshaped = [key for key in shared if found[key].shape != wanted[key].shape]
    faults = {
        'Missing': [key for key in wanted if key not in found and not key.endswith('num_batches_tracked')],
        'Not in the model': [key for key in found if key not in wanted],
        'Other shape': [f'{key} {tuple(found[key].shape)} for {tuple(wanted[key].shape)}' for key in reshaped],
        'Holding NaN': [key for key in shared if found[key].isnan().any()],
    }
    if any(faults.values()):
        matched = len(shared) - len(reshaped)
        details = ' '.join(f'{fault}: {_some(keys)}.' for fault, keys in faults.items() if keys)
        raise CheckpointError(
            f'{source} does not fit: it matches {matched} of {len(wanted)} tensors ({100 * matched // len(wanted)}%). '
            f'{details}'
        )


def _resample(table: Tensor, like: Tensor) -> Tensor | None:
    """NAT's tables are (heads, side, side) and Swin's (side * side, heads)."""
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


def unit_layer_scales(network: GVT, metadata: stamp.Metadata) -> dict[str, Tensor]:
    """For the layer scales that the network has and its weights never had: ones, which keep their function."""
    scales = {key: re.fullmatch(r'stages\.(\d)\.blocks\.\d+\.gamma[12]', key) for key, _ in network.named_parameters()}
    lacking = [key for key, found in scales.items() if found and stamp.lacks_layer_scale(metadata, int(found[1]))]
    return {key: torch.ones_like(network.get_parameter(key)) for key in lacking}


def fit(
    network: GVT, state: Mapping[str, Tensor], metadata: stamp.Metadata, source: str
) -> tuple[dict[str, Tensor], str]:
    """A whole state dict for `network`, and one line that says where it came from and what was adapted.

    The network takes over the record of the weights' donor, and their way with small maps.
    """
    notes = stamp.compare(network.architecture, metadata, source)
    wanted, found = network.state_dict(), unit_layer_scales(network, metadata)
    state, layout = to_our_layout(state)
    if layout:
        notes.append(f'converted from the key layout of {layout}')
    is_of_a_dense_task = layout is not None and any(re.match(r'norm[0-2]\.', key) for key in state)
    for key, tensor in state.items():
        stage, norm = re.match(r'stages\.([0-3])\.', key), re.match(r'norm([0-3])\.', key)
        unused = int(stage[1]) >= len(network.stages) if stage else norm and int(norm[1]) not in network.out_indices
        if not unused:
            found[key] = tensor

    resampled = 0
    for key in wanted.keys() & found.keys():
        if found[key].shape == wanted[key].shape:
            continue
        if key.endswith('relative_position_bias_table') and (table := _resample(found[key], wanted[key])) is not None:
            found[key], resampled = table, resampled + 1
        elif key == 'stem.conv1.weight' and (stem := _adapt_stem(found[key], wanted[key])) is not None:
            notes.append(f'stem adapted from {found[key].shape[1]} to {stem.shape[1]} channels')
            found[key] = stem
    if resampled:
        notes.append(f'{resampled} bias tables resampled')

    earlier_norms = [f'norm{i}' for i in network.out_indices if i < STAGES - 1]  # a classifier has only the last
    new = [norm for norm in earlier_norms if not any(key.startswith(f'{norm}.') for key in found)]
    require_match({key: value for key, value in wanted.items() if key.split('.')[0] not in new}, found, source)
    if new:
        notes.append(f'new output norms: {", ".join(new)}')
    if rule := 'pad' if is_of_a_dense_task else 'fit' if layout else stamp.small_maps_of(metadata):
        network.adopt_small_maps(rule)
        notes += ["small maps are padded, as in the checkpoint's own toolbox"] * (rule == network.small_maps == 'pad')
    if donor := stamp.donor_of(metadata):
        network.donor = donor
        notes.append(f'made from {donor}, whose licence may apply')
    return {**wanted, **found}, '; '.join([f'GVT loaded {len(found)} tensors from {source}', *notes])


def _find_prefix(keys: Iterable[str], given: str | None, source: str) -> str:
    prefixes = sorted({match[1] for match in map(BLOCK_KEY.match, keys) if match})
    if given:
        chosen = [prefix for prefix in prefixes if f'.{given.strip(".")}.' in f'.{prefix}']
        if not chosen and given.strip('.') != 'backbone':  # configs pass that one out of habit
            raise CheckpointError(f'{source} has no backbone under prefix={given!r}; it has {prefixes}')
        prefixes = chosen or prefixes
    if len(prefixes) > 1:
        raise CheckpointError(f'{source} holds several backbones. Choose one with prefix=: {prefixes}')
    return prefixes[0] if prefixes else ''


def backbone_of(state: StateDict, prefix: str | None, source: str) -> StateDict:
    """The backbone's own tensors and stamp. `prefix` is needed only if `state` holds several backbones."""
    prefix = _find_prefix(state, prefix, source)
    own = StateDict((key[len(prefix) :], tensor) for key, tensor in state.items() if key.startswith(prefix))
    own._metadata = {'': state._metadata.get(prefix[:-1], {})}
    return own


def load_weights(network: GVT, source: str | os.PathLike, prefix: str | None = None) -> str:
    """Loads a GVT from a path, a URL or `hf-hub:OWNER/NAME`, and returns a line for the log.

    The checkpoint may be a backbone's or a whole model's. `prefix` is needed only if it holds several backbones.
    """
    return load_state(network, state_dict_of(read_checkpoint(source)), str(source), prefix)


def load_state(network: GVT, state: StateDict, source: str, prefix: str | None = None) -> str:
    """As `load_weights`, from tensors that were read from `source`."""
    own = backbone_of(state, prefix, source)
    fitted, summary = fit(network, own, own._metadata[''], source)
    network.load_state_dict(fitted)
    return summary
