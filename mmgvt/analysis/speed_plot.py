"""A bar chart of benchmark results."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from ..utils.files import output
from .speed import Timing


def plot(rows: Sequence[Timing], title: str, path: Path) -> None:
    """A panel for each case, with GVT's bars in colour."""
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(row.case for row in rows))
    models = list(dict.fromkeys(row.model for row in rows))
    figure = Figure((1.8 + 3.2 * len(cases), 1.2 + 0.3 * len(models)), layout='constrained')
    for axes, case in zip(figure.subplots(1, len(cases), sharey=True, squeeze=False)[0], cases):
        own = [row for row in rows if row.case == case]
        colours = ['#d1495b' if 'gvt' in row.model else '#8d99ae' for row in own]
        bars = axes.barh([row.model for row in own], [row.ms for row in own], color=colours)
        axes.bar_label(bars, fmt='%.0f', padding=2, fontsize=8)
        axes.set(title=case, xlabel='ms (shorter is faster)', ylim=(len(models) - 0.4, -0.6))
        axes.margins(x=0.15)
        axes.spines[['top', 'right']].set_visible(False)
    figure.suptitle(title, fontsize=9)
    with output(path) as partial:
        figure.savefig(partial, dpi=110)
