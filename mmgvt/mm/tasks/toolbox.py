"""What detection, segmentation and classification have in common, and what each must supply."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.structures import BaseDataElement

from ...data import DatasetIndex
from ...data.index import SPLITS
from ...errors import InputError
from ...results import Result
from ...viz.drawing import palette
from ...viz.report.accumulators import Accumulator
from ..config.pixels import take_other_pixels
from ..config_nodes import dicts_in, loads_labels, pipeline_of, type_name
from ..datasets import OUR_READER
from .base import LOADERS, Task

DatasetMeta = Mapping[str, Any]  # a dataset's `metainfo`: 'classes', and perhaps 'palette' and 'labels'

REMEDY = '`mmgvt train CONFIG --data DIR` sets all of this from the data.'
_CLASS_HEADS = ('Shared2FCBBoxHead', 'ConvFCBBoxHead', 'FCNMaskHead', 'UPerHead', 'FCNHead', 'LinearClsHead')
_STALE_KEYS = ('data_root', 'dataset_type', 'train_pipeline')


class ToolboxTask(Task, ABC):
    """A task with classes, served by one of OpenMMLab's toolboxes."""

    scope: str
    cost_size: tuple[int, int]  # the (height, width) at which its papers count MACs
    tta_model: str
    tta_meta_keys: tuple[str, ...] | None = None  # what packing must keep of a flipped view, if not its default
    results_dump: str | None  # the metric that saves `test --out`; None if that is a folder of label maps

    def matches(self, cfg: Config) -> bool:
        """It is known by its `default_scope`."""
        return cfg.get('default_scope') == self.scope

    # Own data

    @abstractmethod
    def split_index(self, dataset_index: DatasetIndex, split: str) -> dict:
        """The content of one split's JSON file, with paths from the data folder."""

    @abstractmethod
    def dataset_settings(self, dataset_index: DatasetIndex) -> dict[str, object]:
        """The dataset's `type`, `metainfo` and `data_prefix`."""

    def fit_labels(self, cfg: Config, dataset_index: DatasetIndex, steps: Sequence[dict]) -> None:
        """Makes the model and the pipelines' `steps` take this data's kind of labels."""

    @abstractmethod
    def evaluator(self, dataset_index: DatasetIndex, steps: Sequence[dict], val_index: Path) -> dict[str, object]:
        """The metric's settings."""

    def index(self, dataset_index: DatasetIndex) -> dict[str, dict]:
        """The training and the validation split."""
        return {split: self.split_index(dataset_index, split) for split in SPLITS}

    def fit_to_data(self, cfg: Config, dataset_index: DatasetIndex, index: Mapping[str, Path]) -> None:
        """Sets the datasets, every head's classes, the evaluators and the way pixels are read."""
        for key in _STALE_KEYS:
            cfg.pop(key, None)
        for loader, split in LOADERS.items():
            files = dict(data_root=str(dataset_index.root), ann_file=str(index[split]), test_mode=split == 'val')
            pipeline = copy.deepcopy(pipeline_of(cfg[loader]))  # the loaders may share their steps
            cfg[loader].dataset = dict(**self.dataset_settings(dataset_index), **files, pipeline=pipeline)
        for node in dicts_in([cfg.model, cfg.get('data_preprocessor')]):
            if type_name(node) != 'RPNHead':
                _set_classes(node, dataset_index)
        steps = list(dicts_in([*(cfg[loader].dataset.pipeline for loader in LOADERS), cfg.get('tta_pipeline')]))
        self.fit_labels(cfg, dataset_index, steps)
        cfg.val_evaluator, cfg.test_evaluator = (self.evaluator(dataset_index, steps, index['val']) for _ in range(2))
        if not dataset_index.is_rgb:
            take_other_pixels(cfg, dataset_index, steps)
        read_as_checked(steps)
        self.note_test_pipeline(cfg)

    def note_test_pipeline(self, cfg: Config) -> None:
        """mmseg's `inference_model` looks for the steps under this name."""
        steps = pipeline_of(cfg.test_dataloader)
        cfg.test_pipeline = [copy.deepcopy(step) for step in steps if not loads_labels(step)]

    def fit_for_testing(self, cfg: Config, dataset_index: DatasetIndex, index: Path) -> None:
        """As `fit_to_data`, for a trained model. The inventory has its classes, and `index` the images to score."""
        self.fit_to_data(cfg, dataset_index, dict.fromkeys(SPLITS, index))

    def check_dataset(self, model: dict, dataset: BaseDataset, for_training: bool) -> None:
        """Each head must have the dataset's number of classes."""
        classes = dataset.metainfo.get('classes')
        heads = {node['num_classes'] for node in dicts_in(model) if type_name(node) in _CLASS_HEADS}
        if classes and heads - {len(classes)}:
            raise InputError(
                f'The data has {len(classes)} classes, but the heads have num_classes={sorted(heads)}. {REMEDY}'
            )

    # Predictions

    @abstractmethod
    def result(self, image: Path | np.ndarray, sample: BaseDataElement, meta: DatasetMeta, threshold: float) -> Result:
        """A toolbox's prediction as one of ours. Detections under `threshold` are left out."""

    @property
    def has_label_maps(self) -> bool:
        """Whether a prediction is a label for each pixel."""
        return self.results_dump is None

    # The report. `record` is what the dataset knows of the sample's image.

    @abstractmethod
    def new_tally(self) -> Accumulator:
        """An empty one."""

    @abstractmethod
    def judge(self, tally: Any, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> float | None:
        """Adds a validated image to the tally. Returns how well it went, or None if that cannot be said."""

    @abstractmethod
    def labelled(self, image: Path, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> Result:
        """The image's labels, as the result of a perfect model."""

    # Cost

    def blank_samples(self, size: tuple[int, int]) -> list[BaseDataElement] | None:
        """What the model needs beside an image of this size, with mode='tensor'."""
        return None


def _set_classes(node: dict, dataset_index: DatasetIndex) -> None:
    """In one head's settings, and in the class weights of its losses."""
    count = len(dataset_index.classes)
    if 'num_things_classes' in node:  # the mask transformers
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
                dataset_index.note(
                    f"The config's class weights are for {before} classes, so all classes now weigh the same."
                )
            loss['class_weight'] = [sum(weights[:before]) / before] * count + list(weights[before:])


def read_as_checked(steps: Sequence[dict]) -> None:
    """Makes the toolboxes' own loader take each image from our reader."""
    for step in steps:
        if type_name(step) == 'LoadImageFromFile':
            step.pop('file_client_args', None)
            step['backend_args'] = dict(OUR_READER)


def coloured_classes(dataset_index: DatasetIndex) -> dict[str, object]:
    """A `metainfo` with a colour for each class."""
    return dict(classes=tuple(dataset_index.classes), palette=palette(len(dataset_index.classes)))
