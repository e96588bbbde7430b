"""Turning a config and the flags of `mmgvt test` into the config that runs."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Mapping

from mmengine.config import Config

from ...data.splits.evaluation import SPLIT_CHOICES
from ...errors import InputError
from ...weights.read import dataset_meta_of, read_checkpoint
from ..config_nodes import backbones_in, dicts_in, inner_dataset, loads_labels, pipeline_of, type_name
from ..tasks import metainfo_from_config, toolbox_task_of
from . import fitting
from .overrides import Overrides, flatten, run_step
from .resolve import Resolved
from .size import set_size

_LAYOUT_KEYS = ('format', 'images', 'labels')  # of `data_reading`


def set_test_size(cfg: Config, options: Overrides, size: int | None) -> Config:
    """Returns a copy of `cfg` with --size. A size that the user set with --cfg-options stays."""
    overrides = [each for each in flatten(options) if each.path[0] not in ('work_dir', 'launcher')]
    return run_step(lambda config: set_size(config, size), cfg, overrides if size else [])


def reading_for(cfg: Config, data: str | Path) -> dict[str, object]:
    """Returns the flags with which a run read its data. Those that say what is where hold only for its own folder."""
    root = inner_dataset(cfg.test_dataloader.dataset).get('data_root')
    is_own = root and Path(root).resolve() == Path(data).expanduser().resolve()
    return {key: value for key, value in cfg.get('data_reading', {}).items() if is_own or key not in _LAYOUT_KEYS}


def set_test_data(
    cfg: Config, options: Overrides, data: str | Path | None, split: str, reading: Mapping[str, object]
) -> Resolved:
    """Points a copy of `cfg` at one split of a data folder, which is read as the run read its own."""
    if split not in SPLIT_CHOICES:
        raise InputError(f'--split must be one of {", ".join(SPLIT_CHOICES)}, got {split!r}')
    if data is None and not (data := inner_dataset(cfg.test_dataloader.dataset).get('data_root')):
        raise InputError('--split needs a folder: give it with --data')
    classes = dataset_meta_of(read_checkpoint(cfg.load_from)).get('classes') or metainfo_from_config(cfg).get('classes')
    if not classes:
        raise InputError(f'Neither {cfg.load_from} nor the config names the classes, which --data matches by name')
    channels = next((backbone.get('in_channels', 3) for backbone in backbones_in(cfg.model)), 3)
    dataset = fitting.DataFolder(data, {**reading_for(cfg, data), **reading, 'channels': channels})
    overrides = [each for each in flatten(options) if each.path[0] != 'work_dir' and not fitting.is_set_by_data(each)]
    cfg = run_step(lambda config: dataset.fit_for_testing(config, split, classes), cfg, overrides, removes=True)
    return Resolved(cfg, dataset.annotations)


def set_tta(cfg: Config) -> Config:
    """Returns a copy of `cfg` that tests over several views. A config without `tta_pipeline` is tested with a flip."""
    cfg, task = copy.deepcopy(cfg), toolbox_task_of(cfg)
    if type_name(cfg.model) == 'TiledDetector':
        raise InputError('--tta does not work with a detector that predicts in tiles')
    pipeline = cfg.get('tta_pipeline') or _flip_pipeline(pipeline_of(cfg.test_dataloader), task.tta_meta_keys)
    wrapper = cfg.get('tta_model')
    if not wrapper or type_name(wrapper) == 'DetTTAModel':  # which refuses masks
        wrapper = dict(type=task.tta_model)
    if cfg.get('data_preprocessor'):  # the runner would give it to the wrapper
        cfg.model.setdefault('data_preprocessor', cfg.pop('data_preprocessor'))
    cfg.model = dict(wrapper, module=cfg.model)
    for node in dicts_in(cfg.test_dataloader.dataset):
        if 'pipeline' in node:
            node['pipeline'] = pipeline
    cfg.test_dataloader.pop('collate_fn', None)
    # An EMA hook would not find its keys in the TTA wrapper, and `state_dict` holds the averaged weights already.
    cfg.custom_hooks = [hook for hook in cfg.get('custom_hooks') or () if not type_name(hook).endswith('EMAHook')]
    return cfg


def _flip_pipeline(plain: list, meta_keys: tuple[str, ...] | None) -> list:
    *steps, pack = copy.deepcopy(list(plain))
    if any(type_name(step) == 'Pad' for step in steps):
        raise InputError('The test pipeline pads, so a flip cannot be undone: give the config a tta_pipeline')
    if meta_keys:
        pack['meta_keys'] = meta_keys
    label_steps = [step for step in steps if loads_labels(step)]
    flips = [dict(type='RandomFlip', prob=prob) for prob in (0.0, 1.0)]
    views = dict(type='TestTimeAug', transforms=[flips, *([step] for step in (*label_steps, pack))])
    return [*(step for step in steps if step not in label_steps), views]
