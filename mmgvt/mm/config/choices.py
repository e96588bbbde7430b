"""Chooses a size, a length and learning rates for a shipped config on the user's data.

The paper's settings suit 100,000 images and eight GPUs. These rules of thumb suit a small data set and one device.
docs/training.md lists them.
"""

from __future__ import annotations

import copy
import math
from pathlib import Path
from statistics import median
from typing import Any, Callable, Collection, NamedTuple

import numpy as np
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import get_world_size

from ...data import DatasetIndex
from ...data.formats.base import CLASSIFICATION, DETECTION, SEGMENTATION
from ...data.io.image_info import read_image_info
from ...data.io.names import TRAIN
from ..catalogue import SHIPPED
from ..config_nodes import backbones_in, dicts_in
from .size import set_size, size_of


class _Budget(NamedTuple):
    """How much training a device gets."""

    epochs: int
    min_iters: int
    max_iters: int
    classifier_batch: int


_CPU, _GPU = _Budget(10, 600, 3000, 16), _Budget(36, 2000, 40000, 64)
_CPU_SIZES = {DETECTION: 224, SEGMENTATION: 256, CLASSIFICATION: 160}  # a detector's grows if its objects are small
_SMALL_OBJECT_SIDE = 32  # pixels, which three quarters of the objects should keep
_MAX_ENLARGEMENT, _MIN_SIZE, _SIZE_STEP = 2, 64, 32
_IMAGES_MEASURED = 16
_MIN_ROIS, _ROIS_PER_OBJECT, _PROPOSALS_PER_ROI, _CANDIDATES_PER_PROPOSAL = 64, 8, 2, 3
_HEAD_RATE, _AT_BATCH, _UP_TO_ITERS, _MAX_RATE = 8e-4, 2, 2000, 1e-3
_BACKBONE_SHARE, _TRAINED_HEAD_SHARE = 0.15, 0.4  # of the rate of a new head
_HEADS = ('neck', 'rpn_head', 'roi_head', 'decode_head', 'auxiliary_head', 'head')
_MAX_NORM = 5.0
_MAX_VALIDATIONS = 10
_IMAGES_OF_A_BENCHMARK = 10_000
_WITH_OWN_SETTINGS = ('demo', 'distill')  # folders of shipped configs

# The options that settle each choice, by a part of their keys.
_SETTLED_BY = dict(
    size=('pipeline', 'data_preprocessor.size', 'test_cfg.crop_size'),
    batch_size=('train_dataloader.batch_size',),
    rois=('model.train_cfg', 'model.test_cfg.rpn'),
    iters=('train_cfg.max_', 'train_cfg.type', 'param_scheduler'),
    lr=('optimizer.lr', 'optimizer.type', 'paramwise_cfg', 'optim_wrapper.constructor', 'auto_scale_lr'),
)


def is_paper_recipe(path: str | Path) -> bool:
    """Whether a config's file is a shipped one for COCO, ADE20K or ImageNet. A user's file says what they want."""
    folder = Path(path).resolve().parent
    return folder.parent == SHIPPED and folder.name not in _WITH_OWN_SETTINGS


def is_own_data(cfg: Config, index: DatasetIndex) -> bool:
    """Whether the data looks like the whole benchmark that an unfitted config was written for."""
    has_its_classes = any(node.get('num_classes') == len(index.classes) for node in dicts_in(cfg.model))
    return has_its_classes and len(index.splits[TRAIN]) >= _IMAGES_OF_A_BENCHMARK


def open_choices(option_keys: Collection[str], **flags: object) -> set[str]:
    """Returns the names of the choices that no option settles, and no flag of that name."""
    settled = {name for name, parts in _SETTLED_BY.items() if any(part in key for part in parts for key in option_keys)}
    return {name for name in _SETTLED_BY if not flags.get(name)} - settled


class Choices:
    """Makes the choices, each in the step of `resolve` that needs it.

    Args:
        names: The choices to make.
        index: The data.
        recorded: What a run that is being resumed chose. It is kept, whatever the data and the device are now.

    Attributes:
        made: The value of each choice so far.
    """

    def __init__(self, names: Collection[str], index: DatasetIndex, recorded: dict[str, Any] | None) -> None:
        self.names, self.index, self.recorded = names, index, recorded
        self.is_cpu = get_device() == 'cpu'
        self.budget = _CPU if self.is_cpu else _GPU
        self.made: dict[str, Any] = {}

    def _choose(self, name: str, rule: Callable[[], Any]) -> Any:
        if name in self.names and (value := rule() if self.recorded is None else self.recorded.get(name)):
            self.made[name] = value
        return self.made.get(name)

    def set_step(self, cfg: Config) -> Config:
        """Returns a copy of `cfg` with what sets the cost of a step: the size, the batch and a detector's boxes."""
        cfg = set_size(cfg, self._choose('size', lambda: self._size(size_of(cfg) or 0)))
        if self.index.task == CLASSIFICATION and (batch := self._choose('batch_size', self._classifier_batch)):
            cfg.train_dataloader.batch_size = cfg.val_dataloader.batch_size = cfg.test_dataloader.batch_size = batch
        samplers = [
            node['sampler'] for node in dicts_in((cfg.model.get('train_cfg') or {}).get('rcnn')) if 'sampler' in node
        ]
        if samplers and (rois := self._choose('rois', lambda: self._rois(samplers[0]['num']))):
            for sampler in samplers:
                sampler['num'] = rois
            for stage in cfg.model.train_cfg.rpn_proposal, cfg.model.test_cfg.rpn:
                stage.max_per_img = min(stage.max_per_img, _PROPOSALS_PER_ROI * rois)
                stage.nms_pre = min(stage.nms_pre, _CANDIDATES_PER_PROPOSAL * stage.max_per_img)
        return cfg

    def _size(self, limit: int) -> int:
        records, wanted = self.index.splits[TRAIN], float(limit)
        sample = records[:: -(-len(records) // _IMAGES_MEASURED)]
        side = median(min(getattr(each, 'size', None) or read_image_info(each.image).size) for each in sample)
        if self.is_cpu:
            wanted = min(_CPU_SIZES[self.index.task], side)
        if self.is_cpu and self.index.task == DETECTION:
            shares = [math.sqrt(x.box[2] * x.box[3]) / min(record.size) for record in records for x in record.instances]
            wanted = max(wanted, _SMALL_OBJECT_SIDE / float(np.percentile(shares, 25)))
        wanted = min(wanted, _MAX_ENLARGEMENT * side)
        return min(limit, max(_MIN_SIZE, round(wanted / _SIZE_STEP) * _SIZE_STEP))

    def _classifier_batch(self) -> int:
        return max(1, min(self.budget.classifier_batch, len(self.index.splits[TRAIN]) // get_world_size()))

    def _rois(self, limit: int) -> int | None:
        """Returns how many boxes of an image the heads train on, if fewer than the config's will do on a CPU."""
        objects = float(np.percentile([len(record.instances) for record in self.index.splits[TRAIN]], 95))
        rois = max(_MIN_ROIS, math.ceil(_ROIS_PER_OBJECT * objects))
        return rois if self.is_cpu and rois < limit else None

    def iters(self, steps_per_epoch: int) -> int | None:
        """Returns the run's length, which is at least an epoch."""
        iters = min(max(self.budget.epochs * steps_per_epoch, self.budget.min_iters), self.budget.max_iters)
        return self._choose('iters', lambda: max(iters, steps_per_epoch))

    def set_rates(self, cfg: Config, steps_per_epoch: int) -> Config:
        """Returns a copy of a stretched config with its learning rates, ten validations at most, and `chosen`."""
        cfg = copy.deepcopy(cfg)
        length = cfg.train_cfg.get('max_iters') or cfg.train_cfg.max_epochs
        iters = cfg.train_cfg.get('max_iters') or length * steps_per_epoch
        batch = cfg.train_dataloader.batch_size * get_world_size() * cfg.optim_wrapper.get('accumulative_counts', 1)
        if rates := self._choose('lr', lambda: _rates(cfg, batch, iters)):
            cfg.optim_wrapper.optimizer.lr = rates['backbone']
            factor = rates['heads'] / rates['backbone']
            keys = {f'{name}.': dict(lr_mult=factor) for name in _HEADS if cfg.model.get(name) and factor != 1}
            cfg.merge_from_dict({'optim_wrapper.paramwise_cfg.custom_keys': keys})
            cfg.optim_wrapper.setdefault('clip_grad', dict(max_norm=_MAX_NORM))
            cfg.auto_scale_lr = dict(enable=False, base_batch_size=batch)
        interval = -(-length // _MAX_VALIDATIONS)
        cfg.train_cfg.val_interval = max(cfg.train_cfg.val_interval, interval)
        if saving := cfg.default_hooks.get('checkpoint'):
            saving['interval'] = max(saving['interval'], interval)
        cfg.chosen = self.made
        return cfg

    def describe(self) -> str:
        """Says what was chosen, with the flag that would set each."""
        lines = dict(
            size='a shorter side of {} pixels (--size)',
            batch_size='{} images a step (--batch-size)',
            rois='{} sampled boxes an image, and fewer proposals (--cfg-options model.train_cfg...)',
            iters='{:,} iterations (--iters, --epochs)',
            lr='learning rates of {0[backbone]:g} for the backbone and {0[heads]:g} for the heads '
            '(--cfg-options optim_wrapper.optimizer.lr)',
        )
        device = 'a CPU' if self.is_cpu else 'a GPU'
        title = f'Chosen for this data on {device}:' if self.recorded is None else 'The run keeps what it chose:'
        listed = ''.join(f'  {lines[name].format(value)}\n' for name, value in self.made.items())
        return listed and f'{title}\n{listed}'


def _rates(cfg: Config, batch: int, iters: int) -> dict[str, float]:
    """Returns the peak rates. They grow with the root of the batch, and fall with the root of a long run's length."""
    rate = min(_MAX_RATE, _HEAD_RATE * math.sqrt(batch / _AT_BATCH * min(1, _UP_TO_ITERS / iters)))
    has_trained_heads = cfg.get('load_from') or cfg.default_hooks.get('teacher')
    has_trained_backbone = has_trained_heads or all(backbone.get('init_cfg') for backbone in backbones_in(cfg.model))
    shares = _BACKBONE_SHARE if has_trained_backbone else 1, _TRAINED_HEAD_SHARE if has_trained_heads else 1
    return {part: float(f'{share * rate:.2g}') for part, share in zip(('backbone', 'heads'), shares)}
