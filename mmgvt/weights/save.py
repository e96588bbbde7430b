"""Writes weights to a file, with the metadata that tells their architecture."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Mapping, cast

import torch
from torch import nn

from ..utils.files import output
from ..utils.sharing import public_metadata
from .formats import StateDict, require_safetensors

WEIGHTS = "a backbone's inherited weights"  # a kind of output


def save_safetensors(state: StateDict, meta: Mapping[str, object], target: Path, kind: str) -> None:
    """Writes a safetensors file as an output of `kind`. `meta` must hold no secret and no local path."""
    modules = {name: public_metadata(entry) for name, entry in state._metadata.items()}
    header = json.dumps({'modules': modules, 'meta': meta}, default=lambda array: array.tolist())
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
        save_safetensors(cpu_state_dict(model), {}, target, WEIGHTS)
    else:
        with output(target, WEIGHTS) as partial:
            torch.save(dict(state_dict=cpu_state_dict(model)), partial)
