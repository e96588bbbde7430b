"""Estimating how long the whole job will take, within its first minute."""

from __future__ import annotations

import time
from contextlib import ExitStack
from statistics import mean
from types import SimpleNamespace
from typing import Any, Callable, Mapping

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch.utils.data import IterableDataset

from ... import compat
from ...config.size import size_of
from ...distributed import from_main_process
from ...heads.frozen import freeze
from ...inference.amp import autocast_to, dtype_of_wrapper
from ...model import unwrap
from ...tasks import ToolboxTask, task_of
from .preflight import try_validation

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_CPU_TRIAL_BATCH = 2
_GPU_WARM_UP_STEPS = 3  # which compile kernels and search for algorithms
_SMALLEST_ADVISED_SIZE, _SIZE_STEP = 128, 32


@HOOKS.register_module()
class EtaHook(Hook):
    """Logs an estimate of the whole job's time, and for a long job the flags that would shorten it.

    The estimate comes from the first steps. If other hooks have long work to do before those, a trial step gives an
    estimate first. Such a hook has a method `estimate(runner)`, which every rank calls, and which returns the seconds
    that each phase of its work will take, by the phase's name.

    Args:
        after: The seconds of training after which the estimate is made. Work that is shorter gets none.
        long: The seconds from which a job counts as long.
    """

    priority = 80  # after the checks, and before inheriting

    def __init__(self, after: float = 20, long: float = _HOUR) -> None:
        self.after, self.long = after, long
        self._durations: list[float] | None = None

    def before_train(self, runner: Runner) -> None:
        self._durations, self._has_advised = [] if runner.rank == 0 else None, runner.iter > 0
        estimates = [hook.estimate(runner) for hook in runner.hooks if hasattr(hook, 'estimate')]
        phases = {name: seconds for each in estimates for name, seconds in each.items()}
        if bool(phases) and from_main_process(lambda: sum(phases.values()) >= self.after):
            self._attempt(runner, lambda: self._log(runner, phases, _trial_step(runner), runner.iter))

    def before_train_epoch(self, runner: Runner) -> None:
        self._last = time.perf_counter()

    after_val = before_train_epoch

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        if (durations := self._durations) is None:
            return
        durations.append(time.perf_counter() - self._last)
        self._last = time.perf_counter()
        steady = durations[_GPU_WARM_UP_STEPS:] if _is_on_gpu(runner) else durations[1:] or durations
        if steady and sum(durations) >= self.after:
            self._durations = None
            self._attempt(runner, lambda: self._log(runner, {}, mean(steady), runner.iter + 1))

    def _attempt(self, runner: Runner, work: Callable[[], None]) -> None:
        try:
            work()
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # a config may have any model, and the first step reports a real fault better
            runner.logger.warning(f'The time of this job could not be estimated: {error!r}')

    def _log(self, runner: Runner, phases: Mapping[str, float], step_seconds: float, done: int) -> None:
        if runner.rank:
            return
        steps, validations = runner.max_iters - done, _validations_left(runner, done)
        parts = {**phases, f'{steps:,} steps': steps * step_seconds}
        if validations:
            parts[f'{validations} validation{"s" * (validations > 1)}'] = validations * _validation_seconds(runner)
        listed = '; '.join(f'{name}, {duration(seconds)}' for name, seconds in parts.items() if seconds)
        total, basis = sum(parts.values()), 'a rough estimate' if phases else 'an estimate from the first steps'
        runner.logger.info(f'ETA: about {duration(total)} for the whole job ({basis}): {listed}')
        if total >= self.long and not self._has_advised:
            self._has_advised = True
            advice = ''.join(f'\n  {line}' for line in _advice(runner, phases))
            runner.logger.warning(f'This is a long job. To shorten it, press Ctrl-C and start it anew with:{advice}')


def duration(seconds: float) -> str:
    """Formats a time as in '40 s', '12 min', '3.5 h' or '20 days'."""
    if seconds < 1.5 * _MINUTE:
        return f'{max(1, round(seconds))} s'
    if seconds < 1.5 * _HOUR:
        return f'{seconds / _MINUTE:.0f} min'
    return f'{seconds / _HOUR:.1f} h' if seconds < 2 * _DAY else f'{seconds / _DAY:,.0f} days'


def _is_on_gpu(runner: Runner) -> bool:
    return next(runner.model.parameters()).is_cuda


def _timed(runner: Runner, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if _is_on_gpu(runner):
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _trial_step(runner: Runner) -> float:
    """Returns the seconds of a step, from a forward and a backward pass that change nothing. All ranks call it."""
    model, loader, batch = unwrap(runner.model), runner.train_dataloader, compat.train_batch_size(runner)
    count = batch if _is_on_gpu(runner) else min(batch, _CPU_TRIAL_BATCH)
    without_optimizer = SimpleNamespace(
        optim_context=lambda _: autocast_to(model, dtype_of_wrapper(runner.optim_wrapper)),
        update_params=torch.Tensor.backward,
    )
    with ExitStack() as restore, torch.random.fork_rng([]):
        restore.callback(model.train, model.training)
        restore.callback(model.zero_grad)
        for buffer in model.buffers():
            restore.callback(buffer.copy_, buffer.clone())
        samples = [loader.dataset[index % len(loader.dataset)] for index in range(count)]
        for _ in range(2 if _is_on_gpu(runner) else 1):  # the first pass on a GPU compiles kernels
            seconds = _timed(runner, lambda: model.train().train_step(loader.collate_fn(samples), without_optimizer))
    return seconds * batch / count


def _validations_left(runner: Runner, done: int) -> int:
    loop = runner.train_loop
    if runner.val_loop is None or isinstance(runner.val_dataloader.dataset, IterableDataset):
        return 0
    unit = len(runner.train_dataloader) if 'max_epochs' in runner.cfg.train_cfg else 1
    due = range(loop.val_interval * unit, runner.max_iters, loop.val_interval * unit)
    return 1 + sum(step >= max(done, loop.val_begin * unit) for step in due)  # the last step is always validated


def _validation_seconds(runner: Runner) -> float:
    loader = runner.val_dataloader
    with freeze(unwrap(runner.model)):
        seconds = _timed(runner, lambda: try_validation(runner))
    tried = min(2, len(loader.dataset), loader.batch_size or 1)
    batch = loader.batch_size if _is_on_gpu(runner) and loader.batch_size else tried  # a GPU takes a batch at once
    return seconds * len(loader.dataset) / (batch * runner.world_size)


def _advice(runner: Runner, phases: Mapping[str, float]) -> list[str]:
    cfg, lines = runner.cfg, []
    is_conversion = any(getattr(hook, 'fit_only', None) is False for hook in runner.hooks)  # which has no --size
    size = size_of(cfg) if isinstance(task_of(cfg), ToolboxTask) and not is_conversion else None
    if size and (smaller := round(size / 2 / _SIZE_STEP) * _SIZE_STEP) >= _SMALLEST_ADVISED_SIZE:
        lines.append(f'--size {smaller}, for {100 * smaller**2 // size**2}% of the pixels')
    if runner.max_iters >= 4:
        lines.append(f'--iters {runner.max_iters // 4}, for a quarter of the steps')
    if 'distilling' in phases:
        lines.append('--cfg-options model.backbone.init_cfg.steps=0, to inherit without distilling')
    return lines + ['a GPU'] * (not _is_on_gpu(runner))
