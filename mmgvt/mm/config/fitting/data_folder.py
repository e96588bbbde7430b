"""Checking the folder given with --data, and fitting a config to it."""

from __future__ import annotations

import copy
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Mapping, Sequence, cast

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
from . import resumed
from .base import Fitter, ToolboxFitter
from .classification import ClassificationFitter
from .detection import DetectionFitter
from .segmentation import SegmentationFitter

FITTERS: dict[str, Fitter] = {
    fitter.task: fitter for fitter in (DetectionFitter(), SegmentationFitter(), ClassificationFitter(), Fitter())
}
_COCO_FILTER = dict(filter_empty_gt=True, min_size=32)
_DATA_KEYS = {'type', 'data_root', 'ann_file', 'data_prefix', 'metainfo', 'datasets'}


def is_set_by_data(override: Override) -> bool:
    """Whether the override gives a whole dataset, pipeline or evaluator. --data refits those."""
    is_whole_list = str(override.path[-1]).endswith(('pipeline', 'evaluator'))
    return is_whole_list or (override.path[0] in LOADERS and not _DATA_KEYS.isdisjoint(override.inner_path))


class DataFolder:
    """The folder given with --data.

    Args:
        path: The folder.
        reading: The arguments of `check_dataset` that the user gave.

    Attributes:
        index: What the folder holds, once a config has been fitted to it.
        annotations: The text of each annotation file that the fitted config reads, by its path in the work folder.
    """

    keeps_model = False  # whether the model is already right for the folder, so that only the datasets change

    def __init__(self, path: str | Path, reading: Mapping[str, Any]) -> None:
        self.path, self.reading = path, dict(reading)
        self.index: DatasetIndex | None = None
        self.earlier: Config | None = None
        self.annotations: dict[Path, str] = {}

    def fit(self, cfg: Config, earlier: Config | None, is_fitted: bool) -> Config:
        """Returns a copy of `cfg` that trains on the folder.

        `earlier` is the config of a run that is resumed. If `cfg` `is_fitted` to this data, only its paths change.
        """
        cfg = copy.deepcopy(cfg)
        if earlier and migrate.keep_earlier_data(cfg, earlier, self.path, is_fitted):
            return cfg
        self.earlier, self.reading = earlier, {**resumed.kept_reading(earlier), **self.reading}
        index, fitter = self._check(cfg, earlier or (cfg if self.keeps_model else None)), _fitter_of(cfg)
        paths = {split: self._add_annotations(cfg, split, fitter.annotations(index, split)) for split in SPLITS}
        (fitter.set_datasets if is_fitted else fitter.fit)(cfg, index, paths)
        cfg.data_reading = self.reading
        return cfg

    def adapt(self, cfg: Config, tiles: bool) -> Config:
        """Returns a copy of a fitted config, with what only some data needs: tiles, other channels, no mask head."""
        cfg, index = copy.deepcopy(cfg), cast(DatasetIndex, self.index)
        resumed.keep_normalization(cfg, index, self.earlier)
        _fitter_of(cfg).adapt(cfg, index, tiles)
        migrate.keep_earlier_tiles(cfg, self.earlier)
        return cfg

    def fit_for_testing(self, cfg: Config, split: str, classes: Sequence[str]) -> Config:
        """Returns a copy of `cfg` that scores one split of the folder, for a trained model with these classes."""
        cfg, fitter = copy.deepcopy(cfg), cast(ToolboxFitter, FITTERS[toolbox_task_of(cfg).name])
        index = self._check(cfg, cfg, is_for_training=False)
        self.print_report()
        chosen = split_for_model(index, split, classes)
        inner_dataset(cfg.test_dataloader.dataset).pop('indices', None)  # they were of the run's own split
        ann_file = self._add_annotations(cfg, split, fitter.annotations(chosen, VAL))
        fitter.fit(cfg, chosen, dict.fromkeys(SPLITS, ann_file))
        fitter.adapt_for_testing(cfg, chosen)
        return cfg

    def print_report(self) -> None:
        if self.index and is_main_process():
            print(self.index.report(), file=sys.stderr)

    def read(self, cfg: Config, **options: Any) -> DatasetIndex:
        """Returns what the folder holds for the config's task. Only rank 0 calls it."""
        return check_dataset(self.path, _fitter_of(cfg).task, **self.reading, **options)

    def _check(self, cfg: Config, run: Config | None, **options: Any) -> DatasetIndex:
        def check() -> DatasetIndex:
            index = self.read(cfg, **options)
            resumed.keep_splits(index, run, is_resumed=self.earlier is not None)
            return index

        index = self.index = from_main_process(check)
        if not index.root.is_dir():
            raise InputError(f'The node of rank {get_rank()} has no {index.root}. Each needs the data at that path.')
        if index.problems:
            self.print_report()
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


def drop_coco_filter(cfg: Config) -> None:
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
