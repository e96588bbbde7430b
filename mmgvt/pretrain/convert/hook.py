"""`TeacherHook`, which makes an ordinary run a conversion."""

from __future__ import annotations

import copy
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook, Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner, set_random_seed

from ...errors import InputError
from ...mm import compat
from ...mm.class_rows import load_matching_classes
from ...mm.distributed import from_main_process
from ...mm.engine.dataset_checks import check_class_order
from ...mm.engine.state import state_of
from ...mm.inference.guards import keep_boxes_in_float32
from ...mm.model import build_model, model_state, unwrap
from ...weights import read_checkpoint
from ...weights.manifest import BEST
from ...weights.save import cpu_state_dict
from ..datasets import first_images
from ..estimate import fit_seconds, teacher_seconds
from .comparison import as_lines, compare
from .config import require_convertible
from .fit import fit_student
from .fit_heads import Channels
from .losses import loss_with_teacher

_CHANNELS = 'teacher_channels'  # in a checkpoint's meta
_FIT_SHARE = 0.6  # the time of a conversion's fit, as a share of inheriting's


@HOOKS.register_module()
class TeacherHook(Hook):
    """Fits the run's model to a trained one, trains it beside that teacher, and compares the two.

    It does nothing in a run that starts from `load_from`, such as one that fine-tunes a converted model.

    Args:
        model: The teacher's settings.
        checkpoint: The teacher's weights.
        fit_only: The teacher only gives the starting weights. The run may then have other classes.
    """

    priority = 89  # after every check that could refuse the run, and in place of `InheritHook`

    def __init__(self, model: dict, checkpoint: str, fit_only: bool = False) -> None:
        self.settings, self.checkpoint, self.fit_only = model, checkpoint, fit_only
        self.teacher: Any = None
        self.channels: Channels = {}

    def estimate(self, runner: Runner) -> dict[str, float]:
        """Returns the seconds of the fit and of the teacher's part of the steps, for EtaHook."""
        if runner.cfg.get('load_from') or state_of(runner).loaded_from:
            return {}
        backbone = unwrap(runner.model).backbone
        device, images = next(backbone.parameters()).device, first_images(runner.train_dataloader.dataset)
        pixels = mean(image.shape[1:].numel() for image in images) * compat.train_batch_size(runner) * runner.max_iters
        return {
            'converting': _FIT_SHARE * fit_seconds(backbone.architecture.embed_dims, device),
            'running the teacher': 0.0 if self.fit_only else teacher_seconds(pixels, device),
        }

    def before_train(self, runner: Runner) -> None:
        student, state = unwrap(runner.model), state_of(runner)
        if runner.cfg.get('load_from') or (self.fit_only and state.loaded_from):
            return
        require_convertible(self.settings)
        kept = {key: runner.cfg[key] for key in ('default_scope', 'data_preprocessor') if key in runner.cfg}
        teacher = build_model(Config(dict(kept, model=self.settings)), self.checkpoint)
        keep_boxes_in_float32(teacher.requires_grad_(False).to(next(student.parameters()).device))
        learned, listed = teacher.dataset_meta.get('classes') or (), runner.train_dataloader.dataset.metainfo['classes']
        if self.fit_only:  # the model index knows the classes of a file that does not name them
            learned = learned or (runner.cfg.get('from_model') or {}).get('classes', ())
        else:
            if learned and len(learned) != len(listed):
                raise InputError(f'{self.checkpoint} knows {len(learned)} classes, and the data has {len(listed)}')
            check_class_order(learned, listed, self.checkpoint)
            learned = listed
        if state.loaded_from:
            self.channels = state.resumed_meta.get(_CHANNELS, {})
        else:
            self._fit(runner, student, teacher, learned, listed)
        if not self.fit_only:
            self.teacher, student.loss = teacher, partial(loss_with_teacher, student, teacher, self.channels)
            state.cleanup.callback(delattr, student, 'loss')

    def _fit(self, runner: Runner, student: Any, teacher: Any, learned: Any, listed: Any) -> None:
        """Fits the student on rank 0, and gives its weights to all ranks."""

        def fit() -> tuple[dict, Channels]:
            runner.logger.info(f'Fitting the model to {self.checkpoint}')
            set_random_seed(runner.seed)
            loader, batch_size = runner.train_dataloader, compat.train_batch_size(runner)
            heads, channels = fit_student(student.eval(), teacher, self.checkpoint, loader, batch_size)
            summary = load_matching_classes(student, heads, learned, listed, self.checkpoint)
            if self.fit_only:
                runner.logger.info(summary)
            return cpu_state_dict(student), channels

        weights, self.channels = from_main_process(fit)
        student.load_state_dict(weights)
        runner.set_randomness(**{**runner.cfg.get('randomness', {}), 'seed': runner.seed})

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self.teacher is not None:
            checkpoint['meta'][_CHANNELS] = self.channels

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
        table = state_of(runner).comparison = compare(runner, dict(Teacher=self.teacher, Student=student))
        student.load_state_dict(last)
        if is_main_process():
            labels = runner.cfg.get('validated_on', 'the validation set')
            runner.logger.info(f'The teacher and the best student, in float32 on {labels}:{as_lines(table)}')
