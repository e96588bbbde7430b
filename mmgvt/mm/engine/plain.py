"""Making every checkpoint one that can be read without running code."""

from __future__ import annotations

import os
from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmengine.hooks import Hook

from ...weights import state_dict_of
from .checkpoints import DivergedError

if TYPE_CHECKING:
    from .runner import GVTRunner

_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


def _plain(value: object, left_out: list[str]) -> Any:
    """Tensors and plain data. A function is left out, since whoever loads the state has it already."""
    if isinstance(value, (np.generic, np.ndarray)):
        return _plain(value.tolist(), left_out)
    if isinstance(value, dict):
        return {_plain(key, left_out): _plain(item, left_out) for key, item in value.items() if not callable(item)}
    if isinstance(value, (list, tuple, set, frozenset, range, deque)):
        kind = tuple if isinstance(value, tuple) else set if isinstance(value, (set, frozenset)) else list
        return kind(_plain(item, left_out) for item in value)
    if type(value) in _PLAIN or torch.is_tensor(value):
        return value
    left_out += [] if isinstance(value, os.PathLike) else [type(value).__name__]
    return str(value)


class PlainCheckpointHook(Hook):
    """Leaves only tensors and plain data, which torch's `weights_only` accepts too, and adds what resuming checks."""

    priority = 'LOWEST'  # after every hook that adds to the checkpoint

    def before_save_checkpoint(self, runner: GVTRunner, checkpoint: dict) -> None:
        """Weights that are not finite are never saved."""
        for name, tensor in state_dict_of(checkpoint).items():
            if not tensor.isfinite().all():
                raise DivergedError(runner, f'{name} is no longer finite')
        info, meta = checkpoint['message_hub']['runtime_info'], checkpoint['meta']
        checkpoint['message_hub'] = dict(log_scalars={}, runtime_info=info, resumed_keys=dict.fromkeys(info, True))
        meta['recipe'] = runner.recipe and runner.recipe._asdict()
        dataset = runner.train_dataloader.dataset
        if category_ids := getattr(getattr(dataset, 'dataset', dataset), 'cat_ids', None):
            meta['dataset_meta'] = {**meta.get('dataset_meta', {}), 'category_ids': category_ids}
        left_out: list[str] = []
        checkpoint.update({key: _plain(part, left_out) for key, part in checkpoint.items() if 'state_dict' not in key})
        if left_out:
            runner.logger.warning(f'The checkpoint holds objects of {sorted(set(left_out))} as text')
