"""Gathering a run's curves, writing report.html, and logging the final summary."""

from __future__ import annotations

import shlex
import sys
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ....errors import CheckpointError
from ....utils import files
from ....utils.sharing import public_name
from ....viz.report.history import History, Step, Validation
from ....viz.report.page import headline_scores, render
from ....weights.manifest import read_meta
from ....weights.work_dir import checkpoint_in
from ...run_folder import RunFolder
from ...tasks import ToolboxTask, task_of
from ...terminal import scores_in_a_line, table
from ..state import state_of

REPORT, HISTORY = 'report.html', 'history.json'
_POINTS, _MIN_WINDOW = 400, 5  # the loss curve's points, and the fewest steps that one averages
_MIN_POINTS = 20  # a very short run averages fewer steps, to get this many


@HOOKS.register_module()
class ReportHook(Hook):
    """Writes report.html and history.json. An error in the report is only a warning, and the run goes on."""

    priority = 98

    def __init__(self) -> None:
        self.history = History()
        self._losses: list[float] = []

    def before_train(self, runner: Runner) -> None:
        """Continues the curves of a resumed run. A new run keeps a copy of any earlier report that has scores."""
        self._history_path, self._path = (
            files.rewritable_path(Path(runner.work_dir, name)) for name in (HISTORY, REPORT)
        )
        if not runner.iter and is_main_process() and History.read(self._history_path, sys.maxsize).validations:
            files.keep_copy(self._history_path)
            files.keep_copy(self._path)
        self.history = History.read(self._history_path, runner.iter)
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

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        """Records the scores and their details, and rewrites the report."""
        if not state_of(runner).is_training:
            return
        scalars = {key: float(value) for key, value in (metrics or {}).items() if isinstance(value, Real)}
        self.history.validations.append(Validation(runner.iter, scalars))
        self._is_stale, self.history.details = False, state_of(runner).validation_details
        self._write(runner, f'Training, at iteration {runner.iter:,} of {runner.max_iters:,}.')

    def after_train(self, runner: Runner) -> None:
        """Validates the last weights, unless they have been scored on the present data."""
        is_scored = [not self._is_stale and any(each.iteration == runner.iter for each in self.history.validations)]
        broadcast_object_list(is_scored)
        if runner.val_loop is not None and not is_scored[0]:
            runner.val_loop.run()

    def _write(self, runner: Runner, status: str) -> None:
        if not is_main_process():
            return
        try:
            self.history.write(self._history_path)
            facts = {**state_of(runner).facts, **self._best_scores(runner), **_stored_threshold(runner)}
            title = public_name(Path(runner.work_dir).resolve())
            page = render(title, status, facts, task_of(runner.cfg).scores, self.history, state_of(runner).comparison)
            files.write_text(self._path, page)
        except Exception as error:  # a config may have any metrics
            runner.logger.warning(f'The report is incomplete: {error!r}')

    def _best_scores(self, runner: Runner) -> dict[str, str]:
        best = [each for each in self.history.validations if each.iteration == state_of(runner).best_iteration]
        return {'Best': _format_validation(runner, best[-1])} if best else {}

    def _finish(self, runner: Runner, was_stopped: bool) -> None:
        if not state_of(runner).has_started or not is_main_process():
            return
        status = (
            f'{"Stopped" if was_stopped else "Finished"} after {self._iteration:,} of {runner.max_iters:,} iterations.'
        )
        self._write(runner, status)
        rows = {'Last': _format_validation(runner, self.history.validations[-1])} if self.history.validations else {}
        rows.update(self._best_scores(runner), **_stored_threshold(runner), Report=str(self._path))
        if saved := RunFolder(runner.cfg, runner.work_dir).checkpoints():
            with suppress(CheckpointError):  # they are in another folder
                saved.insert(0, checkpoint_in(Path(runner.work_dir)))
            rows['Weights'] = ' and '.join(dict.fromkeys(map(str, saved[:2])))
            if not was_stopped and isinstance(task_of(runner.cfg), ToolboxTask):
                rows['Next'] = _next_commands(runner.work_dir)
        runner.logger.info(status + table(rows))


def _next_commands(work_dir: str) -> str:
    folder = shlex.quote(work_dir if not work_dir.startswith('-') else f'./{work_dir}')
    commands = [f'predict {folder} IMAGES_OR_VIDEOS', f'test {folder} --data DIR']
    commands += [f'publish {folder} model.safetensors', f'export {folder}']
    return f'\n{"":11}'.join(f'mmgvt {command}' for command in commands)


def _format_validation(runner: Runner, validation: Validation) -> str:
    scores = scores_in_a_line(headline_scores(task_of(runner.cfg).scores, validation.metrics))
    return f'{scores}, at iteration {validation.iteration:,}'


def _stored_threshold(runner: Runner) -> dict[str, str]:
    """Describes the score threshold of the checkpoint that the work folder stands for, if that has one."""
    with suppress(CheckpointError):
        meta = read_meta(path := checkpoint_in(Path(runner.work_dir)))
        if 'f1' in meta:
            at = f'{meta["f1"]:.1f} at a score threshold of {meta["dataset_meta"]["score_thr"]}'
            return {'Best F1': f'{at}, which {path.name} stores and predict uses'}
    return {}
