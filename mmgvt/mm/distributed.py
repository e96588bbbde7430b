"""Running on several ranks, with GPUs or without, and on nodes that may share no disk."""

from __future__ import annotations

import atexit
import os
import time
from datetime import timedelta
from itertools import count
from typing import Callable, TypeVar, cast

import torch
from mmengine.device import get_device
from mmengine.dist import all_gather_object, broadcast_object_list, get_rank, get_world_size, init_dist, is_distributed
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from torch import nn

from ..errors import InputError
from ..utils.device import unusable_gpu_reason
from . import compat

Result = TypeVar('Result')

_BARRIER_TIMEOUT = timedelta(days=7)
_EXIT_PAUSE_SECONDS = 0.5
_LOCAL_RANK_VARIABLES = dict(slurm='SLURM_LOCALID', mpi='OMPI_COMM_WORLD_LOCAL_RANK')
_barriers = count()


def gpu_of_this_rank(launcher: str) -> int:
    """Returns the index of the GPU that `start_distributed` will select, without creating a CUDA context."""
    if launcher == 'none' or is_distributed():
        return torch.cuda.current_device()
    index, gpus = int(os.environ.get(_LOCAL_RANK_VARIABLES.get(launcher, 'LOCAL_RANK'), 0)), torch.cuda.device_count()
    if index >= gpus:
        raise InputError(f'At least {index + 1} processes were started on this node, but it has {gpus} GPU(s)')
    return index


def start_distributed(launcher: str, env_cfg: dict) -> None:
    """Starts the process group, with gloo if there is no GPU. It raises if there are GPUs that torch cannot use."""
    if reason := unusable_gpu_reason():
        raise InputError(reason)
    if launcher == 'none' or is_distributed():
        return
    if launcher == 'pytorch' and get_device() == 'cpu':  # mmengine would first select a GPU
        torch.distributed.init_process_group('gloo')
    else:
        init_dist(launcher, **env_cfg.get('dist_cfg', {}))
    atexit.register(_destroy_gloo_group)
    barrier()  # some may still be in the kernels' self-test


def _destroy_gloo_group() -> None:
    """Destroys a gloo group at exit, after a pause in which its threads release their last tensors.

    They abort if the interpreter has begun to shut down, and destroying the group does not wait for them.
    """
    if is_distributed() and torch.distributed.get_backend() == 'gloo':
        time.sleep(_EXIT_PAUSE_SECONDS)
        torch.distributed.destroy_process_group()


def barrier() -> None:
    """Waits for all ranks, however long they take. A collective would end the run after NCCL's ten minutes."""
    if get_world_size() > 1:
        store, number = compat.default_store(), next(_barriers)
        keys = [f'mmgvt/{number}/{rank}' for rank in range(get_world_size())]
        store.set(keys[get_rank()], '')
        store.wait(keys, _BARRIER_TIMEOUT)


def from_main_process(work: Callable[[], Result]) -> Result:
    """Calls `work` on rank 0 alone, and returns its result on every rank."""
    shared = [work() if get_rank() == 0 else None]
    barrier()
    broadcast_object_list(shared)
    return cast(Result, shared[0])


def _is_local_main() -> bool:
    return int(os.environ.get('LOCAL_RANK', 0)) == 0


def spans_nodes() -> bool:
    """Whether the ranks run on several machines. Every rank must call it."""
    return sum(all_gather_object(_is_local_main())) > 1


def local_main_first(work: Callable[[], Result]) -> Result:
    """Calls `work` on rank 0, then on one rank of each other node, then on the rest, which reuse its files."""
    rank_turn = 0 if get_rank() == 0 else 1 if _is_local_main() else 2
    for turn in range(3):
        if turn == rank_turn:
            result = work()
        barrier()
    return result


def wrap_for_cpu_ranks(model: nn.Module, find_unused_parameters: bool) -> nn.Module:
    """Wraps a model as mmengine does, but without the SyncBatchNorm and the `device_ids` that need GPUs."""
    return MMDistributedDataParallel(
        module=revert_sync_batchnorm(model), broadcast_buffers=False, find_unused_parameters=find_unused_parameters
    )
