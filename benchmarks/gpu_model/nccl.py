"""Process groups that call themselves 'nccl', and send the tensors behind the pretended GPUs' through gloo."""

from __future__ import annotations

import atexit
import time
from contextlib import contextmanager
from typing import Iterator
from unittest import mock

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

_SECONDS_TO_LET_GO = 0.5
_new_group, _device_for_objects = c10d._new_process_group_helper, c10d._get_object_coll_device
_nccl_groups: set[str] = set()


def _new_gloo_group(size: int, rank: int, ranks: list[int], backend: str, *rest: object, **named: object) -> tuple:
    if backend != 'nccl':
        return _new_group(size, rank, ranks, backend, *rest, **named)
    named.update(backend_options=None, device_id=None)
    group, store = _new_group(size, rank, ranks, 'gloo', *rest, **named)
    if isinstance(group, ProcessGroup):  # or this rank is not in it
        c10d._world.pg_map[group] = backend, store
        _nccl_groups.add(group.group_name)
        atexit.unregister(time.sleep)
        atexit.register(time.sleep, _SECONDS_TO_LET_GO)  # gloo's threads abort if Python ends while they hold tensors
    return group, store


def _gpu_for_objects(group: ProcessGroup | None = None) -> str:
    return 'cuda' if (group or c10d._get_default_group()).group_name in _nccl_groups else _device_for_objects(group)


def check_collective(arguments: tuple, tensors: list[Tensor]) -> None:
    """Raises as NCCL does if a collective operator on one of its groups was given a CPU tensor."""
    group = next(x for x in arguments if isinstance(x, torch.ScriptObject))
    if ProcessGroup.unbox(group).group_name in _nccl_groups and not all(x.is_cuda for x in tensors):
        raise RuntimeError('No backend type associated with device type cpu')


@contextmanager
def served_by_gloo() -> Iterator[None]:
    """Within this context, `backend='nccl'` makes a group that gloo serves."""
    with mock.patch.multiple(c10d, _new_process_group_helper=_new_gloo_group, _get_object_coll_device=_gpu_for_objects):
        yield
