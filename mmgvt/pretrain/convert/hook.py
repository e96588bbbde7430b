"""`TeacherHook`, which makes an ordinary run a conversion."""

from __future__ import annotations

import copy
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any, Iterator

import torch
from mmengine.config import Config
from mmengine.dist import broadcast, is_main_process
from mmengine.hooks import CheckpointHook, Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ...errors import InputError
from ...mm import compat
from ...mm.distributed import barrier, from_main_process
from ...mm.engine.dataset_checks import check_class_order
from ...mm.engine.hooks.model import one_size_at_a_time
from ...mm.engine.state import state_of
from ...mm.inference.fast_heads import fast_heads
from ...mm.inference.guards import keep_boxes_in_float32
from ...mm.model import build_model, model_state, unwrap
from ...mm.tasks import task_of
from ...mm.terminal import log_file_only, scores_in_a_line, table
from ...viz.report.page import headline_scores
from ...weights import read_checkpoint
from ...weights.manifest import BEST
from .fold import readers_of, take_heads
from .losses import loss_with_teacher

_MAX_BATCHES = 200  # that the maps between the backbones are fitted on


@HOOKS.register_module()
class TeacherHook(Hook):
    """Gives the run's model the heads of a trained one, trains it beside that teacher, and compares the two.

    It does nothing in a run that starts from `load_from`, such as one that fine-tunes a converted model.

    Args:
        model: The teacher's settings.
        checkpoint: The teacher's weights.
    """

    priority = 92  # after the backbone has been inherited

    def __init__(self, model: dict, checkpoint: str) -> None:
        self.settings, self.checkpoint = model, checkpoint
        self.teacher: Any = None

    def before_train(self, runner: Runner) -> None:
        if runner.cfg.get('load_from'):
            return
        student, state = unwrap(runner.model), state_of(runner)
        kept = {key: runner.cfg[key] for key in ('default_scope', 'data_preprocessor') if key in runner.cfg}
        self.teacher = build_model(Config(dict(kept, model=self.settings)), self.checkpoint)
        self.teacher.requires_grad_(False).to(next(student.parameters()).device)
        keep_boxes_in_float32(self.teacher)
        learned, listed = self.teacher.dataset_meta.get('classes'), runner.train_dataloader.dataset.metainfo['classes']
        if learned and len(learned) != len(listed):
            raise InputError(f'{self.checkpoint} knows {len(learned)} classes, and the data has {len(listed)}')
        check_class_order(learned or (), listed, self.checkpoint)
        readers = readers_of(runner.cfg.model)
        if not state.loaded_from:
            if is_main_process():
                take_heads(student.eval(), self.teacher, readers, _random_batches(runner, student))
            barrier()
            for tensor in student.state_dict().values():
                broadcast(tensor)
        features = [reader.name for reader in readers if reader.name.startswith(('neck.', 'decode_head.lat'))]
        features += [name for name in ('decode_head.bottleneck.conv',) if hasattr(student, 'decode_head')]
        student.loss = partial(loss_with_teacher, student, self.teacher, features)
        state.cleanup.callback(delattr, student, 'loss')

    def before_train_epoch(self, runner: Runner) -> None:
        """Saves and scores the fit alone, so that a run resumes from it and never ends with a worse best.pth."""
        if self.teacher is None or runner.iter:
            return
        for hook in runner.hooks:
            if isinstance(hook, CheckpointHook):
                compat.save_periodic_checkpoint(hook, runner)
        if runner.val_loop is not None:
            runner.val_loop.run()

    def after_train(self, runner: Runner) -> None:
        if self.teacher is None or runner.val_loop is None:
            return
        student, best = unwrap(runner.model), Path(runner.work_dir, BEST)
        last = copy.deepcopy(student.state_dict())
        student.load_state_dict(
            from_main_process(lambda: model_state(read_checkpoint(best)) if best.exists() else last)
        )
        rows = dict(Teacher=_summary(runner, self.teacher), Student=_summary(runner, student))
        student.load_state_dict(last)
        state_of(runner).facts.update(rows)
        runner.logger.info(f'The teacher and the best student, in float32:{table(rows)}')


def _random_batches(runner: Runner, model: Any) -> Iterator[torch.Tensor]:
    """Yields normalised training images. It does not use the run's loader, whose sampler must keep its order."""
    loader = runner.train_dataloader
    for indices in torch.randint(len(loader.dataset), (_MAX_BATCHES, compat.train_batch_size(runner))).tolist():
        yield model.data_preprocessor(loader.collate_fn([loader.dataset[index] for index in indices]), True)['inputs']


@torch.no_grad()
def _summary(runner: Runner, model: Any) -> str:
    """Validates a model, and returns its scores, its size and its median time for an image."""
    loader, evaluator, task, seconds = runner.val_dataloader, runner.val_loop.evaluator, task_of(runner.cfg), []
    with fast_heads(model.eval()), task.low_memory(model), one_size_at_a_time(model, task), log_file_only():
        for batch in loader:
            start = time.perf_counter()
            samples = model.val_step(batch)
            if next(model.parameters()).is_cuda:
                torch.cuda.synchronize()
            seconds.append((time.perf_counter() - start) / len(samples))
            evaluator.process(data_samples=samples, data_batch=batch)
        scores = scores_in_a_line(headline_scores(task.scores, evaluator.evaluate(len(loader.dataset))))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return f'{scores}; {parameters / 1e6:.1f}M parameters; {1000 * statistics.median(seconds):.0f} ms an image'
