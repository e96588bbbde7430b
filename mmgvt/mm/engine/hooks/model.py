"""Hooks that adapt a toolbox's model while it runs. They change no weight and no key."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel
from mmengine.registry import HOOKS
from mmengine.runner import BaseLoop, Runner

from ....utils.patching import replace_methods
from ...config.precision import evaluation_dtype, is_float32_throughout
from ...distributed import spans_nodes
from ...heads.frozen import freeze
from ...heads.training import speed_up_training
from ...inference.amp import fastest_dtype
from ...inference.guards import allow_batch_of_one, keep_boxes_in_float32
from ...inference.overflow import float32_after_overflow
from ...model import unwrap
from ...tasks import Segmentation, Task, task_of
from ..state import state_of


class _EvaluationHook(Hook):
    """Patches the model during each validation and test. `enter` adds the patches to `self.changes`."""

    def __init__(self) -> None:
        self.changes = ExitStack()

    def enter(self, runner: Runner, loop: BaseLoop) -> None:
        raise NotImplementedError

    def before_val(self, runner: Runner) -> None:
        self.changes.close()  # in case an error ended the last one
        self.enter(runner, runner.val_loop)

    def before_test(self, runner: Runner) -> None:
        self.changes.close()
        self.enter(runner, runner.test_loop)

    def after_val(self, runner: Runner) -> None:
        self.changes.close()

    after_test = after_val


@HOOKS.register_module()
class ModelGuardsHook(_EvaluationHook):
    """Lets the model run in half precision, on a batch of one image or of mixed sizes, and on several nodes."""

    priority = 'HIGHEST'
    _has_guards = _spans_nodes = False

    def before_run(self, runner: Runner) -> None:
        if not self._has_guards:
            keep_boxes_in_float32(runner.model)
            allow_batch_of_one(runner.model)
            if hasattr(unwrap(runner.model), 'allow_bfloat16'):  # a distiller, whose teacher has its own precision
                unwrap(runner.model).allow_bfloat16 = not is_float32_throughout(runner.cfg)
            self._has_guards, self._spans_nodes = True, spans_nodes()

    def before_train(self, runner: Runner) -> None:
        if runner.val_loop is not None:
            _disable_slow_fp16(runner, runner.val_loop)

    def before_val(self, runner: Runner) -> None:
        self.sync_buffers(runner)
        super().before_val(runner)

    def sync_buffers(self, runner: Runner) -> None:
        """Gives every rank the batch-norm statistics of rank 0, so that validation scores the model that is saved."""
        for buffer in runner.model.buffers():
            broadcast(buffer)

    after_train = sync_buffers

    def enter(self, runner: Runner, loop: BaseLoop) -> None:
        if _disable_slow_fp16(runner, loop) and get_device() == 'cuda':
            # mmengine's loops use autocast's current dtype. A disabled autocast sets that dtype and nothing else.
            self.changes.enter_context(torch.autocast('cuda', evaluation_dtype(runner.cfg), enabled=False))
        self.changes.enter_context(float32_after_overflow(unwrap(runner.model)))
        self.changes.enter_context(one_size_at_a_time(unwrap(runner.model), task_of(runner.cfg)))
        for metric in loop.evaluator.metrics if self._spans_nodes else ():
            if getattr(metric, 'collect_dir', None) is None:  # mmengine's default needs a shared disk
                metric.collect_device = 'gpu'


def _disable_slow_fp16(runner: Runner, loop: BaseLoop) -> bool:
    """Turns a loop's `fp16` off where float32 is faster. Returns whether it stays on."""
    if getattr(loop, 'fp16', False):
        loop.fp16 = fastest_dtype(unwrap(runner.model), evaluation_dtype(runner.cfg), training=False) != torch.float32
    return getattr(loop, 'fp16', False)


def one_size_at_a_time(model: Any, task: Task) -> ExitStack:
    """Makes a segmentor predict a batch of mixed sizes image by image. mmseg would fail on an assertion."""

    def split(step: Any) -> Any:
        def run(batch: dict) -> list:
            if len({image.shape for image in batch['inputs']}) == 1:
                return step(batch)
            singles = ({key: [values[index]] for key, values in batch.items()} for index in range(len(batch['inputs'])))
            return [step(single)[0] for single in singles]

        return run

    names = ('val_step', 'test_step') if isinstance(task, Segmentation) else ()
    return replace_methods(model, {name: split(getattr(model, name)) for name in names})


@HOOKS.register_module()
class FastInferenceHook(_EvaluationHook):
    """Freezes the model, for speed on a CPU. It scores large images in little memory, unless TTA needs whole logits."""

    def enter(self, runner: Runner, loop: BaseLoop) -> None:
        self.changes.enter_context(freeze(unwrap(runner.model)))
        if not any(isinstance(module, BaseTTAModel) for module in runner.model.modules()):
            self.changes.enter_context(task_of(runner.cfg).low_memory(unwrap(runner.model)))


@HOOKS.register_module()
class FastTrainingHook(Hook):
    """Speeds the neck and heads up on a CPU, in each training step."""

    priority = 'VERY_HIGH'  # so that other hooks find the model as it was after a step

    def __init__(self) -> None:
        self.changes = ExitStack()

    def before_train(self, runner: Runner) -> None:
        state_of(runner).cleanup.callback(self.changes.close)

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        self.changes.enter_context(speed_up_training(unwrap(runner.model)))

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        self.changes.close()
