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

from ..data.io.images import read_raster
from ..data.io.model_input import MAX_VALUE, ModelInput
from ..errors import InputError
from ..weights.manifest import FORMAT
from .annotations import listed_images
from .catalogue import shipped_configs
from .config_nodes import (
    backbones_in,
    dicts_in,
    has_index,
    inner_dataset,
    loaders_of,
    replace_steps,
    type_name,
)
from .datasets import LoadNormalizedImage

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


def has_earlier_markers(cfg: Config) -> bool:
    """Whether the config is, or builds on, one that a run of format 2 saved."""
    return 'recipe_rules' in cfg or 'data_rules' in cfg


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
    _record_input(cfg)


def _record_input(cfg: Config) -> None:
    """Gives a run from before `model_input` the type of its training images, if they can still be read.

    The range of deep images was not kept, so their statistics stand for it, except where the run reads its own data.
    """
    steps = [node for node in dicts_in(cfg) if type_name(node) == 'LoadNormalizedImage' and 'model_input' not in node]
    if not steps or not (images := listed_images(cfg, 'train_dataloader')):
        return
    try:
        dtype = read_raster(Path(inner_dataset(cfg.train_dataloader.dataset)['data_root'], images[0])).pixels.dtype.name
    except (OSError, ValueError, ImportError):
        return
    of_the_run = {id(node) for node in dicts_in([cfg.train_dataloader, cfg.get('val_dataloader')])}
    for step in steps:
        known = LoadNormalizedImage(step['mean'], step['std']).model_input._replace(dtype=dtype)
        if dtype in ('uint8', 'bool'):
            known = ModelInput(known.channels)
        elif id(step) in of_the_run:
            known = known._replace(value_range=(-MAX_VALUE, MAX_VALUE), min_peak=0)
        step['model_input'] = known.to_dict()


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
    if cfg.get('train_cfg') and all(
        cfg.train_cfg.get(key) == earlier.train_cfg.get(key) for key in ('max_epochs', 'max_iters')
    ):
        cfg.param_scheduler = earlier.get('param_scheduler')
    for backbone, before in zip(backbones_in(cfg.model), backbones_in(earlier.model)):
        for key in 'drop_path_rate', 'layer_scale':
            backbone.pop(key, None)
            backbone.update({key: before[key]} if key in before else {})
    if type_name(cfg.model) == 'GVTDistiller':
        cfg.custom_hooks = earlier.get('custom_hooks')
        cfg.find_unused_parameters = earlier.get('find_unused_parameters', False)


def keep_earlier_tiles(cfg: Config, earlier: Config | None) -> None:
    """Takes the pass over the whole image from a resumed run that began without it, and so has not learned it."""
    if earlier and type_name(earlier.model) == 'TiledDetector' and 'whole_image' not in earlier.model.tiles:
        for node in dicts_in([cfg.model.get('tiles'), cfg.train_dataloader]):
            node.pop('whole_image', None)


def keep_earlier_data(cfg: Config, earlier: Config, data: str | Path, is_fitted: bool) -> bool:
    """Prepares the config of a resumed run for --data. Returns True if the folder is not to be read again."""
    dataset, root = inner_dataset(earlier.train_dataloader.dataset), Path(data).expanduser().absolute()
    has_labels = dataset.get('type') != 'UnlabelledImages'
    if earlier.work_dir_format == FORMAT or (has_labels and not has_index(earlier)):
        return False
    if earlier.work_dir_format == 2:
        for loader in loaders_of(cfg) if has_labels and not is_fitted else ():
            inner = inner_dataset(cfg[loader].dataset)
            cfg[loader].dataset = dict(type=inner['type'], pipeline=inner['pipeline'])
        return False
    if not root.is_dir():
        raise InputError(f'There is no data folder at {data}')
    if Path(dataset['data_root']).is_dir() and not root.samefile(dataset['data_root']):
        raise InputError(f'The run began on {dataset["data_root"]}, and cannot be resumed on {data}')
    cfg.update({key: earlier[key] for key in _FITTED_KEYS if key in earlier and has_labels})
    for loader in loaders_of(earlier):
        cfg[loader].dataset = earlier[loader].dataset
        inner_dataset(cfg[loader].dataset)['data_root'] = str(root)
    print_log('This run began with an earlier mmgvt, and keeps its splits and classes.', 'current', logging.WARNING)
    return True


def undo_fitting(cfg: Config) -> None:
    """Takes back what --data adapted in a config that has no `unfitted`, as far as that can be known.

    Tiles stay. A mask head is known only if the config has the name and the neck of a shipped one.
    """
    if not has_index(cfg):
        return
    lacks_masks = (cfg.model.get('roi_head') or {}).get('mask_head', True) is None
    namesakes = [path for path in shipped_configs() if lacks_masks and path.name == Path(cfg.filename or '').name]
    if namesakes and (shipped := Config.fromfile(namesakes[0])).model.neck == cfg.model.neck:
        cfg.model.roi_head.update({key: shipped.model.roi_head[key] for key in ('mask_head', 'mask_roi_extractor')})
        for node in dicts_in(cfg):
            node.update({'with_mask': True} if 'with_mask' in node else {})
            node.update({'metric': ['bbox', 'segm']} if type_name(node) == 'GVTCocoMetric' else {})
    if any(type_name(node) == 'LoadNormalizedImage' for node in dicts_in(cfg)):
        replace_steps(list(dicts_in(cfg)), 'LoadNormalizedImage', dict(type='LoadImageFromFile'))
        for preprocessor in filter(None, (cfg.model.get('data_preprocessor'), cfg.get('data_preprocessor'))):
            preprocessor.update(_IMAGENET, **{'to_rgb' if cfg.default_scope == 'mmpretrain' else 'bgr_to_rgb': True})
        for backbone in backbones_in(cfg.model):
            backbone.pop('in_channels', None)
