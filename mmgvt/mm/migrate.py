"""The earlier formats of work folders. No other module knows them.

A saved config's `work_dir_format` is the format in which its run began, and stays so when the run is resumed.

| Format | Releases | Known by | Differs in |
|---|---|---|---|
| 1 | to 0.2 | no marker | other splits, schedules, drop path rates and distillation hooks |
| 2 | 0.3 and 0.4 | `recipe_rules` | --data dropped filters and wrappers; the config kept no `unfitted` |
| 3 | from 0.5 | `work_dir_format` | |
"""

from __future__ import annotations

import logging
import zlib
from pathlib import Path
from typing import Sequence

from mmengine.config import Config
from mmengine.logging import print_log
from mmengine.registry import FUNCTIONS

from ..errors import InputError
from ..weights.manifest import FORMAT
from ..weights.work_dir import INDEX_FOLDER
from .catalogue import shipped_configs
from .config_nodes import LOADERS, backbones_in, dicts_in, inner_dataset, pipeline_of, replace_steps, type_name

_FITTED_KEYS = ('model', 'data_preprocessor', 'val_evaluator', 'test_evaluator', 'tta_pipeline')
_IMAGENET = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])


@FUNCTIONS.register_module()
def format_1_holdout(images: Sequence[Path]) -> set[Path]:
    """Returns the tenth of the images that a distillation of format 1 held out. Its folder keeps no list of them."""
    ranked = sorted(images, key=lambda image: zlib.crc32(image.name.encode(errors='replace')))
    return set(ranked[: max(1, len(images) // 10)])


def rename_keys(cfg: Config) -> None:
    """Rewrites, in place, the type names and keys that have changed since a config was written."""
    for node in dicts_in(cfg):
        if type_name(node) in ('CrowdedCocoMetric', 'GVTCocoMetric'):
            node.update(type='GVTCocoMetric', **({'max_dets': node.pop('most')} if 'most' in node else {}))
        elif type_name(node) == 'TiledDetector' and 'most_objects' in node.get('tiles', ()):
            node['tiles']['max_objects'] = node['tiles'].pop('most_objects')
        elif type_name(node) == 'UnlabelledImages' and node.pop('format_1', False):
            node['holdout'] = 'format_1_holdout'


def migrate(cfg: Config) -> None:
    """Rewrites, in place, a config that a run saved, so that it means today what it meant then."""
    if 'work_dir_format' not in cfg:
        cfg.work_dir_format = 2 if cfg.pop('recipe_rules', None) else 1
        cfg.pop('data_rules', None)
        for node in dicts_in(cfg):
            if type_name(node) == 'UnlabelledImages' and cfg.work_dir_format == 1:
                node.setdefault('format_1', True)
        for backbone in backbones_in(cfg.get('model')):
            if 'dilations' in backbone:  # the config has run, so these are NAT's, not a ResNet's leftovers
                backbone.setdefault('output_stride', 32)
        scaling, accumulated = cfg.get('auto_scale_lr') or {}, _accumulated(cfg)
        if scaling.get('enable') and accumulated > 1:
            if isinstance(scaling['base_batch_size'], float):  # format 2 divided it by the accumulation
                scaling['base_batch_size'] = round(scaling['base_batch_size'] * accumulated)
            else:
                scaling['count_accumulation'] = False
    rename_keys(cfg)


def _accumulated(cfg: Config) -> int:
    return (cfg.get('optim_wrapper') or {}).get('accumulative_counts', 1)


def start_new_run(cfg: Config) -> None:
    """Removes the settings that `migrate` added only for resuming the old run."""
    if cfg.get('work_dir_format', FORMAT) < FORMAT:
        (cfg.get('auto_scale_lr') or {}).pop('count_accumulation', None)
        for node in dicts_in(cfg):
            if node.get('holdout') == 'format_1_holdout':
                del node['holdout']
    cfg.work_dir_format = FORMAT


def keep_earlier_recipe(cfg: Config, earlier: Config) -> None:
    """Gives the config of a resumed run those settings of `earlier` that this release would choose otherwise."""
    cfg.work_dir_format = earlier.work_dir_format
    if (earlier.get('auto_scale_lr') or {}).get('count_accumulation') is False and cfg.get('auto_scale_lr'):
        cfg.auto_scale_lr.count_accumulation = False
    if earlier.work_dir_format > 1:
        return
    if all(cfg.train_cfg.get(key) == earlier.train_cfg.get(key) for key in ('max_epochs', 'max_iters')):
        cfg.param_scheduler = earlier.get('param_scheduler')
    for backbone, before in zip(backbones_in(cfg.model), backbones_in(earlier.model)):
        for key in 'drop_path_rate', 'layer_scale':
            backbone.pop(key, None)
            backbone.update({key: before[key]} if key in before else {})
    if type_name(cfg.model) == 'GVTDistiller':
        cfg.custom_hooks = earlier.get('custom_hooks')
        cfg.find_unused_parameters = earlier.get('find_unused_parameters', False)


def keep_earlier_data(cfg: Config, earlier: Config, data: str | Path) -> bool:
    """Prepares the config of a resumed run for --data. Returns True if the folder is not to be read again."""
    dataset, root = inner_dataset(earlier.train_dataloader.dataset), Path(data).expanduser().absolute()
    has_labels = dataset.get('type') != 'UnlabelledImages'
    began_with_data = not has_labels or Path(dataset.get('ann_file') or '').parent.name == INDEX_FOLDER
    if earlier.work_dir_format == FORMAT or not began_with_data:
        return False
    if earlier.work_dir_format == 2:
        for loader in LOADERS if has_labels else ():
            inner = inner_dataset(cfg[loader].dataset)
            cfg[loader].dataset = dict(type=inner['type'], pipeline=inner['pipeline'])
        return False
    if not root.is_dir():
        raise InputError(f'There is no data folder at {data}')
    if Path(dataset['data_root']).is_dir() and not root.samefile(dataset['data_root']):
        raise InputError(f'The run began on {dataset["data_root"]}, and cannot be resumed on {data}')
    cfg.update({key: earlier[key] for key in _FITTED_KEYS if key in earlier and has_labels})
    for loader in LOADERS:
        cfg[loader].dataset = earlier[loader].dataset
        inner_dataset(cfg[loader].dataset)['data_root'] = str(root)
    print_log('This run began with an earlier mmgvt, and keeps its splits and classes.', 'current', logging.WARNING)
    return True


def undo_fitting(cfg: Config) -> None:
    """Takes back what --data wrote into a config that has no `unfitted`, as far as that can be known.

    The mask head and the sizes from before tiling are lost, unless the config has the name of a shipped one.
    """
    if cfg.get('work_dir_format', FORMAT) == FORMAT or 'train_dataloader' not in cfg:
        return
    if Path(inner_dataset(cfg.train_dataloader.dataset).get('ann_file') or '').parent.name != INDEX_FOLDER:
        return
    is_tiled, roi_head = type_name(cfg.model) == 'TiledDetector', cfg.model.get('roi_head') or {}
    is_normalised = type_name(pipeline_of(cfg.test_dataloader)[0]) == 'LoadNormalizedImage'
    if is_tiled:
        cfg.train_dataloader.dataset = inner_dataset(cfg.train_dataloader.dataset)
    same_name = [path for path in shipped_configs() if path.name == Path(cfg.filename or '').name]
    if same_name and (is_tiled or is_normalised or roi_head.get('mask_head', True) is None):
        shipped = Config.fromfile(same_name[0])
        for loader in LOADERS:
            cfg[loader].dataset.pipeline = pipeline_of(shipped[loader])
        cfg.update({'tta_pipeline': shipped.tta_pipeline} if 'tta_pipeline' in shipped else {})
        roi_head.update({key: shipped.model.roi_head.get(key) for key, part in roi_head.items() if part is None})
        if is_tiled:
            cfg.model.type, _ = cfg.model.pop('detector'), cfg.model.pop('tiles')
    if is_normalised:
        replace_steps(list(dicts_in(cfg)), 'LoadNormalizedImage', dict(type='LoadImageFromFile'))
        for preprocessor in filter(None, (cfg.model.get('data_preprocessor'), cfg.get('data_preprocessor'))):
            preprocessor.update(_IMAGENET, **{'to_rgb' if cfg.default_scope == 'mmpretrain' else 'bgr_to_rgb': True})
        for backbone in backbones_in(cfg.model):
            backbone.pop('in_channels', None)
