"""What a run keeps when its data folder is read again: its hold-out, and the input that its weights have learned."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mmengine.config import Config

from ....data import DatasetIndex
from ....data.splits.holdout import keep_hold_out
from ...annotations import listed_images
from ...config_nodes import dicts_in, inner_dataset, type_name
from .base import steps_of
from .pixels import normalize_by_statistics


def _normalization(run: Config | None) -> dict[str, Any]:
    steps = (step for step in dicts_in(run and run.get('train_dataloader')) if type_name(step) == 'LoadNormalizedImage')
    return next((dict(mean=step['mean'], std=step['std']) for step in steps), {})


def kept_reading(run: Config | None) -> dict[str, int]:
    """Returns the arguments of `check_dataset` by which a run of four channels keeps an alpha channel among them."""
    return dict(channels=4) if len(_normalization(run).get('mean', ())) == 4 else {}


def keep_splits(index: DatasetIndex, run: Config | None, is_resumed: bool) -> None:
    """Gives the index the run's hold-out, if the run is resumed or the folder is its own."""
    if run is None or not index.is_held_out or not run.get('train_dataloader'):
        return
    if is_resumed or Path(inner_dataset(run.train_dataloader.dataset).get('data_root') or '/') == index.root:
        keep_hold_out(index, listed_images(run, 'train_dataloader'), listed_images(run, 'val_dataloader'))


def keep_normalization(cfg: Config, index: DatasetIndex, run: Config | None) -> None:
    """Makes `cfg` normalise its images by the statistics that the resumed run began with, if it had any."""
    if (statistics := _normalization(run)) and len(statistics['mean']) == index.channels:
        normalize_by_statistics(cfg, index, steps_of(cfg), statistics)
