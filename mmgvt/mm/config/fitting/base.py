"""Fitting a config to a dataset index: what all tasks share, and what each must supply."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Mapping, Sequence

from mmengine.config import Config

from ....data import DatasetIndex
from ....data.index import SPLITS
from ....viz.drawing import palette
from ...config_nodes import LOADERS, dicts_in, is_wrapper, loads_labels, pipeline_of, type_name
from ...datasets import DECODING_BACKEND_ARGS
from .pixels import normalize_by_statistics

_STALE_KEYS = ('data_root', 'dataset_type', 'train_pipeline')
_KEPT_DATASET_KEYS = ('pipeline', 'filter_cfg', 'indices', 'serialize_data', 'max_refetch')  # not tied to the old data


class Fitter(ABC):
    """Rewrites a config of one task for a checked data folder."""

    task: str

    @abstractmethod
    def annotations(self, index: DatasetIndex, split: str) -> dict:
        """Returns the content of one split's annotation file, with paths relative to the data folder."""

    @abstractmethod
    def fit(self, cfg: Config, index: DatasetIndex, ann_files: Mapping[str, Path], tiles: bool) -> None:
        """Rewrites `cfg` in place to train on the data. `ann_files` has the path of each split's annotation file."""

    def fit_for_testing(self, cfg: Config, index: DatasetIndex, ann_file: Path) -> None:
        """Rewrites a trained model's config in place. `index` has the model's classes, and `ann_file` the images."""
        self.fit(cfg, index, dict.fromkeys(SPLITS, ann_file), tiles=False)


class ToolboxFitter(Fitter):
    """Sets the datasets, every head's classes, the metrics and the way that pixels are read."""

    @abstractmethod
    def dataset_settings(self, index: DatasetIndex) -> dict[str, object]:
        """Returns the dataset's `type`, `metainfo` and `data_prefix`."""

    @abstractmethod
    def metric(self, index: DatasetIndex, steps: Sequence[dict], ann_file: Path, given: dict) -> dict[str, object]:
        """Returns the metric's settings. `given` is the config's evaluator, and `steps` its transforms."""

    def fit_labels(self, cfg: Config, index: DatasetIndex, steps: Sequence[dict]) -> None:
        """Makes the model and the pipelines' `steps` take this data's kind of labels."""

    def fit(self, cfg: Config, index: DatasetIndex, ann_files: Mapping[str, Path], tiles: bool) -> None:
        for key in _STALE_KEYS:
            cfg.pop(key, None)
        for loader, split in LOADERS.items():
            paths = dict(data_root=str(index.root), ann_file=str(ann_files[split]), test_mode=split == 'val')
            dataset = copy.deepcopy(cfg[loader].dataset)  # the loaders may share their settings
            cfg[loader] = {**cfg[loader], 'dataset': _refitted(dataset, {**self.dataset_settings(index), **paths})}
        for node in dicts_in([cfg.model, cfg.get('data_preprocessor')]):
            if type_name(node) != 'RPNHead':
                _set_classes(node, index)
        steps = list(dicts_in([*(cfg[loader].dataset for loader in LOADERS), cfg.get('tta_pipeline')]))
        self.fit_labels(cfg, index, steps)
        for key in 'val_evaluator', 'test_evaluator':
            cfg[key] = self.metric(index, steps, ann_files['val'], cfg[key] if isinstance(cfg[key], dict) else {})
        if not index.is_rgb:
            normalize_by_statistics(cfg, index, steps)
        for step in steps:
            if type_name(step) == 'LoadImageFromFile':  # so that it decodes each image as `mmgvt check` did
                step.pop('file_client_args', None)
                step['backend_args'] = dict(DECODING_BACKEND_ARGS)
        set_test_pipeline(cfg)


def _refitted(dataset: dict, settings: dict) -> dict:
    """Returns the dataset's wrappers around a dataset with the new settings. A ConcatDataset's members become one."""
    if not is_wrapper(dataset):
        return {**settings, **{key: dataset[key] for key in _KEPT_DATASET_KEYS if key in dataset}}
    if dataset.get('datasets'):
        return _refitted(dataset['datasets'][0], settings)
    return {**dataset, 'dataset': _refitted(dataset['dataset'], settings)}


def set_test_pipeline(cfg: Config) -> None:
    """Copies the test steps to `test_pipeline`, where mmseg's `inference_model` looks for them."""
    cfg.test_pipeline = [copy.deepcopy(step) for step in pipeline_of(cfg.test_dataloader) if not loads_labels(step)]


def _set_classes(node: dict, index: DatasetIndex) -> None:
    """Sets the number of classes in one head's settings, and in the class weights of its losses."""
    count = len(index.classes)
    if 'num_things_classes' in node:  # MaskFormer and Mask2Former
        before = node['num_things_classes'] + node.get('num_stuff_classes', 0)
        node.update(num_things_classes=count, num_stuff_classes=0)
    elif 'num_classes' in node:
        before, node['num_classes'] = node['num_classes'], count
    else:
        return
    for loss in dicts_in(node) if before != count else ():
        weights = loss.get('class_weight')
        if isinstance(weights, (list, tuple)) and len(weights) in (before, before + 1):  # the last is for "no object"
            if len(set(weights[:before])) > 1:
                index.note(f"The config's class weights are for {before} classes, so all classes now weigh the same.")
            loss['class_weight'] = [sum(weights[:before]) / before] * count + list(weights[before:])


def metainfo_of(index: DatasetIndex) -> dict[str, object]:
    """Returns a dataset's `metainfo`, with a colour for each class."""
    return dict(classes=tuple(index.classes), palette=palette(len(index.classes)))
