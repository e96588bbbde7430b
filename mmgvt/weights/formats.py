"""Reads torch and safetensors files without running code from them."""

from __future__ import annotations

import json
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

_ZIP_START, _PICKLE_START = b'PK\x03\x04', b'\x80'
_UNCHECKED_BYTES, _MAX_EXPANSION = 1 << 28, 32  # bytes, and times the file's size
_READ_SIZE = 1 << 20
MAX_DEPTH = 4  # of the dicts within dicts where tensors are looked for
_HEADER_LENGTH_BYTES = 8  # a safetensors file starts with these, and then with a JSON object

Checkpoint = Dict[str, Any]  # whatever a trainer saved

if TYPE_CHECKING:

    class StateDict(OrderedDict[str, Tensor]):
        """Maps keys to tensors. torch keeps each module's version, and a GVT its stamp, in `_metadata`."""

        _metadata: dict[str, dict[str, Any]]
else:
    StateDict = OrderedDict  # a subclass would put its own name in every pickle


class UnknownFormatError(CheckpointError):
    """A file is not in torch's or safetensors' format. It may be a web page that was sent instead of a download."""


def read_file(path: Path, source: str) -> Checkpoint:
    """Reads a local checkpoint, with its tensors on the CPU. Errors call the file `source`."""
    with open(path, 'rb') as file:
        start = file.read(_HEADER_LENGTH_BYTES + 1)
    try:
        if start[_HEADER_LENGTH_BYTES:] == b'{' and not start.startswith(_ZIP_START):
            checkpoint = _read_safetensors(path)
        elif len(start) <= _HEADER_LENGTH_BYTES:
            raise EOFError('it is empty or nearly so')
        elif _is_torch_data(path, start):
            checkpoint = torch.load(path, map_location='cpu', pickle_module=unpickle, weights_only=False)
        else:
            raise UnknownFormatError(f'{source} is not a torch or safetensors checkpoint (TorchScript is not accepted)')
    except unpickle.UnsafeObjectError as error:
        raise CheckpointError(
            f'{source} holds a pickled {error}, which could run code. It was refused and nothing was run. '
            'Ask its author for the tensors alone.'
        ) from None
    except (EOFError, RuntimeError, MemoryError, pickle.UnpicklingError, struct.error, zipfile.BadZipFile) as error:
        raise DamagedCheckpointError(f'{source} is truncated or damaged: {error}') from error
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f'{source} holds a {type(checkpoint).__name__}, not a dict of tensors')
    _check_expansion(_tensor_bytes(checkpoint), path)
    return checkpoint


def _check_expansion(claimed: int, path: Path) -> None:
    """Refuses a small file that claims to hold far more, and would fill the memory. Real weights hardly compress."""
    if claimed > max(_UNCHECKED_BYTES, _MAX_EXPANSION * path.stat().st_size):
        raise CheckpointError(f'{path} has {path.stat().st_size:,} bytes, and claims to hold {claimed:,}')


def _tensor_bytes(value: object, depth: int = 0) -> int:
    """Sums the sizes of the tensors, each of which may be a view that repeats a few stored numbers."""
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    inner = value.values() if isinstance(value, Mapping) and depth < MAX_DEPTH else ()
    return sum(_tensor_bytes(each, depth + 1) for each in inner)


def _is_torch_data(path: Path, start: bytes) -> bool:
    """Tells a plain torch file from TorchScript and tar archives, which torch.load opens without our unpickler."""
    if start.startswith(_ZIP_START):
        with zipfile.ZipFile(path) as archive:
            names = {name.partition('/')[2].lower() for name in archive.namelist()}
            _check_expansion(sum(entry.file_size for entry in archive.infolist()), path)
            _verify_checksums(archive)
        return 'data.pkl' in names and 'constants.pkl' not in names
    return start.startswith(_PICKLE_START) and not tarfile.is_tarfile(path)


def _verify_checksums(archive: zipfile.ZipFile) -> None:
    """Reads each member to its end, which verifies its checksum. torch ignores checksums, and may write them as 0."""
    for entry in archive.infolist():
        if entry.CRC:
            with archive.open(entry) as member:
                while member.read(_READ_SIZE):
                    pass


def require_safetensors() -> ModuleType:
    """Returns the safetensors package, with its torch module imported."""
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
    except (safetensors.SafetensorError, json.JSONDecodeError, RecursionError) as error:
        raise EOFError(error) from error
    state._metadata = header.get('modules', {})
    return {'state_dict': state, 'meta': header.get('meta', {})}
