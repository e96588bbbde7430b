"""Keeping the checkpoint with the best validation score."""

from __future__ import annotations

import math
from pathlib import Path

from mmengine.dist import master_only
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner

from ...errors import InputError
from ...weights import read_checkpoint
from ...weights.work_dir import BEST
from ..tasks import task_of


class KeepBestHook(Hook):
    """Writes best.pth, unless the config has its own `save_best` or no checkpoints. The file records its own score."""

    priority = 'VERY_LOW'  # after an EMA hook has put the trained weights back

    def __init__(self) -> None:
        self.is_on = False
        self.score, self.iteration = -math.inf, 0

    @master_only
    def before_train(self, runner: Runner) -> None:
        """A resumed run must beat what it has saved."""
        hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
        self.is_on = bool(hooks) and not any(hook.save_best for hook in hooks)
        path = Path(runner.work_dir, BEST)
        if self.is_on and path.exists():
            meta = read_checkpoint(path).get('meta', {})
            if 'best_score' not in meta:
                raise InputError(f'Training would replace {path}, which is not ours. Give this run another --work-dir.')
            self.score, self.iteration = meta['best_score'], meta['iter']

    def after_train(self, runner: Runner) -> None:
        """A later `val` saves nothing."""
        self.is_on = False

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        """Of equal scores, the later wins."""
        measured = [metrics[score.key] for score in task_of(runner.cfg).scores if metrics and score.key in metrics]
        if self.is_on and measured and measured[0] >= self.score:
            self.score, self.iteration = float(measured[0]), runner.iter
            meta = dict(epoch=runner.epoch, iter=runner.iter, best_score=self.score)
            runner.save_checkpoint(runner.work_dir, BEST, save_optimizer=False, save_param_scheduler=False, meta=meta)
