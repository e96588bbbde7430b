"""What a run has recorded so far. It is kept as JSON beside the report, so that a resumed run continues it."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...data.io.text import to_strict_json
from ...utils import files


class Step(NamedTuple):
    """A point of the curves: the mean loss since the point before, and the learning rate."""

    iteration: int
    loss: float
    rate: float


class Validation(NamedTuple):
    """The scalar metrics after so many iterations."""

    iteration: int
    metrics: dict[str, float]


@dataclass
class History:
    """The curves and scores of a run."""

    steps: list[Step] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # the last validation's table of classes and its examples
    data_changes: list[int] = field(default_factory=list)  # the iterations at which the validation set changed

    @staticmethod
    def read(path: Path, iteration: int) -> History:
        """Reads what was recorded up to `iteration`. A resumed run will take the later steps again."""
        if not iteration or not files.is_output(path):
            return History()
        saved = json.loads(path.read_bytes())
        steps = [Step(step, _or_nan(loss), _or_nan(rate)) for step, loss, rate in saved['steps'] if step <= iteration]
        validations = [
            Validation(step, {key: _or_nan(value) for key, value in metrics.items()})
            for step, metrics in saved['validations']
            if step <= iteration
        ]
        details = saved['details'] if len(validations) == len(saved['validations']) else {}
        # A run that goes back to before a change meets the changed data from there on.
        data_changes = sorted({min(change, iteration) for change in saved.get('data_changes', [])})
        return History(steps, validations, details, data_changes)

    def write(self, path: Path) -> None:
        files.write_text(path, json.dumps(to_strict_json(asdict(self))))


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
