"""Gathering a validation's scores by class and its examples, and storing a detector's best score threshold."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Sequence

from mmengine.dist import all_gather_object, is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from ....utils.sharing import public_name
from ....viz.drawing import SCORE_THRESHOLD
from ....viz.report.gallery import Example, Gallery
from ...tasks import ToolboxTask, task_of
from ..state import state_of
from .outputs import unpadded_length


def _captions(paths: Sequence[str]) -> list[str]:
    """Returns each image's public name, after that of its folder if the images lie in several, as in `cat/1.jpg`."""
    images = [Path(os.path.abspath(path)) for path in paths]
    if len({image.parent for image in images}) == 1:
        return [public_name(image) for image in images]
    return [f'{public_name(image.parent)}/{public_name(image)}' for image in images]


class RankDetails:
    """The accumulator and the gallery of one validation, on this rank."""

    def __init__(self, runner: Runner, task: ToolboxTask) -> None:
        self.task, self.dataset = task, runner.val_dataloader.dataset
        self.meta, self.accumulator, self.gallery = self.dataset.metainfo, task.new_accumulator(runner.model), Gallery()
        paths = [self.dataset.get_data_info(index)['img_path'] for index in range(len(self.dataset))]
        self._by_path = {path: (index, name) for index, (path, name) in enumerate(zip(paths, _captions(paths)))}
        self._remaining = unpadded_length(runner, self.dataset)

    def add(self, samples: Sequence[BaseDataElement]) -> None:
        for sample in samples[: max(0, self._remaining)]:
            (index, name), image = self._by_path[sample.img_path], Path(sample.img_path)
            record = self.dataset.get_data_info(index)
            quality = self.task.update(self.accumulator, sample, record, self.meta)
            if quality is not None and self.gallery.admits(quality):
                prediction = self.task.result(image, sample, self.meta, SCORE_THRESHOLD)
                self.gallery.add(
                    [Example(quality, name, prediction, self.task.ground_truth(image, sample, record, self.meta))]
                )
        self._remaining -= len(samples)


def merged_details(shares: Sequence[Any], classes: Sequence[str], metrics: dict[str, Any]) -> dict[str, Any]:
    (accumulator, gallery), *others = shares
    for other_accumulator, other_gallery in others:
        accumulator.merge(other_accumulator)
        gallery.add(other_gallery.examples)
    return {**accumulator.details(classes, metrics), 'quality': accumulator.quality, **gallery.details()}


@HOOKS.register_module()
class ValidationDetailsHook(Hook):
    """Gathers the report's scores by class and its examples. An error here is only a warning, and the run goes on.

    A checkpoint of the weights that were just validated gets the score threshold at which their F1 was best.
    """

    priority = 89  # before any hook that saves the best checkpoint

    def __init__(self) -> None:
        self._local: RankDetails | None = None

    @contextmanager
    def _only_warning(self, runner: Runner) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a config may have any dataset and any model
            self._local = None
            runner.logger.warning(f'The report is incomplete: {error!r}')

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        state_of(runner).validation_details = {}  # they are of the weights before this step

    def before_val_epoch(self, runner: Runner) -> None:
        task, state_of(runner).validation_details = task_of(runner.cfg), {}
        if state_of(runner).is_training and isinstance(task, ToolboxTask):
            with self._only_warning(runner):
                self._local = RankDetails(runner, task)

    def after_val_iter(self, runner: Runner, outputs: Sequence[BaseDataElement] = (), **_: Any) -> None:
        if self._local:
            with self._only_warning(runner):
                self._local.add(outputs)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        """Merges all ranks' details, and leaves them in the run's state."""
        local, self._local, state = self._local, None, state_of(runner)
        shares = all_gather_object(local and (local.accumulator, local.gallery)) if state.is_training else []
        if is_main_process() and local and all(shares):
            with self._only_warning(runner):
                state.validation_details = merged_details(shares, local.meta['classes'], metrics or {})

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if best := state_of(runner).validation_details.get('best_f1'):
            meta = checkpoint['meta']
            meta.update(f1=best['f1'], dataset_meta={**meta.get('dataset_meta', {}), 'score_thr': best['score_thr']})
