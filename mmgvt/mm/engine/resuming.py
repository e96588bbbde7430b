"""The training state that a checkpoint holds beside the weights."""

from __future__ import annotations

import math
import tempfile
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence, TypeVar, cast

from mmengine.config import Config
from mmengine.dist import all_gather_object, broadcast_object_list, get_rank
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from ...errors import CheckpointError, InputError
from ...weights.read import read_checkpoint
from ..config import settings_in
from ..config.precision import GPU_WRAPPER
from ..distributed import barrier
from .checkpoints import SafeCheckpointHook
from .optimizer import with_own_implementation
from .run_folder import RunFolder, Saved

NO_TRAINING_STATE = '{} holds no training state to resume. Start from it with load_from.'

Scheduler = TypeVar('Scheduler')  # or its state


class Recipe(NamedTuple):
    """What a run cannot change midway, since its optimiser's saved state would silently win."""

    batch: int  # of all ranks, in one iteration
    accumulated: int  # iterations in a step
    rates: list[float]  # the distinct peak learning rates

    def __str__(self) -> str:
        accumulated = f' accumulated {self.accumulated} times' * (self.accumulated > 1)
        return f'a total batch of {self.batch}{accumulated}, and a learning rate of up to {max(self.rates):g}'


def recipe_of(runner: Runner) -> Recipe:
    """Before any scheduler has changed the rates."""
    loader, wrapper = runner._train_dataloader, runner.optim_wrapper
    wrappers = list(wrapper.values()) if isinstance(wrapper, OptimWrapperDict) else [wrapper]
    batch = loader.get('batch_size') if isinstance(loader, dict) else loader.batch_size
    rates = {float(f'{float(group["lr"]):.6g}') for each in wrappers for group in each.optimizer.param_groups}
    return Recipe(runner.world_size * (batch or 1), getattr(wrappers[0], '_accumulative_counts', 1), sorted(rates))


def _in_a_row(schedulers: Mapping[str, Sequence[Scheduler]] | Sequence[Scheduler] | None) -> list[Scheduler]:
    """With several optimisers, mmengine keeps a list for each."""
    if isinstance(schedulers, Mapping):
        return [scheduler for name in sorted(schedulers) for scheduler in schedulers[name]]
    return list(schedulers or [])


def _timing(state: dict) -> tuple:
    return state['begin'], state['end'], sorted(state.get('milestones', ()))


def _identity(saved: Saved | None) -> tuple[int, str]:
    """The step, and what tells two runs' checkpoints of that step apart."""
    meta = {} if saved is None else saved.checkpoint.get('meta', {})
    return -1 if saved is None else meta.get('iter', 0), repr([meta.get(key) for key in ('seed', 'time')])


def agreed_between_ranks(own: Saved | None) -> Saved | None:
    """Rank 0's checkpoint. It is sent to the ranks whose disk has another, or none."""
    barrier()
    found = all_gather_object(_identity(own))
    if len(set(found)) == 1:
        return own
    ahead = max(range(len(found)), key=lambda rank: found[rank][0])
    if ahead:
        raise CheckpointError(
            f'Rank {ahead} has a checkpoint of iteration {found[ahead][0]}, which rank 0 lacks. '
            'Make its node the first, or copy its work folder to the first node.'
        )
    sent = [own.path, Path(own.path).read_bytes()] if own and get_rank() == 0 else ['', b'']
    broadcast_object_list(sent)
    if found[get_rank()] == found[0]:
        return own
    with tempfile.NamedTemporaryFile(suffix='.pth') as copy:
        copy.write(cast(bytes, sent[1]))
        copy.flush()
        return Saved(str(sent[0]), read_checkpoint(copy.name))


def precision_of(saved: Saved) -> Config:
    """The settings that a checkpoint was trained with, as `set_precision` takes them for `earlier`."""
    settings = settings_in(str(saved.checkpoint['meta'].get('cfg', '')))
    if 'optim_wrapper' not in settings and 'loss_scaler' in saved.checkpoint.get('optimizer', {}):
        settings.optim_wrapper = dict(type=GPU_WRAPPER)
    return settings


def precision_in_the_work_folder(cfg: Config) -> Config | None:
    """As `precision_of`, from the saved config on this disk, for use before the ranks agree on a checkpoint.

    It is None if `cfg` resumes nothing, or if this disk has no such file.
    """
    paths = RunFolder.of(cfg).configs_to_resume(cfg) if cfg.get('resume') else []
    found = (settings_in(path.read_text(errors='replace')) for path in paths)
    return next((settings for settings in found if 'launcher' in settings), None)


def _require_the_same_optimiser(runner: Runner, saved: Saved) -> None:
    recipe, groups = saved.checkpoint['meta'].get('recipe'), saved.checkpoint['optimizer'].get('param_groups', [])
    if recipe and Recipe(**recipe) != runner.recipe:
        raise InputError(
            f'{saved.path} was trained with {Recipe(**recipe)}. This run has {runner.recipe}. Resume with the same, '
            'by --batch-size on another number of GPUs, or start a new run from its weights with '
            '--cfg-options load_from=...'
        )
    own = runner.optim_wrapper.optimizer.param_groups if groups else []
    if [len(group['params']) for group in groups] != [len(group['params']) for group in own]:
        raise InputError(f'{saved.path} trained other parameters. Resume with the config that its work folder has.')
    before, now = (max((group.get('initial_lr', 0) for group in each), default=0) for each in (groups, own))
    if not recipe and not math.isclose(before, now):  # an earlier release did not record the batch
        runner.logger.warning(f'The run goes on with its own peak learning rate of {before:g}, and not with {now:g}')


def require_resumable(runner: Runner, saved: Saved, optimizer: bool, schedule: bool) -> None:
    """Raises unless `restore` can continue the saved run in this one."""
    if optimizer and 'optimizer' not in saved.checkpoint:
        raise CheckpointError(NO_TRAINING_STATE.format(saved.path))
    if optimizer:
        _require_the_same_optimiser(runner, saved)
    planned = [_timing(vars(scheduler)) for scheduler in _in_a_row(runner.param_schedulers)]
    if schedule and planned != [_timing(state) for state in _in_a_row(saved.checkpoint.get('param_schedulers'))]:
        raise InputError(
            f'{saved.path} was trained on another schedule. Resume with the same length and total batch size, '
            'or start a new run from its weights with --cfg-options load_from=...'
        )


def restore(runner: Runner, saved: Saved, optimizer: bool, schedule: bool) -> None:
    """Sets the step and the run's records, and if asked the optimiser and the schedule."""
    checkpoint = saved.checkpoint
    runner.train_loop._epoch, runner.train_loop._iter = checkpoint['meta']['epoch'], checkpoint['meta']['iter']
    for key, value in checkpoint['message_hub']['runtime_info'].items():
        runner.message_hub.update_info(key, value, resumed=runner.message_hub._resumed_keys.get(key, True))
    if optimizer:
        wrapper, state = runner.optim_wrapper, checkpoint['optimizer']
        wrapper.load_state_dict(with_own_implementation(state, wrapper.optimizer) if 'param_groups' in state else state)
    if schedule:
        for scheduler, state in zip(_in_a_row(runner.param_schedulers), _in_a_row(checkpoint.get('param_schedulers'))):
            # An earlier release saved a one-cycle scheduler's function too, which is read as None.
            scheduler.load_state_dict(
                {key: x for key, x in state.items() if not callable(getattr(scheduler, key, None))}
            )
    for hook in runner.hooks:
        if isinstance(hook, SafeCheckpointHook):
            hook.last_good = saved.path
