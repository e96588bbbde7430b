"""Fitting a config to a dataset index: what all tasks share, and what each must supply."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Mapping

from mmengine.config import Config

from ....data import DatasetIndex
from ....data.formats.base import DISTILLATION
from ....viz.drawing import palette
from ...config_nodes import dicts_in, inner_dataset, is_wrapper, loaders_of, loads_labels, pipeline_of, type_name
from ...datasets import DECODING_BACKEND_ARGS, OWN_BACKEND_ARGS, model_input_of
from .pixels import normalize_by_statistics

_STALE_KEYS = ('data_root', 'dataset_type', 'train_pipeline')
_KEPT_DATASET_KEYS = ('pipeline', 'filter_cfg', 'indices', 'serialize_data', 'max_refetch')  # not tied to the old data
_KEPT_WRAPPER_KEYS = ('type', 'times', 'oversample_thr', 'lazy_init', '_scope_')
_OUTPUT_KEYS = ('format_only', 'outfile_prefix', 'output_dir', 'backend_args')  # of a metric for a test server


class Fitter:
    """Rewrites a config, in place, for a checked data folder. This base class serves distillation."""

    task = DISTILLATION

    def annotations(self, index: DatasetIndex, split: str) -> dict:
        """Returns the content of one split's annotation file, with paths relative to the data folder."""
        return dict(images=[index.relative(row.image) for row in index.splits[split]])

    def set_datasets(self, cfg: Config, index: DatasetIndex, ann_files: Mapping[str, Path]) -> None:
        """Points the loaders at the data. `ann_files` has the path of each split's annotation file."""
        for loader, split in loaders_of(cfg).items():
            inner_dataset(cfg[loader].dataset).update(data_root=str(index.root), ann_file=str(ann_files[split]))

    def fit(self, cfg: Config, index: DatasetIndex, ann_files: Mapping[str, Path]) -> None:
        """Makes the changes that any data needs, and that fitting to other data replaces."""
        self.set_datasets(cfg, index, ann_files)

    def adapt(self, cfg: Config, index: DatasetIndex, tiles: bool) -> None:
        """Makes the changes that only some data needs, such as tiles. `unfit` takes them back."""


class ToolboxFitter(Fitter, ABC):
    """Sets the datasets, every head's classes, the metrics and the way that pixels are read."""

    metric_types: tuple[str, ...]  # of the task's usual metric

    @abstractmethod
    def dataset_settings(self, index: DatasetIndex) -> dict[str, object]:
        """Returns the dataset's `type`, `metainfo` and `data_prefix`."""

    @abstractmethod
    def metric(self, cfg: Config, index: DatasetIndex, ann_file: Path, given: dict) -> dict[str, object]:
        """Returns the settings of the task's usual metric. `given` has those that the config had for it."""

    def set_datasets(self, cfg: Config, index: DatasetIndex, ann_files: Mapping[str, Path]) -> None:
        for loader, split in loaders_of(cfg).items():
            paths = dict(data_root=str(index.root), ann_file=str(ann_files[split]), test_mode=split == 'val')
            dataset = copy.deepcopy(cfg[loader].dataset)  # the loaders may share their settings
            cfg[loader] = {**cfg[loader], 'dataset': refitted(dataset, {**self.dataset_settings(index), **paths})}
        for metric in dicts_in([cfg.get('val_evaluator'), cfg.get('test_evaluator')]):
            if type_name(metric) in self.metric_types and 'ann_file' in metric:
                metric['ann_file'] = str(ann_files['val'])
        for step in steps_of(cfg):
            if type_name(step) == 'LoadImageFromFile' and step.get('backend_args') not in OWN_BACKEND_ARGS:
                step.pop('file_client_args', None)
                step['backend_args'] = dict(DECODING_BACKEND_ARGS)  # it is to read each image as `mmgvt check` did

    def fit(self, cfg: Config, index: DatasetIndex, ann_files: Mapping[str, Path]) -> None:
        for key in _STALE_KEYS:
            cfg.pop(key, None)
        for key in filter(cfg.get, ('val_evaluator', 'test_evaluator')):
            cfg[key] = self._evaluator(cfg, index, ann_files['val'], cfg[key])
        self.set_datasets(cfg, index, ann_files)
        for node in dicts_in([cfg.model, cfg.get('data_preprocessor')]):
            if type_name(node) != 'RPNHead':
                _set_classes(node, index)
        set_test_pipeline(cfg)

    def _evaluator(self, cfg: Config, index: DatasetIndex, ann_file: Path, given: dict | list) -> dict | list:
        """Returns the usual metric, and those others of a list that are not tied to the old data's annotations."""
        metrics = []
        for metric in given if isinstance(given, list) else [given]:
            if type_name(metric) in self.metric_types:
                settings = {key: value for key, value in metric.items() if key not in _OUTPUT_KEYS}
                metrics.append(self.metric(cfg, index, ann_file, settings))
            elif isinstance(given, list) and 'ann_file' not in metric:
                metrics.append(metric)
            else:
                index.note(f"The config's {type_name(metric)} is replaced by {self.metric_types[0]}.")
        if not any(type_name(metric) in self.metric_types for metric in metrics):
            metrics.insert(0, self.metric(cfg, index, ann_file, {}))
        return metrics if isinstance(given, list) else metrics[0]

    def adapt(self, cfg: Config, index: DatasetIndex, tiles: bool) -> None:
        if not index.is_rgb:
            normalize_by_statistics(cfg, index, steps_of(cfg))
        set_test_pipeline(cfg)

    def adapt_for_testing(self, cfg: Config, index: DatasetIndex) -> None:
        """Makes those changes of `adapt` that a trained model can take, and refuses images that it cannot take."""
        model_input_of(cfg).convert(index.splits['val'][0].image)


def refitted(dataset: dict, settings: dict) -> dict:
    """Returns the dataset's wrappers around a dataset with the new settings. A ConcatDataset's members become one."""
    if not is_wrapper(dataset):
        return {**settings, **{key: dataset[key] for key in _KEPT_DATASET_KEYS if key in dataset}}
    if dataset.get('datasets'):
        return refitted(dataset['datasets'][0], settings)
    if 'data_root' in dataset:  # an option merged the wrapper into the dataset that it wraps
        dataset = {key: dataset[key] for key in (*_KEPT_WRAPPER_KEYS, 'dataset') if key in dataset}
    return {**dataset, 'dataset': refitted(dataset['dataset'], settings)}


def steps_of(cfg: Config) -> list[dict]:
    """Returns every dict within the config's datasets and its `tta_pipeline`, among which are all their transforms."""
    return list(dicts_in([*(cfg[loader].dataset for loader in loaders_of(cfg)), cfg.get('tta_pipeline')]))


def set_test_pipeline(cfg: Config) -> None:
    """Copies the test steps to `test_pipeline`, where mmseg's `inference_model` looks for them."""
    if cfg.get('test_dataloader'):
        steps = pipeline_of(cfg.test_dataloader)
        cfg.test_pipeline = [copy.deepcopy(step) for step in steps if not loads_labels(step)]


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
