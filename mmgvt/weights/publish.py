"""Strips a training checkpoint to a safetensors file: the weights, the architecture and the class names."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Mapping, cast

import torch
from torch import nn

from ..errors import CheckpointError
from ..utils.files import output
from ..utils.sharing import public_metadata
from .layouts import BLOCK_KEY
from .read import StateDict, dataset_meta_of, read_checkpoint, require_safetensors, state_dict_of
from .work_dir import checkpoint_for

PUBLISHED, WEIGHTS = 'a published model', "a backbone's inherited weights"  # kinds of output
_OF_THE_CLASSES = ('classes', 'palette', 'labels', 'reduce_zero_label', 'category_ids')


def publish(source: str | Path, out: str | Path | None = None) -> Path:
    """Writes `out`, by default the checkpoint's name with .safetensors, and returns it.

    The config, paths, logs and optimiser state are left behind.
    """
    source = checkpoint_for(None, source)
    target = Path(out or Path(source).with_suffix('.safetensors'))
    if target.exists():  # even one of ours, which may be the only copy of other weights
        raise CheckpointError(f'{target} exists already')
    checkpoint = read_checkpoint(source)
    state = state_dict_of(checkpoint)
    if not any(map(BLOCK_KEY.match, state)):
        raise CheckpointError(f'{source} has no blocks of a GVT, a Swin or a NAT')
    meta = {
        'dataset_meta': {key: value for key, value in dataset_meta_of(checkpoint).items() if key in _OF_THE_CLASSES}
    }
    _save_safetensors(state, meta, target, PUBLISHED)
    return target


def _save_safetensors(state: StateDict, meta: Mapping[str, object], target: Path, kind: str) -> None:
    modules = {name: public_metadata(entry) for name, entry in state._metadata.items()}
    header = json.dumps({'modules': modules, 'meta': public_metadata(meta)}, default=lambda array: array.tolist())
    tensors = {key: tensor.contiguous().clone() for key, tensor in state.items()}
    with output(target, kind) as partial:
        partial.write_bytes(require_safetensors().torch.save(tensors, {'format': 'pt', 'mmgvt': header}))


def state_on_the_cpu(model: nn.Module) -> StateDict:
    """A model's tensors, with their stamps."""
    state = cast(StateDict, model.state_dict())
    state.update({key: tensor.cpu() for key, tensor in state.items()})
    return state


def save_weights(model: nn.Module, target: Path) -> None:
    """Writes a model's weights as an output: as safetensors if that is the suffix, or else as torch saves them."""
    if target.suffix == '.safetensors':
        _save_safetensors(state_on_the_cpu(model), {}, target, WEIGHTS)
    else:
        with output(target, WEIGHTS) as partial:
            torch.save(dict(state_dict=state_on_the_cpu(model)), partial)
