"""A `pickle_module` for torch.load that builds tensors and plain data, and nothing else.

torch's own `weights_only` refuses mmengine's checkpoints, cannot be taught more classes before torch 2.4, and
could be bypassed before 2.6. This list works the same on every version.
"""

from __future__ import annotations

import pickle
from collections import Counter, OrderedDict
from typing import Any, BinaryIO

import numpy as np
import torch


class UnsafeObjectError(pickle.UnpicklingError):
    """The pickle names something that is not in `_ALLOWED`."""


class _Placeholder(dict):
    """Stands in for the log buffers and settings objects that trainers save beside the weights."""

    def __setstate__(self, state: object) -> None:
        pass


def _getattr(owner: object, name: str) -> None:
    if owner is not _Placeholder:  # mmengine's log buffers and one-cycle schedulers hold their own methods
        raise UnsafeObjectError(f'getattr(..., {name!r})')


def _dtype(code: object, *_: object) -> np.dtype:
    if not isinstance(code, str) or np.dtype(code).kind not in 'biufSU':
        raise UnsafeObjectError(f'numpy.dtype({code!r})')
    return np.dtype(code, copy=True)


_ALLOWED: dict[str, object] = {
    'collections.OrderedDict': OrderedDict,
    'collections.Counter': Counter,
    '__builtin__.set': set,
    '__builtin__.bytes': lambda: b'',
    '__builtin__.getattr': _getattr,
    '_codecs.encode': lambda text, _: text.encode('latin1'),
    'torch.Size': torch.Size,
    'torch.device': torch.device,
    'torch._utils._rebuild_tensor_v2': lambda *arguments: torch._utils._rebuild_tensor_v2(*arguments),
    'torch._utils._rebuild_parameter': lambda data, *_: data,
    'numpy.dtype': _dtype,
    'numpy.ndarray': None,
    'numpy.core.multiarray._reconstruct': lambda *_: np.empty(0),
    'numpy.core.multiarray.scalar': lambda dtype, data: np.frombuffer(data, dtype)[0],
    'argparse.Namespace': _Placeholder,
    'yacs.config.CfgNode': _Placeholder,
    'mmengine.config.config.ConfigDict': _Placeholder,
    'mmengine.logging.history_buffer.HistoryBuffer': _Placeholder,
    'mmengine.optim.scheduler.param_scheduler.OneCycleParamScheduler': _Placeholder,
    **{str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)},
}


class Unpickler(pickle.Unpickler):
    """Refuses every class and function that is not in `_ALLOWED`, and imports nothing."""

    def find_class(self, module: str, name: str) -> object:
        path = f'{module}.{name}'
        known = path.replace('numpy._core.', 'numpy.core.').replace('builtins.', '__builtin__.')
        if known not in _ALLOWED:
            raise UnsafeObjectError(path)
        return _ALLOWED[known]


def load(file: BinaryIO, **options: Any) -> object:
    return Unpickler(file, **options).load()
