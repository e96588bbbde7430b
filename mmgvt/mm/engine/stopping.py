"""Ending a run on SIGTERM or Ctrl-C, with a checkpoint of its last step."""

from __future__ import annotations

import os
import signal
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Callable

import torch
from mmengine.dist import all_reduce, barrier
from mmengine.hooks import EMAHook, Hook

from ...weights.work_dir import STOPPED
from .run_folder import RunFolder

if TYPE_CHECKING:
    from .runner import GVTRunner

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_KILLED_BY = 128  # plus the signal's number: a shell's exit status


class StopHook(Hook):
    """A signal only sets a flag. After the step, the ranks agree on it, save, and raise what the signal would have."""

    priority = 'LOWEST'

    def __init__(self) -> None:
        self._received, self._is_training = 0, False

    def before_train(self, runner: GVTRunner) -> None:
        """Until now there was nothing to lose, and a signal ended the run at once."""
        self._received, self._is_training = 0, True
        runner.at_the_end.callback(setattr, self, '_is_training', False)
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                runner.at_the_end.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)

    def _note(self, number: int, frame: object) -> None:
        if number == self._received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._received = number

    def _agreed_signal(self) -> int:
        received = torch.tensor([self._received])
        all_reduce(received, 'max')
        return int(received)

    def after_train_iter(
        self, runner: GVTRunner, batch_idx: int, data_batch: object = None, outputs: object = None
    ) -> None:
        """The schedule has taken its step by now, but the loop has not counted it."""
        if number := self._agreed_signal():
            _stop(runner, number, runner.iter + 1)

    def after_val_iter(
        self, runner: GVTRunner, batch_idx: int, data_batch: object = None, outputs: object = None
    ) -> None:
        """A validation may take longer than a scheduler waits. The last batches need not be on every rank."""
        loader = runner.val_dataloader
        if not self._is_training or batch_idx >= len(loader.dataset) // (runner.world_size * (loader.batch_size or 1)):
            return
        if number := self._agreed_signal():
            for hook in runner.hooks:
                if isinstance(hook, EMAHook) and getattr(hook, 'evaluate_on_ema', True):
                    hook._swap_ema_parameters()  # back, as after the validation
            _stop(runner, number, runner.iter)


def _stop(runner: GVTRunner, number: int, iteration: int) -> None:
    folder = RunFolder.of(runner.cfg, runner.work_dir).local_path
    meta = dict(epoch=runner.epoch, iter=iteration)
    runner.save_checkpoint(str(folder), STOPPED, meta=meta, save_param_scheduler=runner.param_schedulers is not None)
    barrier()  # the launcher ends every rank soon after the first has gone
    runner.logger.warning(
        f'{signal.Signals(number).name} stopped the run after iteration {iteration}, which is saved in '
        f'{Path(folder, STOPPED)}. The same command with --resume continues it.'
    )
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(_KILLED_BY + number)


def start_worker(own: Callable[[int], None] | None, worker: int) -> None:
    """A `worker_init_fn`. Schedulers and terminals signal every process, and a dead loader would end the run mid-step.

    So a worker obeys only its parent. It also leaves when that is gone, as any of torch's does.
    """
    if hasattr(signal, 'sigwaitinfo'):
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=_obey, args=(os.getppid(),), daemon=True).start()
    if own is not None:
        own(worker)


def _obey(parent: int) -> None:
    while signal.sigwaitinfo(_SIGNALS).si_pid != parent:
        pass
    os._exit(0)
