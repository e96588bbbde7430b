"""`mmgvt convert` as a function."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Sequence

from ..mm.config import ConfigSource, Overrides, load_config
from ..mm.config.resolve import RunRequest
from ..mm.config.testing import reading_for
from ..mm.predictor import Predictor
from ..pretrain.convert.config import conversion_config
from ..pretrain.convert.data import ConversionData
from ..pretrain.student import Student
from ..utils import arguments
from ..weights.work_dir import checkpoint_for
from .defaults import CONVERT_ITERS
from .train import Run, run_request


def convert(
    config: ConfigSource,
    checkpoint: str | Path | None = None,
    *,
    student: str = 'tiny',
    settings: Overrides = None,
    head_width: int | None = None,
    iters: int = CONVERT_ITERS,
    data: str | Path | None = None,
    format: str | None = None,
    images: str | Sequence[str] | None = None,
    labels: str | Sequence[str] | None = None,
    ignore_label: int | str | None = None,
    cfg_options: Overrides = None,
    work_dir: str | Path | None = None,
    launcher: str = 'none',
    resume: bool = False,
    amp: bool | None = None,
    amp_dtype: str | None = None,
    batch_size: int | None = None,
    print_config: bool = False,
) -> Run:
    """Gives a trained Swin or NAT model a GVT backbone, and trains the result beside the original.

    `settings` is `--set`, and each other argument is the `mmgvt convert` flag of its name.
    """
    trained, weights = load_config(config), checkpoint_for(config, checkpoint)
    width = None if head_width is None else arguments.integer('head_width', head_width)
    spec = Student.from_name(student, settings)
    flags = dict(format=format, images=images, labels=labels, ignore_label=ignore_label)
    reading = reading_for(trained, data) if data else {}  # as the trained model's data was read
    request = RunRequest(
        conversion_config(trained, weights, spec, arguments.integer('iters', iters, 0), width),
        cfg_options,
        work_dir=work_dir,
        launcher=launcher,
        resume=resume,
        amp=amp,
        amp_dtype=amp_dtype,
        batch_size=batch_size,
        data=data,
        data_reading={**reading, **{key: value for key, value in flags.items() if value is not None}},
        data_folder=partial(ConversionData, teacher=partial(Predictor, trained, weights), is_dry_run=print_config),
    )
    return run_request(request, print_config)
