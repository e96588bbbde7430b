"""Finding the checkpoint that all ranks resume from, and restoring the training state that it holds."""

from __future__ import annotations

import math
import tempfile
from pathlib import Path
from typing import Mapping, Sequence, TypeVar, cast

from mmengine.dist import all_gather_object, broadcast_object_list, get_rank
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from ...errors import CheckpointError, InputError
from ...weights.read import read_checkpoint
from .. import compat
from ..config import settings_in
from ..config.precision import training_dtype
from ..distributed import barrier
from ..run_folder import LoadedCheckpoint, RunFolder
from .optimizer import with_this_implementation
from .state import Recipe, state_of

NO_TRAINING_STATE = '{} holds no training state to resume. Start from it with load_from.'

Scheduler = TypeVar('Scheduler')  # or its state


def recipe_of(runner: Runner) -> Recipe:
    """Returns the run's batch and learning rates. Call it before any scheduler has changed the rates."""
    wrapper = runner.optim_wrapper
    wrappers = list(wrapper.values()) if isinstance(wrapper, OptimWrapperDict) else [wrapper]
    rates = {float(f'{float(group["lr"]):.6g}') for each in wrappers for group in each.optimizer.param_groups}
    batch = runner.world_size * compat.train_batch_size(runner)
    return Recipe(batch, compat.accumulated_iterations(wrappers[0]), sorted(rates))


def find_resume_point(folder: RunFolder, source: str | None) -> LoadedCheckpoint | None:
    """Reads `source`, or the folder's last whole checkpoint. Ranks whose disk has another, or none, get rank 0's."""
    if not source:
        local = folder.last_whole()
    elif get_rank() == 0 or '://' in source or Path(source).exists():
        local = LoadedCheckpoint(source, read_checkpoint(source))
    else:
        local = None
    meta = {} if local is None else local.checkpoint.get('meta', {})
    barrier()
    found = all_gather_object((meta.get('iter', 0) if local else -1, repr([meta.get('seed'), meta.get('time')])))
    if len(set(found)) == 1:
        return local
    if ahead := max(range(len(found)), key=lambda rank: found[rank][0]):
        raise CheckpointError(
            f'Rank {ahead} has a checkpoint of iteration {found[ahead][0]}, which rank 0 lacks. '
            'Make its node the first, or copy its work folder to the first node.'
        )
    sent = [local.path, Path(local.path).read_bytes()] if local and get_rank() == 0 else ['', b'']
    broadcast_object_list(sent)
    if found[get_rank()] == found[0]:
        return local
    with tempfile.NamedTemporaryFile(suffix='.pth') as copy:
        copy.write(cast(bytes, sent[1]))
        copy.flush()
        return LoadedCheckpoint(str(sent[0]), read_checkpoint(copy.name))


def _flattened(schedulers: Mapping[str, Sequence[Scheduler]] | Sequence[Scheduler] | None) -> list[Scheduler]:
    """Returns the schedulers as one list. With several optimisers, mmengine keeps a list for each."""
    if isinstance(schedulers, Mapping):
        return [scheduler for name in sorted(schedulers) for scheduler in schedulers[name]]
    return list(schedulers or [])


def _timing(state: dict) -> tuple:
    return state['begin'], state['end'], sorted(state.get('milestones', ()))


def _require_same_optimizer(runner: Runner, saved: LoadedCheckpoint) -> None:
    recipe, saved_groups = saved.checkpoint['meta'].get('recipe'), saved.checkpoint['optimizer'].get('param_groups', [])
    if recipe and Recipe(**recipe) != state_of(runner).recipe:
        raise InputError(
            f'{saved.path} was trained with {Recipe(**recipe)}. This run has {state_of(runner).recipe}. Resume with '
            'the same settings (on another number of GPUs, --batch-size restores the total), or start a new run from '
            'its weights with --cfg-options load_from=...'
        )
    groups = runner.optim_wrapper.optimizer.param_groups if saved_groups else []
    if [len(group['params']) for group in saved_groups] != [len(group['params']) for group in groups]:
        raise InputError(f'{saved.path} trained other parameters. Resume with the config that its work folder has.')
    before, now = (max((group.get('initial_lr', 0) for group in each), default=0) for each in (saved_groups, groups))
    if not recipe and not math.isclose(before, now):  # mmengine's own runner records no batch to compare
        runner.logger.warning(f'The run goes on with its own peak learning rate of {before:g}, and not with {now:g}')


def require_resumable(runner: Runner, saved: LoadedCheckpoint, optimizer: bool, schedule: bool) -> None:
    """Raises unless `restore` can continue the saved run in this one."""
    if optimizer and 'optimizer' not in saved.checkpoint:
        raise CheckpointError(NO_TRAINING_STATE.format(saved.path))
    if optimizer:
        _require_same_optimizer(runner, saved)
    planned = [_timing(vars(scheduler)) for scheduler in _flattened(runner.param_schedulers)]
    if schedule and planned != [_timing(state) for state in _flattened(saved.checkpoint.get('param_schedulers'))]:
        raise InputError(
            f'{saved.path} was trained on another schedule. Resume with the same length and total batch size, '
            'or with `mmgvt train RUN --resume`, which takes the saved schedule. Or '
            'start a new run from its weights with --cfg-options load_from=...'
        )


def restore(runner: Runner, saved: LoadedCheckpoint, optimizer: bool, schedule: bool) -> None:
    """Restores the step and the run's records, and if asked the optimiser and the schedule."""
    checkpoint, meta = saved.checkpoint, saved.checkpoint['meta']
    compat.set_progress(runner.train_loop, meta['epoch'], meta['iter'])
    compat.restore_runtime_info(runner, checkpoint['message_hub']['runtime_info'])
    if optimizer:
        wrapper, state = runner.optim_wrapper, checkpoint['optimizer']
        wrapper.load_state_dict(
            with_this_implementation(state, wrapper.optimizer) if 'param_groups' in state else state
        )
    if schedule:
        for scheduler, state in zip(
            _flattened(runner.param_schedulers), _flattened(checkpoint.get('param_schedulers'))
        ):
            # A function in the state, such as a one-cycle scheduler's, is read as None.
            scheduler.load_state_dict({key: x for key, x in state.items() if not callable(getattr(scheduler, key, 0))})
    state_of(runner).resumed_meta, state_of(runner).last_checkpoint = meta, saved.path
    earlier = settings_in(str(meta.get('cfg', '')))
    runner.cfg.resume, runner.cfg.load_from = False, None if earlier.get('resume') else earlier.get('load_from')
    before, now = (str(training_dtype(each)).replace('torch.', '') for each in (earlier, runner.cfg))
    if before != now:
        runner.logger.warning(f"The run changes from {before} to {now}, and keeps its optimiser's state")
    elif runner.cfg.get('amp') is not None:
        runner.logger.info(f'The run keeps its precision, {now}. --amp, --amp-dtype or --no-amp would change it.')
