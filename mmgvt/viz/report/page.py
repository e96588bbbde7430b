"""Filling in the page. It is one file that loads nothing and runs no script."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...data.io.names import printable
from ..drawing import SCORE_THRESHOLD
from . import charts
from .history import History

_LOADER = FileSystemLoader(Path(__file__).parent)
_JINJA = Environment(loader=_LOADER, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


class Score(NamedTuple):
    """One of a task's headline metrics."""

    key: str
    title: str
    to_percent: float = 1.0


def headline_scores(scores: Sequence[Score], metrics: Mapping[str, float]) -> dict[str, float]:
    """Returns those of `scores` that were measured, by title. If none was, returns the metrics as they are."""
    return {title: factor * metrics[key] for key, title, factor in scores if key in metrics} or dict(metrics)


def render(
    title: str,
    status: str,
    facts: Mapping[str, str],
    scores: Sequence[Score],
    history: History,
    comparison: Sequence[Sequence[str]] = (),
) -> str:
    """Returns the page's HTML. `facts` describe the run, and `status` says how far it has come.

    `comparison` is a conversion's table of its teacher and student, with its heading first.
    """
    validations = [(iteration, headline_scores(scores, metrics)) for iteration, metrics in history.validations]
    last = validations[-1][1] if validations else {}
    by_score = [(name, [(step, each[name]) for step, each in validations if name in each]) for name in last]
    curves = [
        charts.chart('Training loss', 'iteration', [('', [(step.iteration, step.loss) for step in history.steps])]),
        charts.chart('Validation', 'iteration', by_score),
        charts.chart('Learning rate', 'iteration', [('', [(step.iteration, step.rate) for step in history.steps])]),
    ]
    page = _JINJA.get_template('page.html').render(
        title=title,
        status=status,
        facts=facts,
        comparison=comparison,
        last=last,
        last_iteration=validations[-1][0] if validations else None,
        curves=list(filter(None, curves)),
        precision=charts.chart('Precision, at an IoU of 0.5', 'recall', history.details.get('precision', [])),
        f1=charts.chart('F1, at an IoU of 0.5', 'confidence', history.details.get('f1', []), whole_x=False),
        details=history.details,
        data_changes=[f'{iteration:,}' for iteration in sorted(set(history.data_changes))],
        threshold=SCORE_THRESHOLD,
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )
    return printable(page)
