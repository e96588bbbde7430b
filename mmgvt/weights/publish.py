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
from .formats import StateDict, require_safetensors
from .layouts import require_known_layout
from .read import dataset_meta_of, read_checkpoint, state_dict_of
from .work_dir import checkpoint_for

PUBLISHED, WEIGHTS = 'a published model', "a backbone's inherited weights"  # kinds of output
_CLASS_KEYS = ('classes', 'palette', 'labels', 'reduce_zero_label', 'category_ids')


def publish(source: str | Path, out: str | Path | None = None) -> Path:
    """Writes a checkpoint's weights and class names as a safetensors file, and returns the file's path.

    `out` defaults to the checkpoint's name with .safetensors. The config, paths, logs and optimiser state are left out.
    """
    source = checkpoint_for(None, source)
    target = Path(out or Path(source).with_suffix('.safetensors'))
    if target.exists():  # even one of ours, which may be the only copy of other weights
        raise CheckpointError(f'{target} exists already')
    checkpoint = read_checkpoint(source)
    state = state_dict_of(checkpoint)
    require_known_layout(state, str(source))
    meta = {'dataset_meta': {key: value for key, value in dataset_meta_of(checkpoint).items() if key in _CLASS_KEYS}}
    _save_safetensors(state, meta, target, PUBLISHED)
    return target


def _save_safetensors(state: StateDict, meta: Mapping[str, object], target: Path, kind: str) -> None:
    modules = {name: public_metadata(entry) for name, entry in state._metadata.items()}
    header = json.dumps({'modules': modules, 'meta': public_metadata(meta)}, default=lambda array: array.tolist())
    tensors = {key: tensor.contiguous().clone() for key, tensor in state.items()}
    with output(target, kind) as partial:
        partial.write_bytes(require_safetensors().torch.save(tensors, {'format': 'pt', 'mmgvt': header}))


def cpu_state_dict(model: nn.Module) -> StateDict:
    """Returns the model's state dict with its tensors on the CPU, and with its `_metadata`."""
    state = cast(StateDict, model.state_dict())
    state.update({key: tensor.cpu() for key, tensor in state.items()})
    return state


def save_weights(model: nn.Module, target: Path) -> None:
    """Writes a model's weights: as safetensors if `target` has that suffix, or else with `torch.save`."""
    if target.suffix == '.safetensors':
        _save_safetensors(cpu_state_dict(model), {}, target, WEIGHTS)
    else:
        with output(target, WEIGHTS) as partial:
            torch.save(dict(state_dict=cpu_state_dict(model)), partial)
