"""From a path, a work folder, a URL or `hf-hub:OWNER/NAME` to a local file."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import torch

from ..errors import CheckpointError, DownloadError
from .work_dir import checkpoint_in


def locate(source: str | os.PathLike) -> Path:
    """Downloads the file if it must, into the usual caches."""
    name = os.fspath(source)
    try:
        if name.startswith(('hf-hub:', 'hf_hub:')):
            return _from_hub(name[len('hf-hub:') :])
        if name.startswith(('http://', 'https://')):
            return _from_url(name)
    except OSError as error:
        raise DownloadError(f'Cannot download {name}: {error}') from error
    if '://' in name:
        raise CheckpointError(f'{name}: give a path, an http(s) URL or hf-hub:OWNER/NAME')
    path = Path(name).expanduser()
    if path.is_dir():
        return checkpoint_in(path)
    if not path.is_file():
        raise CheckpointError(f'There is no checkpoint file at {name}')
    return path


def _from_hub(repository: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import HFValidationError
    except ImportError as error:
        raise DownloadError('hf-hub: sources need `pip install huggingface_hub safetensors`.') from error
    name, _, revision = repository.partition('@')
    try:
        return Path(hf_hub_download(name, 'model.safetensors', revision=revision or None))
    except HFValidationError as error:
        raise CheckpointError(f'hf-hub:{repository} is not OWNER/NAME or OWNER/NAME@REVISION: {error}') from error


def _from_url(url: str) -> Path:
    # Named by the whole URL: many different checkpoints are called model.pth.
    path = Path(torch.hub.get_dir(), 'checkpoints', f'mmgvt-{hashlib.sha256(url.encode()).hexdigest()[:16]}')
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path))
    return path
