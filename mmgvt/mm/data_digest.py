"""A digest of a dataset's content, which shows when results that depend on that data are out of date."""

from __future__ import annotations

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_FILES = ('img_path', 'seg_map_path')
_LABELS = ('instances', 'gt_label', 'label', 'reduce_zero_label', 'label_map')
_READERS = 8  # threads, which mostly wait for the disk


def _sample_digest(info: dict[str, Any]) -> bytes:
    digest = hashlib.sha256(repr([info.get(key) for key in _LABELS]).encode())
    for name in filter(None, map(info.get, _FILES)):
        path = Path(name)
        digest.update(path.read_bytes() if path.is_file() else ascii(name).encode())  # an object store's key
    return digest.digest()


def dataset_digest(dataset: Any, max_samples: int | None = None) -> str:
    """Returns a digest of a dataset's images and labels, which does not depend on where the files are.

    Args:
        dataset: One of mmengine's datasets, or a wrapper around one. For any other, only the length counts.
        max_samples: The most samples to read, evenly spaced. By default, it reads all.
    """
    length = len(dataset)
    stride = -(-length // max_samples) if max_samples else 1
    indices = range(0, length if hasattr(dataset, 'get_data_info') else 0, max(1, stride))
    with ThreadPoolExecutor(_READERS) as pool:
        samples = sorted(pool.map(lambda index: _sample_digest(dataset.get_data_info(index)), indices))
    return hashlib.sha256(b''.join([str(length).encode(), *samples])).hexdigest()[:16]
