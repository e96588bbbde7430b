"""Turns a path, a work folder, a URL or `hf-hub:OWNER/NAME` into a local file. Only a download that reads is cached."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from ..errors import CheckpointError, DamagedCheckpointError, DownloadError
from .formats import UnknownFormatError, read_file
from .work_dir import checkpoint_in, is_remote

_BAD_DOWNLOAD = (DamagedCheckpointError, UnknownFormatError)


def locate(source: str | os.PathLike) -> Path:
    """Returns the checkpoint's file. A remote one is downloaded into torch's or Hugging Face's cache."""
    name = os.fspath(source)
    if is_remote(name):
        try:
            return _from_url(name) if name.startswith('http') else _from_hub(name)
        except _BAD_DOWNLOAD as error:
            raise DownloadError(f'The download was not kept: {error}.') from error
        except CheckpointError:
            raise
        except Exception as error:  # urllib, requests and httpx have no base class of errors in common
            raise DownloadError(f'Cannot download {name}: {error}') from error
    if '://' in name:
        raise CheckpointError(f'{name}: give a path, an http(s) URL or hf-hub:OWNER/NAME')
    path = Path(name).expanduser()
    if path.is_dir():
        return checkpoint_in(path)
    if not path.is_file():
        raise CheckpointError(f'There is no checkpoint file at {name}')
    return path


def _download_from_hub(source: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import EntryNotFoundError, HFValidationError
    except ImportError as error:
        raise DownloadError('hf-hub: sources need `pip install huggingface_hub safetensors`.') from error
    repository, _, revision = source[len('hf-hub:') :].partition('@')
    try:
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(repository, 'model.safetensors', revision=revision or None))
        return Path(hf_hub_download(repository, 'pytorch_model.bin', revision=revision or None))
    except EntryNotFoundError as error:
        raise DownloadError(f'Cannot download model.safetensors or pytorch_model.bin of {source}: {error}') from error
    except HFValidationError as error:
        raise CheckpointError(f'{source} is not hf-hub:OWNER/NAME or hf-hub:OWNER/NAME@REVISION: {error}') from error


def _from_hub(source: str, retry: bool = True) -> Path:
    path = _download_from_hub(source)
    try:
        read_file(path, source)
    except _BAD_DOWNLOAD:
        for file in path.resolve(), path:  # the cached file is a link to a blob
            file.unlink(missing_ok=True)
        if not retry:
            raise
        return _from_hub(source, retry=False)  # the bad file may have been cached earlier
    return path


def _from_url(url: str) -> Path:
    # The name comes from the whole URL, because many different checkpoints are called model.pth.
    path = Path(torch.hub.get_dir(), 'checkpoints', f'mmgvt-{hashlib.sha256(url.encode()).hexdigest()[:16]}')
    with suppress(FileNotFoundError, CheckpointError):
        read_file(path, url)
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        download = Path(folder, path.name)
        torch.hub.download_url_to_file(url, str(download))
        read_file(download, url)
        return download.replace(path)
