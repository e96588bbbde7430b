"""Validates a teacher and its student, and sets their scores, sizes and times side by side."""

from __future__ import annotations

import statistics
import time
from typing import Any, Mapping

import torch
from mmengine.dist import all_gather_object
from mmengine.runner import Runner

from ...mm.engine.hooks.model import one_size_at_a_time
from ...mm.engine.hooks.validation_details import RankDetails, merged_details
from ...mm.heads.frozen import freeze
from ...mm.tasks import toolbox_task_of
from ...mm.terminal import log_file_only
from ...viz.report.page import headline_scores

_CLASS_SCORES = dict(segmentation=('IoU',), classification=('Recall',), detection=('Box AP', 'Mask AP'))
_ROWS_IN_TERMINAL = 44


@torch.no_grad()
def _figures(runner: Runner, model: Any) -> dict[str, float | None]:
    """Validates a model in float32. Returns its scores, its size, its median time, and then each class's scores."""
    loader, evaluator, task, seconds = runner.val_dataloader, runner.val_loop.evaluator, toolbox_task_of(runner.cfg), []
    classes = RankDetails(runner, task)
    with freeze(model.eval()), task.low_memory(model), one_size_at_a_time(model, task), log_file_only():
        for batch in loader:
            start = time.perf_counter()
            samples = model.val_step(batch)
            if next(model.parameters()).is_cuda:
                torch.cuda.synchronize()
            seconds.append((time.perf_counter() - start) / len(samples))
            evaluator.process(data_samples=samples, data_batch=batch)
            classes.add(samples)
        metrics = evaluator.evaluate(len(loader.dataset))
    figures: dict[str, float | None] = {
        **headline_scores(task.scores, metrics),
        'Parameters (M)': sum(parameter.numel() for parameter in model.parameters()) / 1e6,
        'Time per image (ms)': 1000 * statistics.median(seconds),
    }
    details = merged_details(
        all_gather_object((classes.accumulator, classes.gallery)), classes.meta['classes'], metrics
    )
    for name, *values in details['rows']:
        scores = dict(zip(details['columns'], values))
        titles = [title for title in _CLASS_SCORES[task.name] if title in scores]
        figures.update({f'{title} of {name}': scores[title] for title in titles})
    return figures


def compare(runner: Runner, models: Mapping[str, Any]) -> list[list[str]]:
    """Returns a table with a column for each of the named models. Its first row is the heading. All ranks call it."""
    columns = [_figures(runner, model) for model in models.values()]
    rows = [[title, *(_formatted(column.get(title)) for column in columns)] for title in columns[0]]
    return [['', *models], *rows]


def _formatted(value: float | None) -> str:
    return '-' if value is None or value != value else f'{value:.1f}'


def as_lines(table: list[list[str]]) -> str:
    """Formats the first rows of a table from `compare`, to follow the first line of a log message."""
    shown = table[:_ROWS_IN_TERMINAL]
    width = max(len(row[0]) for row in shown)
    lines = [f'{title:{width}}' + ''.join(f'{cell:>9}' for cell in cells) for title, *cells in shown]
    return ''.join(f'\n  {line}' for line in lines + ['The report has every class.'] * (len(shown) < len(table)))
