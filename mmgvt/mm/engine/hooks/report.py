"""Gathering a run's curves and validation details, writing report.html, and logging the final summary."""

from __future__ import annotations

import os
import shlex
import sys
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np
from mmengine.dist import all_gather_object, broadcast_object_list, is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from ....errors import CheckpointError
from ....utils import files
from ....utils.sharing import public_name
from ....viz.drawing import SCORE_THRESHOLD
from ....viz.report.gallery import Example, Gallery
from ....viz.report.history import History, Step, Validation
from ....viz.report.page import headline_scores, render
from ....weights.work_dir import checkpoint_in
from ...run_folder import RunFolder
from ...tasks import ToolboxTask, task_of
from ...terminal import scores_in_a_line, table
from ..state import state_of
from .outputs import unpadded_length

REPORT, HISTORY = 'report.html', 'history.json'
_POINTS, _MIN_WINDOW = 400, 5  # the loss curve's points, and the fewest steps that one averages
_MIN_POINTS = 20  # a very short run averages fewer steps, to get this many


def _captions(paths: Sequence[str]) -> list[str]:
    """Returns each image's public name, after that of its folder if the images lie in several, as in `cat/1.jpg`."""
    images = [Path(os.path.abspath(path)) for path in paths]
    if len({image.parent for image in images}) == 1:
        return [public_name(image) for image in images]
    return [f'{public_name(image.parent)}/{public_name(image)}' for image in images]


class _ValidationDetails:
    """The accumulator and the gallery of one validation, on this rank."""

    def __init__(self, runner: Runner, task: ToolboxTask) -> None:
        self.task, self.dataset = task, runner.val_dataloader.dataset
        self.meta, self.accumulator, self.gallery = self.dataset.metainfo, task.new_accumulator(), Gallery()
        paths = [self.dataset.get_data_info(index)['img_path'] for index in range(len(self.dataset))]
        self._by_path = {path: (index, name) for index, (path, name) in enumerate(zip(paths, _captions(paths)))}
        self._remaining = unpadded_length(runner, self.dataset)

    def add(self, samples: Sequence[BaseDataElement]) -> None:
        for sample in samples[: max(0, self._remaining)]:
            (index, name), image = self._by_path[sample.img_path], Path(sample.img_path)
            record = self.dataset.get_data_info(index)
            quality = self.task.update(self.accumulator, sample, record, self.meta)
            if quality is not None and self.gallery.admits(quality):
                prediction = self.task.result(image, sample, self.meta, SCORE_THRESHOLD)
                self.gallery.add(
                    [Example(quality, name, prediction, self.task.ground_truth(image, sample, record, self.meta))]
                )
        self._remaining -= len(samples)


@HOOKS.register_module()
class ReportHook(Hook):
    """Writes report.html and history.json. An error in the report is only a warning, and the run goes on."""

    priority = 98

    def __init__(self) -> None:
        self.history, self._is_training = History(), False
        self._losses: list[float] = []
        self._details: _ValidationDetails | None = None

    def before_train(self, runner: Runner) -> None:
        """Continues the curves of a resumed run. A new run keeps a copy of any earlier report that has scores."""
        self._history_path, self._path = (
            files.rewritable_path(Path(runner.work_dir, name)) for name in (HISTORY, REPORT)
        )
        if not runner.iter and is_main_process() and History.read(self._history_path, sys.maxsize).validations:
            files.keep_copy(self._history_path)
            files.keep_copy(self._path)
        self.history, self._is_training = History.read(self._history_path, runner.iter), True
        self._iteration, state = runner.iter, state_of(runner)
        self._is_stale = state.is_other_val_data(state.resumed_meta.get('val_data'))
        if self._is_stale and runner.iter not in self.history.data_changes:
            self.history.data_changes.append(runner.iter)
        self._window = max(1, runner.max_iters // _POINTS, min(_MIN_WINDOW, runner.max_iters // _MIN_POINTS))
        state.cleanup.push(lambda failure, *_: self._finish(runner, failure is not None))

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        logged, self._iteration = runner.message_hub.log_scalars, runner.iter + 1  # already on the CPU
        self._losses += [logged['train/loss'].current()] if 'train/loss' in logged else []
        if self._losses and (self._iteration % self._window == 0 or self._iteration == runner.max_iters):
            rate = max((values.current() for key, values in logged.items() if key.endswith('lr')), default=0)
            self.history.steps.append(Step(self._iteration, float(np.mean(self._losses)), float(rate)))
            self._losses.clear()

    def _attempt(self, runner: Runner, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:  # a config may have any dataset and any model
            self._details = None
            runner.logger.warning(f'The report is incomplete: {error!r}')

    def before_val_epoch(self, runner: Runner) -> None:
        task, self._details = task_of(runner.cfg), None
        if self._is_training and isinstance(task, ToolboxTask):
            self._attempt(runner, lambda: setattr(self, '_details', _ValidationDetails(runner, task)))

    def after_val_iter(self, runner: Runner, outputs: Sequence[BaseDataElement] = (), **_: Any) -> None:
        if details := self._details:
            self._attempt(runner, lambda: details.add(outputs))

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        """Gathers all ranks' details, and rewrites the report."""
        if not self._is_training:
            return
        scalars = {key: float(value) for key, value in (metrics or {}).items() if isinstance(value, Real)}
        self.history.validations.append(Validation(runner.iter, scalars))
        self._is_stale = False
        local, self.history.details = self._details, {}
        shares = all_gather_object(local and (local.accumulator, local.gallery))
        if is_main_process() and local and all(shares):
            self._attempt(
                runner, lambda: self.history.details.update(_merged_details(shares, local.meta['classes'], scalars))
            )
        self._write(runner, f'Training, at iteration {runner.iter:,} of {runner.max_iters:,}.')

    def after_train(self, runner: Runner) -> None:
        """Validates the last weights, unless they have been scored on the present data."""
        is_scored = [not self._is_stale and any(each.iteration == runner.iter for each in self.history.validations)]
        broadcast_object_list(is_scored)
        if runner.val_loop is not None and not is_scored[0]:
            runner.val_loop.run()

    def _write(self, runner: Runner, status: str) -> None:
        def write() -> None:
            self.history.write(self._history_path)
            facts, title = (
                {**state_of(runner).facts, **self._best_scores(runner)},
                public_name(Path(runner.work_dir).resolve()),
            )
            files.write_text(self._path, render(title, status, facts, task_of(runner.cfg).scores, self.history))

        if is_main_process():
            self._attempt(runner, write)

    def _best_scores(self, runner: Runner) -> dict[str, str]:
        best = [each for each in self.history.validations if each.iteration == state_of(runner).best_iteration]
        return {'Best': _format_validation(runner, best[-1])} if best else {}

    def _finish(self, runner: Runner, was_stopped: bool) -> None:
        self._is_training, self._details = False, None
        if not state_of(runner).has_started or not is_main_process():
            return
        status = (
            f'{"Stopped" if was_stopped else "Finished"} after {self._iteration:,} of {runner.max_iters:,} iterations.'
        )
        self._write(runner, status)
        rows = {'Last': _format_validation(runner, self.history.validations[-1])} if self.history.validations else {}
        rows.update(self._best_scores(runner), Report=str(self._path))
        if saved := RunFolder(runner.cfg, runner.work_dir).checkpoints():
            with suppress(CheckpointError):  # they are in another folder
                saved.insert(0, checkpoint_in(Path(runner.work_dir)))
            rows['Weights'] = ' and '.join(dict.fromkeys(map(str, saved[:2])))
            if not was_stopped and isinstance(task_of(runner.cfg), ToolboxTask):
                rows['Next'] = _next_commands(runner.work_dir)
        runner.logger.info(status + table(rows))


def _next_commands(work_dir: str) -> str:
    folder = shlex.quote(work_dir if not work_dir.startswith('-') else f'./{work_dir}')
    commands = f'predict {folder} IMAGES_OR_VIDEOS', f'test {folder} --data DIR --split test', f'export {folder}'
    return f'\n{"":11}'.join(f'mmgvt {command}' for command in commands)


def _format_validation(runner: Runner, validation: Validation) -> str:
    scores = scores_in_a_line(headline_scores(task_of(runner.cfg).scores, validation.metrics))
    return f'{scores}, at iteration {validation.iteration:,}'


def _merged_details(shares: Sequence[Any], classes: Sequence[str], metrics: dict[str, float]) -> dict[str, Any]:
    (accumulator, gallery), *others = shares
    for other_accumulator, other_gallery in others:
        accumulator.merge(other_accumulator)
        gallery.add(other_gallery.examples)
    return {**accumulator.details(classes, metrics), 'quality': accumulator.quality, **gallery.details()}
