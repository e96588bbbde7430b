"""Checks before a run's first step, so that what would fail, or train wrongly, costs no GPU time."""

from __future__ import annotations

import traceback
from contextlib import ExitStack

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch.utils.data import DataLoader, IterableDataset

from ....errors import InputError
from ....network import GVT
from ...config import config_text
from ...inference.amp import autocast_to, dtype_of_loop
from ...model import unwrap
from ...tasks import Segmentation, ToolboxTask, task_of
from ...widths import check_widths
from ..dataset_checks import check_class_count, check_class_order, check_label_maps
from ..state import state_of
from .model import one_size_at_a_time

_FRAMES_SHOWN = 3


@HOOKS.register_module()
class PreflightHook(Hook):
    """Refuses a model whose channels or classes do not match, and one that fails on a validation batch."""

    priority = 70  # before any inheriting

    def before_run(self, runner: Runner) -> None:
        if isinstance(runner.cfg.get('model'), dict):
            check_widths(runner.cfg.model, unwrap(runner.model))

    def before_train(self, runner: Runner) -> None:
        config_text(runner.cfg)  # which refuses a config that could not be saved
        _check_classes(runner, runner.train_dataloader)
        dataset = runner.train_dataloader.dataset
        if isinstance(task_of(runner.cfg), Segmentation) and hasattr(dataset, 'metainfo'):
            check_label_maps(dataset)
        _warn_of_unscaled_lr(runner)
        if runner.val_loop is not None:
            _check_classes(runner, runner.val_dataloader)
            if not isinstance(runner.val_dataloader.dataset, IterableDataset):
                try_validation(runner)

    def before_val(self, runner: Runner) -> None:
        _check_classes(runner, runner.val_dataloader)

    def before_test(self, runner: Runner) -> None:
        _check_classes(runner, runner.test_dataloader)


def _check_classes(runner: Runner, loader: DataLoader) -> None:
    classes, state = getattr(loader.dataset, 'metainfo', {}).get('classes') or (), state_of(runner)
    check_class_order(state.loaded_classes, classes, state.loaded_from)
    if isinstance(task_of(runner.cfg), ToolboxTask):
        check_class_count(runner.cfg.get('model'), classes)


def _warn_of_unscaled_lr(runner: Runner) -> None:
    scaling, recipe = runner.auto_scale_lr or {}, state_of(runner).recipe
    if recipe and not scaling.get('enable'):
        batch = recipe.batch * recipe.accumulated
        if scaling.get('base_batch_size', batch) not in (batch, recipe.batch):
            runner.logger.warning(
                f'The learning rate was set for a total batch of {scaling["base_batch_size"]}, and this run has '
                f'{batch}. --auto-scale-lr scales it.'
            )


def try_validation(runner: Runner) -> None:
    """Validates two images at most, and leaves the model, the metrics and the random state as they were."""
    model, loader, evaluator = unwrap(runner.model), runner.val_dataloader, runner.val_loop.evaluator
    indices = sorted({0, len(loader.dataset) - 1})[: loader.batch_size or 1]
    with ExitStack() as changes, torch.no_grad(), torch.random.fork_rng([]):
        changes.enter_context(task_of(runner.cfg).low_memory(model))
        changes.enter_context(one_size_at_a_time(model, task_of(runner.cfg)))
        changes.callback(model.train, model.training)
        for network in model.modules():
            if isinstance(network, GVT) and next(network.parameters()).is_cuda:  # the self-test comes later
                changes.callback(network.set_backend, network.backend)
                network.set_backend('torch')
        try:
            batch = loader.collate_fn([loader.dataset[index] for index in indices])
            with autocast_to(model, dtype_of_loop(runner.val_loop, runner.cfg)):
                samples = model.eval().val_step(batch)[: len(indices)]
            evaluator.process(data_samples=samples, data_batch=batch)
        except (InputError, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:
            trace = ''.join(traceback.format_tb(error.__traceback__)[-_FRAMES_SHOWN:])
            raise InputError(f'Validation would fail, so nothing was trained: {error!r}, in\n{trace}') from error
    for metric in evaluator.metrics:
        metric.results.clear()
