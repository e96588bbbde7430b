"""Reads torch and safetensors files without running code from them."""

from __future__ import annotations

import json
import os
import pickle
import struct
import tarfile
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, Mapping

import torch

from ..errors import CheckpointError, DamagedCheckpointError
from . import unpickle
from .locate import locate

_WRAPPERS = ('state_dict', 'model', 'module', 'model_state_dict', 'state_dict_ema', 'model_ema', 'net')


def read_checkpoint(source: str | os.PathLike) -> dict[str, Any]:
    path = locate(source)
    with open(path, 'rb') as file:
        start = file.read(9)
    try:
        if start[8:] == b'{' and not start.startswith(b'PK\x03\x04'):
            checkpoint = _read_safetensors(path)
        elif len(start) < 9:
            raise EOFError('it has next to no content')
        elif _is_torch_data(path, start):
            checkpoint = torch.load(path, map_location='cpu', pickle_module=unpickle, weights_only=False)
        else:
            raise CheckpointError(f'{source} is not a torch or safetensors checkpoint (TorchScript is not accepted)')
    except unpickle.ForeignObject as error:
        raise CheckpointError(
            f'{source} holds a pickled {error}, which could run code. It was refused and nothing was run. '
            'Ask its author for the tensors alone.'
        ) from None
    except (EOFError, RuntimeError, pickle.UnpicklingError, struct.error, zipfile.BadZipFile) as error:
        raise DamagedCheckpointError(f'{source} is truncated or damaged: {error}') from error
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f'{source} holds a {type(checkpoint).__name__}, not a dict of tensors')
    return checkpoint


def _is_torch_data(path: Path, start: bytes) -> bool:
    """torch.load also opens TorchScript and tar archives, and would do so outside our unpickler."""
    if start.startswith(b'PK\x03\x04'):
        with zipfile.ZipFile(path) as archive:
            names = {name.partition('/')[2].lower() for name in archive.namelist()}
        return 'data.pkl' in names and 'constants.pkl' not in names
    return start.startswith(b'\x80') and not tarfile.is_tarfile(path)


def require_safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise CheckpointError('safetensors files need `pip install safetensors`') from error
    return safetensors


def _read_safetensors(path: Path) -> dict[str, Any]:
    safetensors = require_safetensors()
    try:
        with safetensors.safe_open(str(path), 'pt') as file:
            state: Any = OrderedDict((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118
            header = json.loads((file.metadata() or {}).get('mmgvt', '{}'))
    except safetensors.SafetensorError as error:
        raise EOFError(error) from error
    state._metadata = header.get('modules', {})
    return {'state_dict': state, 'meta': header.get('meta', {})}


def state_dict_of(checkpoint: Mapping[str, Any]) -> Any:
    """The tensors inside whatever wrappers the trainer put round them."""
    for wrapper in _WRAPPERS:
        if isinstance(checkpoint.get(wrapper), Mapping):
            return state_dict_of(checkpoint[wrapper])
    state: Any = OrderedDict((str(key), value) for key, value in checkpoint.items() if torch.is_tensor(value))
    state._metadata = getattr(checkpoint, '_metadata', {})
    return state
