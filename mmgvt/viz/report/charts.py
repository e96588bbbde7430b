"""Laying out a line chart, which the page draws in SVG so that class names stay text."""

from __future__ import annotations

from typing import NamedTuple, Sequence, Tuple

import numpy as np

WIDTH, HEIGHT = 300, 170  # of the plotted area
_MIN_RANGE, _MAX_VALUE = 1e-12, 1e100  # beyond these, matplotlib finds no ticks
Points = Sequence[Sequence[float]]
Ticks = Sequence[Tuple[float, str]]


class Chart(NamedTuple):
    """A line chart, laid out. Its positions are in the plotted area, from the top left."""

    title: str
    x_title: str
    x_ticks: Ticks
    y_ticks: Ticks
    lines: list[tuple[str, Points]]


def _ticks(highest: float, length: int, whole: bool) -> tuple[Ticks, float]:
    """Returns ticks at round values from 0, and the length of one unit on the axis."""
    from matplotlib.ticker import MaxNLocator  # here, since `import mmgvt` would wait for it

    values = MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole).tick_values(0, highest if highest > _MIN_RANGE else 1)
    unit = length / values[-1]
    return [(round(value * unit, 1), f'{value:,.0f}' if whole else f'{value:.4g}') for value in values], unit


def chart(title: str, x_title: str, lines: Sequence[tuple[str, Points]], whole_x: bool = True) -> Chart | None:
    """Lays out lines on axes that begin at 0. Points that are not finite are left out; with none left, returns None."""
    arrays = [(name, np.array(points, float).reshape(-1, 2)) for name, points in lines]
    arrays = [(name, points[(np.abs(points) < _MAX_VALUE).all(1)]) for name, points in arrays]
    arrays = [(name, points) for name, points in arrays if len(points)]
    if not arrays:
        return None
    right, top = np.concatenate([points for _, points in arrays]).max(0)
    (x_ticks, x_unit), (y_ticks, y_unit) = _ticks(right, WIDTH, whole=whole_x), _ticks(top, HEIGHT, whole=False)
    scaled = [(name, (points * (x_unit, -y_unit) + (0, HEIGHT)).round(1).tolist()) for name, points in arrays]
    return Chart(title, x_title, x_ticks, [(HEIGHT - position, text) for position, text in y_ticks], scaled)
