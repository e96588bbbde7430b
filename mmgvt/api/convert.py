"""`mmgvt convert` as a function."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..mm.config import ConfigSource, Overrides, load_config
from ..pretrain.convert.config import conversion_config
from ..pretrain.student import Student
from ..utils import arguments
from ..weights.work_dir import checkpoint_for
from .train import Run, train

ITERS = 1200


def convert(
    config: ConfigSource,
    checkpoint: str | Path | None = None,
    *,
    student: str = 'tiny',
    settings: Overrides = None,
    iters: int = ITERS,
    **training: Any,
) -> Run:
    """Gives a trained Swin or NAT model a GVT backbone, and trains the result beside the original.

    `settings` is `--set`, `training` goes to `train`, and each other argument is the flag of its name.
    """
    trained, spec = load_config(config), Student.from_name(student, settings)
    cfg = conversion_config(trained, checkpoint_for(config, checkpoint), spec, arguments.integer('iters', iters, 0))
    reading = trained.get('data_reading', {}) if training.get('data') else {}  # as the trained model's data was read
    given = {key: value for key, value in training.items() if value is not None}
    return train(cfg, **{**reading, **given})
