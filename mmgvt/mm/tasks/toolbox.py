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
from torch import nn

from ...data import Inventory
from ...data.drawing import SCORE_THRESHOLD, Caption, Picture, class_colours, palette, visible_pixels, with_captions
from ...data.inventory import SPLITS
from ...errors import InputError
from ..config import dicts_in, pipeline_of, type_name
from ..exportable import Logits
from ..loading import OUR_READER
from ..pixels import take_other_pixels
from .base import LOADERS, Task

DatasetMeta = Mapping[str, Any]  # a dataset's `metainfo`: 'classes', and perhaps 'palette' and 'labels'

REMEDY = '`mmgvt train CONFIG --data DIR` sets all of this from the data.'
_CLASS_HEADS = ('Shared2FCBBoxHead', 'ConvFCBBoxHead', 'FCNMaskHead', 'UPerHead', 'FCNHead', 'LinearClsHead')
_STALE_KEYS = ('data_root', 'dataset_type', 'train_pipeline', 'test_pipeline')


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
    def split_index(self, inventory: Inventory, split: str) -> dict:
        """The content of one split's JSON file, with paths from the data folder."""

    @abstractmethod
    def dataset_settings(self, inventory: Inventory) -> dict[str, object]:
        """The dataset's `type`, `metainfo` and `data_prefix`."""

    def fit_labels(self, cfg: Config, inventory: Inventory, steps: Sequence[dict]) -> None:
        """Makes the model and the pipelines' `steps` take this data's kind of labels."""

    @abstractmethod
    def evaluator(self, inventory: Inventory, steps: Sequence[dict], val_index: Path) -> dict[str, object]:
        """The metric's settings."""

    def index(self, inventory: Inventory) -> dict[str, dict]:
        """The training and the validation split."""
        return {split: self.split_index(inventory, split) for split in SPLITS}

    def fit_to_data(self, cfg: Config, inventory: Inventory, index: Mapping[str, Path]) -> None:
        """Sets the datasets, every head's classes, the evaluators and the way pixels are read."""
        for key in _STALE_KEYS:
            cfg.pop(key, None)
        for loader, split in LOADERS.items():
            files = dict(data_root=str(inventory.root), ann_file=str(index[split]), test_mode=split == 'val')
            pipeline = copy.deepcopy(pipeline_of(cfg[loader]))  # the loaders may share their steps
            cfg[loader].dataset = dict(**self.dataset_settings(inventory), **files, pipeline=pipeline)
        for node in dicts_in([cfg.model, cfg.get('data_preprocessor')]):
            if 'num_classes' in node and type_name(node) != 'RPNHead':
                node['num_classes'] = len(inventory.classes)
        steps = list(dicts_in([*(cfg[loader].dataset.pipeline for loader in LOADERS), cfg.get('tta_pipeline')]))
        self.fit_labels(cfg, inventory, steps)
        cfg.val_evaluator, cfg.test_evaluator = (self.evaluator(inventory, steps, index['val']) for _ in range(2))
        if not inventory.is_rgb:
            take_other_pixels(cfg, inventory, steps)
        read_as_checked(steps)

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
    def summary(self, sample: BaseDataElement, meta: DatasetMeta, threshold: float) -> dict[str, object]:
        """A prediction as plain data. Detections under `threshold` are left out."""

    @abstractmethod
    def paint(
        self, pixels: np.ndarray, sample: BaseDataElement, colours: np.ndarray, threshold: float
    ) -> list[Caption]:
        """Tints (H, W, 3) `pixels` in place, and returns what is to be written on them."""

    def label_map(self, sample: BaseDataElement, meta: DatasetMeta) -> np.ndarray:
        """Each pixel's label, for a task that `has_label_maps`."""
        raise InputError(f'{self.name} gives no label maps')

    @property
    def has_label_maps(self) -> bool:
        """Whether a prediction is a label for each pixel."""
        return self.results_dump is None

    def draw(
        self, image: Path, sample: BaseDataElement, meta: DatasetMeta, threshold: float = SCORE_THRESHOLD
    ) -> Picture:
        """The prediction over its image."""
        pixels, colours = visible_pixels(image), class_colours(meta)
        captions = self.paint(pixels, sample, colours, threshold)
        return with_captions(pixels, captions, meta['classes'], colours)

    # Export and cost

    def exportable(self, model: nn.Module) -> nn.Module:
        """The whole model as a function from normalised images to a tuple that holds its logits."""
        return Logits(model)

    def blank_samples(self, size: tuple[int, int]) -> list[BaseDataElement] | None:
        """What the model needs beside an image of this size, with mode='tensor'."""
        return None


def read_as_checked(steps: Sequence[dict]) -> None:
    """Makes the toolboxes' own loader take each image from our reader."""
    for step in steps:
        if type_name(step) == 'LoadImageFromFile':
            step.pop('file_client_args', None)
            step['backend_args'] = dict(OUR_READER)


def coloured_classes(inventory: Inventory) -> dict[str, object]:
    """A `metainfo` with a colour for each class."""
    return dict(classes=tuple(inventory.classes), palette=palette(len(inventory.classes)))
