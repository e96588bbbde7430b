"""What a run has recorded so far. It is kept as JSON beside the report, so that a resumed run continues it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...utils import files


class Step(NamedTuple):
    """The mean loss since the step before."""

    iteration: int
    loss: float
    rate: float


class Validation(NamedTuple):
    """The scalar metrics after so many iterations."""

    iteration: int
    metrics: dict[str, float]


@dataclass
class History:
    """`details` are those of the last validation, as the page shows them."""

    steps: list[Step] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def read(path: Path, iteration: int) -> History:
        """What was recorded up to `iteration`. The steps after it will be taken again."""
        if not iteration or not files.is_ours(path):
            return History()
        saved = json.loads(path.read_bytes())
        steps = [Step(*row) for row in saved['steps'] if row[0] <= iteration]
        validations = [Validation(*row) for row in saved['validations'] if row[0] <= iteration]
        return History(steps, validations, saved['details'] if len(validations) == len(saved['validations']) else {})

    def write(self, path: Path) -> None:
        """Replaces the earlier file."""
        files.write_text(path, json.dumps(asdict(self)))
