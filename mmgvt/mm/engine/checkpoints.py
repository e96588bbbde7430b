"""Saving checkpoints without ever losing the last good one."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

import torch
from mmengine.fileio import BaseStorageBackend
from mmengine.hooks import CheckpointHook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ...errors import InputError
from ...weights.work_dir import STOPPED
from ..inference.amp import dtype_of_wrapper
from .run_folder import RunFolder


class DivergedError(InputError):
    """Training has produced values that are not finite."""

    def __init__(self, runner: Runner, what: str) -> None:
        saved = [hook.last_good for hook in runner.hooks if isinstance(hook, SafeCheckpointHook) and hook.last_good]
        last = f'The last good checkpoint is {saved[0]}.' if saved else 'No checkpoint had been saved yet.'
        remedy = 'Try a lower learning rate, or gradient clipping.'
        if dtype_of_wrapper(runner.optim_wrapper) == torch.float16:
            remedy += ' If float16 overflowed, add --amp-dtype bfloat16 or --no-amp: --resume takes either.'
        super().__init__(f'Training stopped at iteration {runner.iter + 1}: {what}. {last} {remedy}')


class _LateRemoval:
    """A file backend that holds removals back, and makes none outside the run's own folder."""

    def __init__(self, backend: BaseStorageBackend, folder: str) -> None:
        self._backend, self._folder = backend, folder
        self._pending: list[str] = []

    def __getattr__(self, name: str) -> object:
        return getattr(self._backend, name)

    def remove(self, path: str) -> None:
        if Path(path).parent == Path(self._folder):  # a resumed checkpoint may name another run's files
            self._pending.append(path)

    def rmtree(self, path: str) -> None:
        """Our checkpoints are never folders."""

    def commit(self, keep: Sequence[str | None]) -> None:
        while self._pending:
            path = self._pending.pop()
            if path not in keep and self._backend.isfile(path):
                self._backend.remove(path)


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """mmengine's hook removes an old checkpoint before it writes the new one. This one does so after."""

    last_good: str | None = None

    def before_train(self, runner: Runner) -> None:
        """From here on, removals are held back."""
        if self.max_keep_ckpts > 0:  # the parent would remove any surplus at once
            kept = runner.message_hub.runtime_info.get('keep_ckpt_ids', [])
            runner.message_hub.update_info('keep_ckpt_ids', kept[-self.max_keep_ckpts :])
        super().before_train(runner)
        self.file_backend: _LateRemoval = _LateRemoval(self.file_backend, self.out_dir)

    def _save_checkpoint(self, runner: Runner) -> None:
        super()._save_checkpoint(runner)
        self.last_good = self.last_ckpt
        self.file_backend.commit(keep=[self.last_ckpt])
        if runner.rank == 0:
            (RunFolder.of(runner.cfg, runner.work_dir).local_path / STOPPED).unlink(missing_ok=True)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict) -> None:
        super()._save_best_checkpoint(runner, metrics)
        best = [getattr(self, 'best_ckpt_path', None), *getattr(self, 'best_ckpt_path_dict', {}).values()]
        self.file_backend.commit(keep=[self.last_ckpt, *best])
