"""Ending a run on SIGTERM or Ctrl-C, with a checkpoint of its last step."""

from __future__ import annotations

import os
import signal
import threading
from pathlib import Path
from typing import Any, Callable

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ....utils.stopping import SIGNAL_EXIT_BASE, STOP_SIGNALS, StopRequest, stop_requests
from ....weights.manifest import STOPPED
from ... import compat
from ...distributed import barrier
from ...run_folder import RunFolder
from ..state import state_of


class StoppedAndSaved(KeyboardInterrupt):
    """Ctrl-C has ended a run that saved its last step, and has said so."""


@HOOKS.register_module()
class GracefulStopHook(Hook):
    """On SIGTERM or Ctrl-C to any rank, finishes the step on every rank, saves stopped.pth, and exits."""

    priority = 99
    _request = StopRequest()

    def before_train(self, runner: Runner) -> None:
        self._request = state_of(runner).cleanup.enter_context(stop_requests())

    def _signal_on_any_rank(self) -> int:
        received = torch.tensor([self._request.signal])
        all_reduce(received, 'max')
        return int(received)

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        """Stops only once the optimiser has stepped, since a checkpoint holds no accumulated gradients."""
        iteration = runner.iter + 1  # the loop has not counted this one yet
        has_stepped = iteration % compat.accumulated_iterations(runner.optim_wrapper) == 0
        if (has_stepped or iteration == runner.max_iters) and (number := self._signal_on_any_rank()):
            _stop(runner, number, iteration)

    def after_val_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        """Stops within a validation, which may take longer than a job scheduler waits."""
        loader = runner.val_dataloader
        is_on_every_rank = batch_idx < len(loader.dataset) // (runner.world_size * (loader.batch_size or 1))
        if state_of(runner).is_training and is_on_every_rank and (number := self._signal_on_any_rank()):
            compat.undo_ema_swap(runner)
            _stop(runner, number, runner.iter)


def _stop(runner: Runner, number: int, iteration: int) -> None:
    folder = RunFolder(runner.cfg, runner.work_dir).path
    meta = dict(epoch=runner.epoch, iter=iteration)
    runner.save_checkpoint(str(folder), STOPPED, meta=meta, save_param_scheduler=runner.param_schedulers is not None)
    barrier()  # the launcher ends every rank soon after the first has gone
    runner.logger.warning(
        f'{signal.Signals(number).name} stopped the run after iteration {iteration}, which is saved in '
        f'{Path(folder, STOPPED)}. The same command with --resume continues it.'
    )
    raise StoppedAndSaved if number == signal.SIGINT else SystemExit(SIGNAL_EXIT_BASE + number)


def start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Initialises a dataloader's worker so that it ignores SIGTERM and SIGINT, unless its parent sent them.

    Job schedulers and terminals signal every process, and a dead worker would end the run in the middle of a step.
    """
    if hasattr(signal, 'sigwaitinfo'):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=_exit_on_parent_signal, args=(os.getppid(),), daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(worker)


def _exit_on_parent_signal(parent: int) -> None:
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent:
        pass
    os._exit(0)
