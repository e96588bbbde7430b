"""Hooks that the runner adds to every run."""

from __future__ import annotations

import copy
import math
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Sequence

import torch
from mmengine.dist import broadcast, master_only
from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel
from mmengine.runner import Runner
from torch.utils.data import DataLoader, IterableDataset

from ....data.io.names import folded
from ....errors import InputError
from ....network import GVT
from ....utils import files
from ...config import config_text
from ...inference.amp import autocast_to, dtype_of_loop
from ...inference.fast_heads import fast_heads
from ...inference.overflow import float32_after_overflow
from ...model import unwrap
from ...tasks import task_of
from ..checkpoints import DivergedError

_FRAMES_SHOWN = 3


def _require_the_same_order(saved: Sequence[str], listed: Sequence[str], runner: Runner) -> None:
    """A class may have been renamed. One that has moved would be trained or scored as another."""
    before, now = ([folded(str(name)) for name in names] for names in (saved, listed))
    for place, (old, new) in enumerate(zip(before, now)):
        if old != new and (old in now or new in before):
            raise InputError(
                f'Class {place} is {saved[place]!r} in {runner.loaded_from}, but {listed[place]!r} in the data. '
                '`mmgvt test --data DIR` matches classes by name. To resume, give the work folder as the config and '
                'leave out --data.'
            )


class CheckDataHook(Hook):
    """Refuses a config or a checkpoint whose classes do not fit its data."""

    priority = 'HIGHEST'

    def _check(self, runner: Runner, loader: DataLoader, for_training: bool = False) -> None:
        if hasattr(loader.dataset, 'metainfo'):
            _require_the_same_order(runner.loaded_classes, loader.dataset.metainfo.get('classes') or (), runner)
            task_of(runner.cfg).check_dataset(runner.cfg.get('model'), loader.dataset, for_training)

    def before_train(self, runner: Runner) -> None:
        """Checks the training and the validation data."""
        self._check(runner, runner.train_dataloader, for_training=True)
        if runner.val_loop is not None:  # now, and not after the first epoch
            self.before_val(runner)

    def before_val(self, runner: Runner) -> None:
        """Checks the validation data."""
        self._check(runner, runner.val_dataloader)

    def before_test(self, runner: Runner) -> None:
        """Checks the test data."""
        self._check(runner, runner.test_dataloader)


class CheckBatchHook(Hook):
    """Warns if the total batch is not the one that the learning rate was set for."""

    def before_train(self, runner: Runner) -> None:
        """Says nothing if the rate is being scaled."""
        scaling = runner.auto_scale_lr or {}
        batch = runner.recipe.batch * runner.recipe.accumulated
        if not scaling.get('enable') and scaling.get('base_batch_size', batch) not in (batch, runner.recipe.batch):
            runner.logger.warning(
                f'The learning rate was set for a total batch of {scaling["base_batch_size"]}, and this run has '
                f'{batch}. --auto-scale-lr scales it.'
            )


class TryValidationHook(Hook):
    """Validates one image before the first step, so that a model which cannot be scored is not trained first."""

    priority = 'LOW'  # after the quick checks, and before any inheriting

    def before_train(self, runner: Runner) -> None:
        """The model, the metrics and the random state are left as they were."""
        if runner.val_loop is None or isinstance(runner.val_dataloader.dataset, IterableDataset):
            return
        model, loader, evaluator = unwrap(runner.model), runner.val_dataloader, runner.val_loop.evaluator
        with ExitStack() as changes, torch.no_grad(), torch.random.fork_rng([]):
            changes.enter_context(task_of(runner.cfg).in_little_memory(model))
            changes.callback(model.train, model.training)
            for network in model.modules():
                if isinstance(network, GVT) and next(network.parameters()).is_cuda:  # its kernels are yet to be checked
                    changes.callback(network.set_backend, network.backend)
                    network.set_backend('torch')
            try:
                batch = loader.collate_fn([loader.dataset[0]])
                with autocast_to(model, dtype_of_loop(runner.val_loop, runner.cfg)):
                    samples = model.eval().val_step(batch)[:1]
                evaluator.process(data_samples=samples, data_batch=batch)
            except (InputError, torch.cuda.OutOfMemoryError):
                raise
            except Exception as error:
                trace = ''.join(traceback.format_tb(error.__traceback__)[-_FRAMES_SHOWN:])
                raise InputError(f'Validation would fail, so nothing was trained: {error!r}, in\n{trace}') from error
        for metric in evaluator.metrics:
            metric.results.clear()


class LeanPredictionHook(Hook):
    """Speeds the heads up on a CPU, and guards against float16's overflow on a GPU.

    It also scores large images in little memory, unless TTA needs their whole logits.
    """

    def __init__(self) -> None:
        self._changes = ExitStack()

    def before_val(self, runner: Runner) -> None:
        """Also before testing."""
        self._changes.enter_context(fast_heads(unwrap(runner.model)))
        self._changes.enter_context(float32_after_overflow(unwrap(runner.model)))
        if not any(isinstance(module, BaseTTAModel) for module in runner.model.modules()):
            self._changes.enter_context(task_of(runner.cfg).in_little_memory(unwrap(runner.model)))

    def after_val(self, runner: Runner) -> None:
        """Leaves the model as it was."""
        self._changes.close()

    before_test, after_test = before_val, after_val


class SaveConfigHook(Hook):
    """Saves the run's plain config in the work folder, once every check has passed."""

    priority = 'LOWEST'

    @master_only
    def before_train(self, runner: Runner) -> None:
        """If the user has a file of the config's name there, ours takes another."""
        cfg = copy.deepcopy(runner.cfg)
        cfg.launcher, cfg.work_dir = 'none', runner.cfg.get('work_dir') or runner.work_dir
        if cfg.get('resume'):
            cfg.resume, cfg.load_from = False, None
        text = config_text(cfg)
        path = Path(runner.work_dir, Path(runner.cfg.filename or 'config.py').with_suffix('.py').name)
        if not files.is_ours(path):
            path = files.place_for(path, text)
        if files.is_ours(path) or not path.exists():
            files.write_text(path, text)
        runner.logger.info(f'The config of this run is {path}')


class NoteStartHook(Hook):
    """Notes that a run has passed every check, and is about to take its first step."""

    priority = 'LOWEST'
    started = False

    def before_train(self, runner: Runner) -> None:
        """It is the last hook to run."""
        self.started = True

    before_test = before_train


class StopOnNaNHook(Hook):
    """float16 training may skip a few steps and recover. A loss that stays NaN does not."""

    PATIENCE = 20
    streak = 0

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: dict | None = None
    ) -> None:
        """Counts the steps in a row whose loss is not finite. It reads the log's copy, so the GPU need not stop."""
        logged = runner.message_hub.log_scalars.get('train/loss')
        self.streak = 0 if logged is None or math.isfinite(logged.current()) else self.streak + 1
        if self.streak >= self.PATIENCE:
            raise DivergedError(runner, f'the loss was NaN or infinite for {self.streak} iterations in a row')


class ShareBuffersHook(Hook):
    """Gives every rank rank 0's batch-norm statistics, so that validation scores the model that is saved."""

    priority = 'HIGH'

    def before_val(self, runner: Runner) -> None:
        """Broadcasts every buffer."""
        for buffer in runner.model.buffers():
            broadcast(buffer)

    after_train = before_val
