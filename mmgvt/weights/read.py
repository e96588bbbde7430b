"""Reads a checkpoint from any source, and finds its state dict and class names."""

from __future__ import annotations

import os
from typing import Any, Mapping

import torch

from .formats import MAX_DEPTH, Checkpoint, StateDict, read_file
from .layouts import BLOCK_KEY
from .locate import locate

_USUAL_WRAPPERS = ('state_dict', 'model', 'module', 'model_state_dict', 'state_dict_ema', 'model_ema', 'net')


def read_checkpoint(source: str | os.PathLike) -> Checkpoint:
    """Reads a path, a work folder, a URL or `hf-hub:OWNER/NAME`, with the tensors on the CPU."""
    return read_file(locate(source), str(source))


def dataset_meta_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns what the checkpoint records of its classes. The toolboxes' older releases wrote the keys in capitals."""
    meta = checkpoint.get('meta') or {}
    older = {key.lower(): meta[key] for key in ('CLASSES', 'PALETTE') if meta.get(key) is not None}
    return {**older, **{key.lower(): value for key, value in (meta.get('dataset_meta') or {}).items()}}


def state_dict_of(checkpoint: object, max_depth: int = MAX_DEPTH) -> StateDict:
    """Returns the model's tensors from inside whatever dicts the trainer wrapped them in.

    A usual wrapper, such as `state_dict`, comes first, and then any dict that holds a backbone. If several dicts do, as
    in `dict(student=..., teacher=...)`, their names become prefixes of the keys.
    """
    entries = checkpoint if isinstance(checkpoint, Mapping) and max_depth else {}
    for wrapper in _USUAL_WRAPPERS:
        if state := state_dict_of(entries[wrapper], max_depth - 1) if wrapper in entries else None:
            return state
    state = StateDict((str(key), value) for key, value in entries.items() if torch.is_tensor(value))
    state._metadata = dict(getattr(entries, '_metadata', {}))
    if any(map(BLOCK_KEY.match, state)):
        return state
    nested = {name: state_dict_of(value, max_depth - 1) for name, value in entries.items()}
    models = {name: model for name, model in nested.items() if any(map(BLOCK_KEY.match, model))}
    if len(models) == 1:
        return models.popitem()[1]
    for name, model in models.items():
        state.update({f'{name}.{key}': tensor for key, tensor in model.items()})
        state._metadata.update({f'{name}.{module}'.rstrip('.'): entry for module, entry in model._metadata.items()})
    return state
