"""Gathering a run's curves and its validations' details, writing report.html, and summing the run up."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Sequence

import numpy as np
from mmengine.dist import all_gather_object, broadcast_object_list, is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from ...errors import CheckpointError
from ...utils import files
from ...utils.sharing import public_name
from ...viz.drawing import SCORE_THRESHOLD
from ...viz.report.gallery import Example, Gallery
from ...viz.report.history import History, Step, Validation
from ...viz.report.page import headline, render
from ...weights.work_dir import checkpoint_in
from ..tasks import ToolboxTask, task_of
from .best import KeepBestHook
from .hooks.outputs import own_share
from .run_folder import RunFolder
from .terminal import next_commands, scores_in_a_line, table

if TYPE_CHECKING:
    from .runner import GVTRunner

REPORT, HISTORY = 'report.html', 'history.json'
_POINTS, _LEAST_WINDOW = 400, 5  # of the loss curve; and the steps that a point averages, unless the run is very short
_FEWEST_POINTS = 20


def _captions(paths: Sequence[str]) -> list[str]:
    """Returns each image's public name, after that of its folder if the images lie in several, as in `cat/1.jpg`."""
    images = [Path(os.path.abspath(path)) for path in paths]
    if len({image.parent for image in images}) == 1:
        return [public_name(image) for image in images]
    return [f'{public_name(image.parent)}/{public_name(image)}' for image in images]


class _Examination:
    """One validation, as this rank sees it."""

    def __init__(self, runner: Runner, task: ToolboxTask) -> None:
        self.task, self.dataset = task, runner.val_dataloader.dataset
        self.meta, self.tally, self.gallery = self.dataset.metainfo, task.new_tally(), Gallery()
        paths = [self.dataset.get_data_info(index)['img_path'] for index in range(len(self.dataset))]
        self._known = {path: (index, name) for index, (path, name) in enumerate(zip(paths, _captions(paths)))}
        self._remaining = own_share(runner, self.dataset)

    def add(self, samples: Sequence[BaseDataElement]) -> None:
        for sample in samples[: max(0, self._remaining)]:
            (index, name), image = self._known[sample.img_path], Path(sample.img_path)
            record = self.dataset.get_data_info(index)
            quality = self.task.judge(self.tally, sample, record, self.meta)
            if quality is not None and self.gallery.admits(quality):
                found = self.task.result(image, sample, self.meta, SCORE_THRESHOLD)
                self.gallery.add([Example(quality, name, found, self.task.labelled(image, sample, record, self.meta))])
        self._remaining -= len(samples)


class ReportHook(Hook):
    """A fault in the report costs its details and a warning, and never the run."""

    priority = 'LOWEST'

    def __init__(self, best: KeepBestHook) -> None:
        self.history, self._best, self._is_training = History(), best, False
        self._losses: list[float] = []
        self._examination: _Examination | None = None

    def before_train(self, runner: GVTRunner) -> None:
        """A resumed run continues its curves. A new run keeps a copy of any earlier report that has scores."""
        self._history_path, self._path = (files.own_place(Path(runner.work_dir, name)) for name in (HISTORY, REPORT))
        if not runner.iter and is_main_process() and History.read(self._history_path, sys.maxsize).validations:
            files.keep_copy(self._history_path)
            files.keep_copy(self._path)
        self.history, self._is_training = History.read(self._history_path, runner.iter), True
        self._iteration = runner.iter
        self._window = max(1, runner.max_iters // _POINTS, min(_LEAST_WINDOW, runner.max_iters // _FEWEST_POINTS))
        runner.at_the_end.push(lambda failure, *_: self._finish(runner, failure is not None))

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: object = None
    ) -> None:
        """It reads the log's copies, so the GPU need not stop."""
        logged, self._iteration = runner.message_hub.log_scalars, runner.iter + 1
        self._losses += [logged['train/loss'].current()] if 'train/loss' in logged else []
        if self._losses and (self._iteration % self._window == 0 or self._iteration == runner.max_iters):
            rate = max((values.current() for key, values in logged.items() if key.endswith('lr')), default=0)
            self.history.steps.append(Step(self._iteration, float(np.mean(self._losses)), float(rate)))
            self._losses.clear()

    def _attempt(self, runner: Runner, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:  # a config may have any dataset and any model
            self._examination = None
            runner.logger.warning(f'The report is incomplete: {error!r}')

    def before_val_epoch(self, runner: Runner) -> None:
        """A task with classes is examined image by image."""
        task, self._examination = task_of(runner.cfg), None
        if self._is_training and isinstance(task, ToolboxTask):
            self._attempt(runner, lambda: setattr(self, '_examination', _Examination(runner, task)))

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: Sequence[BaseDataElement] = ()
    ) -> None:
        """Adds the batch."""
        if examination := self._examination:
            self._attempt(runner, lambda: examination.add(outputs))

    def after_val_epoch(self, runner: GVTRunner, metrics: dict | None = None) -> None:
        """Gathers all ranks' findings, and rewrites the report."""
        if not self._is_training:
            return
        scalars = {key: float(value) for key, value in (metrics or {}).items() if isinstance(value, Real)}
        self.history.validations.append(Validation(runner.iter, scalars))
        own, self.history.details = self._examination, {}
        shares = all_gather_object(own and (own.tally, own.gallery))
        if is_main_process() and own and all(shares):
            self._attempt(runner, lambda: self.history.details.update(_details(shares, own.meta['classes'], scalars)))
        self._write(runner, f'Training, at iteration {runner.iter:,} of {runner.max_iters:,}.')

    def after_train(self, runner: Runner) -> None:
        """A run that was stopped in its last validation, or that had none due, is validated now."""
        is_scored = [any(each.iteration == runner.iter for each in self.history.validations)]
        broadcast_object_list(is_scored)
        if runner.val_loop is not None and not is_scored[0]:
            runner.val_loop.run()

    def _write(self, runner: GVTRunner, status: str) -> None:
        def write() -> None:
            self.history.write(self._history_path)
            facts, title = {**runner.facts, **self._best_scores(runner)}, public_name(Path(runner.work_dir).resolve())
            files.write_text(self._path, render(title, status, facts, task_of(runner.cfg).scores, self.history))

        if is_main_process():
            self._attempt(runner, write)

    def _best_scores(self, runner: Runner) -> dict[str, str]:
        best = [each for each in self.history.validations if each.iteration == self._best.iteration]
        return {'Best': _in_a_line(runner, best[-1])} if best else {}

    def _finish(self, runner: GVTRunner, was_stopped: bool) -> None:
        self._is_training, self._examination = False, None
        if not runner.has_started or not is_main_process():
            return
        status = (
            f'{"Stopped" if was_stopped else "Finished"} after {self._iteration:,} of {runner.max_iters:,} iterations.'
        )
        self._write(runner, status)
        rows = {'Last': _in_a_line(runner, self.history.validations[-1])} if self.history.validations else {}
        rows.update(self._best_scores(runner), Report=str(self._path))
        if saved := RunFolder.of(runner.cfg, runner.work_dir).checkpoints():
            with suppress(CheckpointError):  # they are in another folder
                saved.insert(0, checkpoint_in(Path(runner.work_dir)))
            rows['Weights'] = ' and '.join(dict.fromkeys(map(str, saved[:2])))
            if not was_stopped and isinstance(task_of(runner.cfg), ToolboxTask):
                rows['Next'] = next_commands(runner.work_dir)
        runner.logger.info(status + table(rows))


def _in_a_line(runner: Runner, validation: Validation) -> str:
    scores = scores_in_a_line(headline(task_of(runner.cfg).scores, validation.metrics))
    return f'{scores}, at iteration {validation.iteration:,}'


def _details(shares: Sequence[Any], classes: Sequence[str], metrics: dict[str, float]) -> dict[str, Any]:
    (tally, gallery), *others = shares
    for other_tally, other_gallery in others:
        tally.merge(other_tally)
        gallery.add(other_gallery.examples)
    return {**tally.details(classes, metrics), 'quality': tally.quality, **gallery.details()}
