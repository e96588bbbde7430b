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
from types import ModuleType
from typing import TYPE_CHECKING, Any, Dict, Mapping

import torch
from torch import Tensor

from ..errors import CheckpointError, DamagedCheckpointError
from . import unpickle
from .locate import locate

_WRAPPERS = ('state_dict', 'model', 'module', 'model_state_dict', 'state_dict_ema', 'model_ema', 'net')
_ZIP_START, _PICKLE_START = b'PK\x03\x04', b'\x80'
_ALWAYS_PLAUSIBLE, _MOST_EXPANSION = 1 << 28, 32  # bytes, and times the file's size
_READ_SIZE = 1 << 20
_DEEPEST_TENSOR = 4  # dicts within dicts
_HEADER_LENGTH_BYTES = 8  # a safetensors file starts with these, and then with a JSON object

Checkpoint = Dict[str, Any]  # whatever a trainer saved

if TYPE_CHECKING:

    class StateDict(OrderedDict[str, Tensor]):
        """Tensors by key, with each module's stamps in the attribute where torch keeps them."""

        _metadata: dict[str, dict[str, Any]]
else:
    StateDict = OrderedDict  # a subclass would put its own name in every pickle


def read_checkpoint(source: str | os.PathLike) -> Checkpoint:
    """Reads a path, a URL or `hf-hub:OWNER/NAME`. Its tensors go on the CPU."""
    path = locate(source)
    with open(path, 'rb') as file:
        start = file.read(_HEADER_LENGTH_BYTES + 1)
    try:
        if start[_HEADER_LENGTH_BYTES:] == b'{' and not start.startswith(_ZIP_START):
            checkpoint = _read_safetensors(path)
        elif len(start) <= _HEADER_LENGTH_BYTES:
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
    except (EOFError, RuntimeError, MemoryError, pickle.UnpicklingError, struct.error, zipfile.BadZipFile) as error:
        raise DamagedCheckpointError(f'{source} is truncated or damaged: {error}') from error
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f'{source} holds a {type(checkpoint).__name__}, not a dict of tensors')
    _require_plausible(_bytes_claimed(checkpoint), path)
    return checkpoint


def _require_plausible(claimed: int, path: Path) -> None:
    """Weights hardly compress. A small file that claims to hold far more would only fill the memory."""
    if claimed > max(_ALWAYS_PLAUSIBLE, _MOST_EXPANSION * path.stat().st_size):
        raise CheckpointError(f'{path} has {path.stat().st_size:,} bytes, and claims to hold {claimed:,}')


def _bytes_claimed(value: object, depth: int = 0) -> int:
    """A tensor may be a view that repeats a few stored numbers any number of times."""
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    inner = value.values() if isinstance(value, Mapping) and depth < _DEEPEST_TENSOR else ()
    return sum(_bytes_claimed(each, depth + 1) for each in inner)


def _is_torch_data(path: Path, start: bytes) -> bool:
    """torch.load also opens TorchScript and tar archives, and would do so outside our unpickler."""
    if start.startswith(_ZIP_START):
        with zipfile.ZipFile(path) as archive:
            names = {name.partition('/')[2].lower() for name in archive.namelist()}
            _require_plausible(sum(entry.file_size for entry in archive.infolist()), path)
            _require_intact(archive)
        return 'data.pkl' in names and 'constants.pkl' not in names
    return start.startswith(_PICKLE_START) and not tarfile.is_tarfile(path)


def _require_intact(archive: zipfile.ZipFile) -> None:
    """torch.load ignores the checksums, which reading a member to its end verifies. torch can be told to write 0."""
    for entry in archive.infolist():
        if entry.CRC:
            with archive.open(entry) as member:
                while member.read(_READ_SIZE):
                    pass


def require_safetensors() -> ModuleType:
    """The safetensors package, with its torch module."""
    try:
        import safetensors.torch
    except ImportError as error:
        raise CheckpointError('safetensors files need `pip install safetensors`') from error
    return safetensors


def _read_safetensors(path: Path) -> Checkpoint:
    safetensors = require_safetensors()
    try:
        with safetensors.safe_open(str(path), 'pt') as file:
            state = StateDict((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118
            header = json.loads((file.metadata() or {}).get('mmgvt', '{}'))
    except safetensors.SafetensorError as error:
        raise EOFError(error) from error
    state._metadata = header.get('modules', {})
    return {'state_dict': state, 'meta': header.get('meta', {})}


def dataset_meta_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What the trainer recorded of the classes. The toolboxes' older releases wrote its keys in capitals."""
    meta = checkpoint.get('meta') or {}
    older = {key.lower(): meta[key] for key in ('CLASSES', 'PALETTE') if meta.get(key) is not None}
    return {**older, **{key.lower(): value for key, value in (meta.get('dataset_meta') or {}).items()}}


def state_dict_of(checkpoint: Mapping[str, Any]) -> StateDict:
    """The tensors inside whatever wrappers the trainer put round them."""
    for wrapper in _WRAPPERS:
        if isinstance(checkpoint.get(wrapper), Mapping):
            return state_dict_of(checkpoint[wrapper])
    state = StateDict((str(key), value) for key, value in checkpoint.items() if torch.is_tensor(value))
    state._metadata = getattr(checkpoint, '_metadata', {})
    return state
