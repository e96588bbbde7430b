"""Saving periodic checkpoints without ever losing the last good one, and keeping the best."""

from __future__ import annotations

import math
from numbers import Real
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.fileio import BaseStorageBackend
from mmengine.hooks import CheckpointHook, Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ....errors import InputError
from ....weights.manifest import BEST, STOPPED, read_entry
from ... import compat
from ...run_folder import RunFolder
from ...tasks import task_of
from ...terminal import log_file_only
from ..state import state_of


@master_only
def update_manifest(runner: Runner) -> None:
    """Makes the work folder's manifest list the checkpoints that are there now."""
    if config_name := state_of(runner).config_name:
        manifest = RunFolder(runner.cfg, runner.work_dir).manifest()
        manifest.config = config_name
        manifest.write()


def _main_score_key(runner: Runner, metrics: dict[str, Any]) -> str | None:
    """Returns the key of the task's main score, if the validation measured it."""
    return next((score.key for score in task_of(runner.cfg).scores if score.key in metrics), None)


class _DeferredRemoval:
    """A file backend that postpones deleting files, and never deletes one outside the run's own folder."""

    def __init__(self, backend: BaseStorageBackend, folder: str) -> None:
        self.backend, self._folder = backend, folder
        self.pending: list[str] = []

    def __getattr__(self, name: str) -> object:
        return getattr(self.backend, name)

    def remove(self, path: str) -> None:
        if Path(path).parent == Path(self._folder):  # a resumed checkpoint may name another run's files
            self.pending.append(path)

    def rmtree(self, path: str) -> None:
        """Does nothing, since our checkpoints are never folders."""


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """mmengine's CheckpointHook, but it removes an old checkpoint only after it has written the new one.

    It also saves the last step of a run that stops early, and `save_best='auto'` follows the task's main score.
    """

    last_ckpt: str | None

    def before_train(self, runner: Runner) -> None:
        if self.max_keep_ckpts > 0:  # the parent would remove any surplus at once
            kept = runner.message_hub.runtime_info.get('keep_ckpt_ids', [])
            runner.message_hub.update_info('keep_ckpt_ids', kept[-self.max_keep_ckpts :])
        with log_file_only(runner.logger):
            super().before_train(runner)
        self.file_backend: _DeferredRemoval = _DeferredRemoval(self.file_backend, self.out_dir)
        self._saved_at = runner.iter

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        super().after_train_iter(runner, *args, **kwargs)
        self._finish_saving(runner, runner.iter + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        super().after_train_epoch(runner)
        self._finish_saving(runner, runner.iter)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any]) -> None:
        if not self.save_best or not isinstance(getattr(self, 'file_backend', None), _DeferredRemoval):
            return
        if metrics and (missing := set(self.key_indicators) - {'auto', *metrics}):
            self._save_last_step(runner)
            raise InputError(
                f'save_best names {min(missing)!r}, but validation gives {", ".join(metrics)}. The run is saved: '
                'correct the name, and continue with --resume.'
            )
        finite = (key for key, value in metrics.items() if isinstance(value, Real) and math.isfinite(value))
        first = _main_score_key(runner, metrics) or next(finite, None)  # 'auto' takes the first key
        super().after_val_epoch(runner, {first: metrics[first], **metrics} if first else metrics)
        self._finish_saving(runner, runner.iter)

    def after_train(self, runner: Runner) -> None:
        if self.save_last and getattr(runner.train_loop, 'stop_training', False):
            self._save_last_step(runner)
        super().after_train(runner)

    def _save_last_step(self, runner: Runner) -> None:
        if self._saved_at != runner.iter:
            compat.save_periodic_checkpoint(self, runner)
            self._finish_saving(runner, runner.iter)

    def _finish_saving(self, runner: Runner, iteration: int) -> None:
        """Deletes the files that `_DeferredRemoval` kept, if a checkpoint has been written since the last call."""
        backend, state = self.file_backend, state_of(runner)
        is_new = self.last_ckpt not in (None, state.last_checkpoint)
        if not is_new and not backend.pending:
            return
        best = [getattr(self, 'best_ckpt_path', None), *getattr(self, 'best_ckpt_path_dict', {}).values()]
        for path in set(backend.pending) - {self.last_ckpt, *best}:
            if backend.isfile(path):  # type: ignore[operator]
                backend.backend.remove(path)
        backend.pending.clear()
        if is_new:
            state.last_checkpoint, self._saved_at = self.last_ckpt, iteration
        if is_new and runner.rank == 0:
            (RunFolder(runner.cfg, runner.work_dir).path / STOPPED).unlink(missing_ok=True)
        update_manifest(runner)


@HOOKS.register_module()
class BestCheckpointHook(Hook):
    """Saves the weights with the best main score as best.pth, unless the config has `save_best` or no checkpoints.

    If a run is resumed with other validation data, the earlier score no longer counts, and its weights are kept as
    best-earlier-*.pth once there is a new best.
    """

    priority = 96  # after an EMA hook has put the trained weights back, and after the data's digest is known

    def __init__(self) -> None:
        self._is_enabled = False
        self._score = -math.inf

    @master_only
    def before_train(self, runner: Runner) -> None:
        hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
        self._is_enabled = bool(hooks) and not any(hook.save_best for hook in hooks)
        entry, state = read_entry(path := Path(runner.work_dir, BEST)), state_of(runner)
        if self._is_enabled and entry.crc and entry.best_score is None:
            raise InputError(f'Training would replace {path}, which mmgvt did not write. Give another --work-dir.')
        if self._is_enabled and entry.best_score is not None and not state.is_other_val_data(entry.val_data):
            self._score, state.best_iteration = entry.best_score, entry.iter

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        """Saves the weights if their score is the best so far. Of equal scores, the later wins."""
        state, key, path = state_of(runner), _main_score_key(runner, metrics or {}), Path(runner.work_dir, BEST)
        if not (self._is_enabled and state.is_training and metrics and key and metrics[key] >= self._score):
            return
        if state.is_other_val_data((earlier := read_entry(path)).val_data):
            path.rename(path.with_name(f'best-earlier-{earlier.iter}-{earlier.val_data}.pth'))
        self._score, state.best_iteration = float(metrics[key]), runner.iter
        meta = dict(epoch=runner.epoch, iter=runner.iter, best_score=self._score)
        runner.save_checkpoint(runner.work_dir, BEST, save_optimizer=False, save_param_scheduler=False, meta=meta)
