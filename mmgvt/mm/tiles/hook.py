"""The hook that fills and empties the cache from which training reads its tiles."""

from __future__ import annotations

import time
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from .transforms import RandomTile

_MAX_SECONDS = 10


def _tile_steps(runner: Runner) -> tuple[Any, list[Any]]:
    """Returns the dataset inside any wrappers, and its steps from `RandomTile` to the loader, if it has them."""
    dataset = runner.train_dataloader.dataset
    while hasattr(dataset, 'dataset'):
        dataset = dataset.dataset
    steps = getattr(getattr(dataset, 'pipeline', None), 'transforms', [])[:2]
    return dataset, steps if steps and isinstance(steps[0], RandomTile) else []


@HOOKS.register_module()
class TileCacheHook(Hook):
    """Decodes the training images into `RandomTile`'s cache before the first step, and frees the disk after the last.

    A short run then takes the same time for each step, from which its length is estimated. The images that are not
    done after a few seconds are left to the dataloader's workers.
    """

    priority = 'ABOVE_NORMAL'

    def before_train(self, runner: Runner) -> None:
        (dataset, steps), deadline = _tile_steps(runner), time.monotonic() + _MAX_SECONDS
        if steps:
            runner.logger.info(f'Decoded images are kept in {steps[0].cache.folder}. Set TMPDIR to choose the disk.')
        for index in range(len(dataset)) if steps and hasattr(steps[1], 'read') else ():
            if time.monotonic() > deadline:
                break
            steps[0].prefetch(dataset.get_data_info(index), steps[1].read)

    def after_train(self, runner: Runner) -> None:
        for step in _tile_steps(runner)[1][:1]:
            step.cache.clear()
