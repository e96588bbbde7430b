"""Checking the folder given with --data, and fitting a config to it."""

from __future__ import annotations

import copy
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Mapping, Sequence

from mmengine.config import Config
from mmengine.dist import get_rank, get_world_size, is_main_process
from mmengine.registry import DATASETS, init_default_scope

from ....data import DatasetIndex, check_dataset
from ....data.index import SPLITS
from ....data.io.names import TRAIN, VAL
from ....data.splits.evaluation import split_for_model
from ....errors import InputError
from ....utils import files
from ....weights.work_dir import INDEX_FOLDER
from ... import migrate
from ...catalogue import SHIPPED
from ...config_nodes import LOADERS, inner_dataset, type_name
from ...distributed import from_main_process
from ...tasks import task_of, toolbox_task_of
from ..overrides import Override
from .base import Fitter
from .classification import ClassificationFitter
from .detection import DetectionFitter
from .distillation import DistillationFitter
from .segmentation import SegmentationFitter
from .unfitted import record_changes

FITTERS: dict[str, Fitter] = {
    fitter.task: fitter
    for fitter in (DetectionFitter(), SegmentationFitter(), ClassificationFitter(), DistillationFitter())
}
_COCO_FILTER = dict(filter_empty_gt=True, min_size=32)
_DATA_KEYS = {'type', 'data_root', 'ann_file', 'data_prefix', 'metainfo', 'datasets'}


def is_set_by_data(override: Override) -> bool:
    """Whether the override gives a whole dataset or pipeline. --data refits those, so they are not reapplied."""
    is_pipeline = str(override.path[-1]).endswith('pipeline')
    return is_pipeline or (override.path[0] in LOADERS and not _DATA_KEYS.isdisjoint(override.inner_path))


class DataFolder:
    """The folder given with --data.

    Args:
        path: The folder.
        reading: The arguments of `check_dataset` that the user gave.
        tiles: False for --no-tiles.
        keeps_filter: Whether --cfg-options sets a `filter_cfg`.

    Attributes:
        index: What the folder holds, once a config has been fitted to it.
        annotations: The text of each annotation file that the fitted config reads, by its path in the work folder.
    """

    def __init__(
        self, path: str | Path, reading: Mapping[str, Any], tiles: bool = True, keeps_filter: bool = False
    ) -> None:
        self.path, self.reading, self.tiles, self.keeps_filter = path, dict(reading), tiles, keeps_filter
        self.index: DatasetIndex | None = None
        self.annotations: dict[Path, str] = {}

    def fit(self, cfg: Config, earlier: Config | None) -> Config:
        """Returns a copy of `cfg` that trains on the folder. `earlier` is the config of a run that is resumed."""
        unfitted = copy.deepcopy(cfg)
        if earlier is None:
            migrate.undo_fitting(unfitted)
        if not self.keeps_filter:
            _drop_coco_filter(unfitted)
        cfg = copy.deepcopy(unfitted)
        if earlier and migrate.keep_earlier_data(cfg, earlier, self.path):
            return cfg
        index, fitter = self._check(cfg), _fitter_of(cfg)
        paths = {split: self._add_annotations(cfg, split, fitter.annotations(index, split)) for split in SPLITS}
        fitter.fit(cfg, index, paths, self.tiles)
        cfg.data_reading = self.reading
        record_changes(unfitted, cfg)
        _print_report(index)
        return cfg

    def fit_for_testing(self, cfg: Config, split: str, classes: Sequence[str]) -> Config:
        """Returns a copy of `cfg` that scores one split of the folder, for a trained model with these classes."""
        cfg, fitter = copy.deepcopy(cfg), FITTERS[toolbox_task_of(cfg).name]
        _print_report(index := self._check(cfg))
        chosen = split_for_model(index, split, classes)
        inner_dataset(cfg.test_dataloader.dataset).pop('indices', None)  # they index the run's split, not this one
        fitter.fit_for_testing(cfg, chosen, self._add_annotations(cfg, split, fitter.annotations(chosen, VAL)))
        return cfg

    def _check(self, cfg: Config) -> DatasetIndex:
        task = _fitter_of(cfg).task
        index = self.index = from_main_process(lambda: check_dataset(self.path, task, **self.reading))
        if not index.root.is_dir():
            raise InputError(f'The node of rank {get_rank()} has no {index.root}. Each needs the data at that path.')
        if index.problems:
            _print_report(index)
            raise InputError(
                f'{self.path} has {len(index.problems)} kind(s) of problem, listed above. Nothing was run.'
            )
        return index

    def _add_annotations(self, cfg: Config, split: str, content: dict) -> Path:
        """Records an annotation file to write later, and returns its path, which replaces no existing file."""
        text = json.dumps(content)
        path = files.free_path_for(Path(cfg.work_dir, INDEX_FOLDER, f'{split}.json').absolute(), text)
        self.annotations[path] = text
        return path


def _fitter_of(cfg: Config) -> Fitter:
    return FITTERS[task_of(cfg).name or toolbox_task_of(cfg).name]  # `toolbox_task_of` raises for an unknown task


def _print_report(index: DatasetIndex) -> None:
    if is_main_process():
        print(index.report(), file=sys.stderr)


def _drop_coco_filter(cfg: Config) -> None:
    """Removes the filter that comes from COCO's recipe. In other data, an empty image teaches background."""
    dataset, path = inner_dataset(cfg.train_dataloader.dataset), Path(cfg.filename or '')
    is_set_by_user = path.is_file() and SHIPPED not in path.resolve().parents and b'filter_cfg' in path.read_bytes()
    if dataset.get('filter_cfg') == _COCO_FILTER and not is_set_by_user:
        del dataset['filter_cfg']


def steps_per_epoch(cfg: Config, folder: DataFolder | None) -> int:
    """Returns the iterations of one epoch. It builds the dataset, unless the folder's index gives its length."""
    dataset = copy.deepcopy(cfg.train_dataloader.dataset)
    inner, times = inner_dataset(dataset), dataset.get('times', 1)
    is_plain = inner is dataset or (type_name(dataset) == 'RepeatDataset' and inner is dataset.dataset)
    if folder and folder.index and is_plain and not inner.get('filter_cfg') and inner.get('indices') is None:
        samples = len(folder.index.splits[TRAIN]) * times
    else:
        init_default_scope(cfg.get('default_scope') or 'mmengine')
        with TemporaryDirectory() as scratch:
            if folder and (text := folder.annotations.get(Path(inner.get('ann_file', '')))):
                inner['ann_file'] = f'{scratch}/train.json'
                Path(inner['ann_file']).write_text(text)
            samples = len(DATASETS.build(dataset))
    return -(-samples // (cfg.train_dataloader.batch_size * get_world_size()))
