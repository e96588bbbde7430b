"""The config inside a published model: what is kept of a run's config, and how it is read back.

It is stored as JSON, in the header of the safetensors file. Beside the config is the config as it was before --data
adapted it, so that fine-tuning on other data starts afresh.
"""

from __future__ import annotations

import copy
import json
import sys
from pathlib import Path
from typing import Any, Iterator, Mapping

from mmengine.config import Config

from ...errors import CheckpointError, InputError
from ...utils.sharing import public_name
from ...weights.manifest import FORMAT
from ...weights.read import read_checkpoint
from ...weights.work_dir import is_remote
from .. import migrate
from ..config_nodes import dicts_in, drop_starting_weights, inner_dataset, loaders_of, type_name
from ..datasets import OWN_BACKEND_ARGS
from ..tasks import toolbox_task_of
from .fitting import record_changes, unfit
from .fitting.base import refitted
from .fitting.data_folder import FITTERS
from .text import plain_settings
from .untrusted import require_safe

CONFIG_KEY = 'config'  # in a checkpoint's `meta`

# The keys that are kept. A nested table keeps only those keys of a dict, and None keeps a value whole.
_FOR_PREDICTING: dict[str, Any] = {
    **dict.fromkeys(('default_scope', 'model', 'data_preprocessor', 'amp', 'amp_dtype', 'substitutions')),
    **dict.fromkeys(('test_dataloader', 'test_evaluator', 'test_cfg', 'tta_model', 'tta_pipeline')),
    'data_reading': dict.fromkeys(('channels', 'crowds', 'ignore_label')),  # the other flags describe one folder
}
_FOR_TRAINING: dict[str, Any] = {
    **dict.fromkeys(('train_dataloader', 'train_cfg', 'val_dataloader', 'val_evaluator', 'val_cfg')),
    **dict.fromkeys(('optim_wrapper', 'param_scheduler', 'auto_scale_lr', 'randomness', 'find_unused_parameters')),
    'default_hooks': dict(
        logger=dict.fromkeys(('interval', 'log_metric_by_epoch')),
        checkpoint=dict.fromkeys(('interval', 'by_epoch', 'max_keep_ckpts')),
    ),
    'log_processor': dict.fromkeys(('by_epoch', 'window_size')),
    'env_cfg': dict.fromkeys(('cudnn_benchmark', 'mp_cfg', 'dist_cfg')),
}
_KEPT = {**_FOR_PREDICTING, **_FOR_TRAINING}
_OF_THE_OLD_RUN = ('ann_file', 'outfile_prefix', 'output_dir', 'collect_dir', 'format_only')
_DATASET = 'ListedDataset'  # stands in for the run's dataset, until --data gives one
_TUPLE = '__tuple__'  # JSON has no tuples, and the toolboxes tell them from lists


def stored_config(cfg: Config) -> dict[str, Any]:
    """Returns the JSON that a published file holds for `cfg`, or raises an InputError that names what prevents it.

    If only the settings of training cannot be stored, it leaves those out, and says so.
    """
    cfg = copy.deepcopy(cfg)
    migrate.start_new_run(cfg)
    if not cfg.get('test_dataloader'):
        raise InputError('it has no test_dataloader')
    try:
        configs = dict(fitted=_shareable(cfg, _KEPT), unfitted=_shareable(unfit(cfg), _KEPT))
    except InputError as error:
        configs = dict.fromkeys(('fitted', 'unfitted'), _shareable(cfg, _FOR_PREDICTING))
        message = f'The file can predict, but `train` and `convert` will need its config beside it, because {error}.'
        print(message, file=sys.stderr)
    return dict(_with_marked_tuples(configs), format=FORMAT)


def _shareable(cfg: Config, kept: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `kept` settings, without the run's data, its outputs and the weights that it started from."""
    settings = plain_settings(_picked(cfg.to_dict(), kept))
    usual_metrics = FITTERS[toolbox_task_of(cfg).name].metric_types  # type: ignore[attr-defined]
    for loader in filter(settings.get, loaders_of(cfg)):
        dataset = settings[loader]['dataset'] = refitted(settings[loader]['dataset'], dict(type=_DATASET))
        inner_dataset(dataset).pop('indices', None)
    for key in filter(settings.get, ('val_evaluator', 'test_evaluator')):
        metrics = (metric for metric in dicts_in(settings[key]) if type_name(metric) in usual_metrics)
        settings[key] = next(metrics, dict(type=usual_metrics[0]))
    for node in dicts_in(settings):
        for key in _OF_THE_OLD_RUN:
            node.pop(key, None)
        for key in 'backend_args', 'file_client_args':
            if node.get(key) not in OWN_BACKEND_ARGS:
                node.pop(key, None)
    drop_starting_weights(settings)
    require_safe(settings)
    return settings


def _picked(settings: Mapping[str, Any], kept: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _picked(value, kept[key]) if kept[key] else value
        for key, value in settings.items()
        if key in kept and (not kept[key] or isinstance(value, dict))
    }


def _unknown_keys(settings: Any, kept: Mapping[str, Any], prefix: str = '') -> Iterator[str]:
    for key, value in settings.items():
        if key not in kept:
            yield prefix + key
        elif kept[key]:
            yield from _unknown_keys(value, kept[key], f'{prefix}{key}.')


def _with_marked_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_marked_tuples(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = list(map(_with_marked_tuples, value))
        return {_TUPLE: items} if isinstance(value, tuple) else items
    return value


def published_config(source: str | Path) -> Config:
    """Reads the config of a published model. Its `load_from` is that file, and its datasets wait for --data."""
    stored = (read_checkpoint(source).get('meta') or {}).get(CONFIG_KEY)
    if not isinstance(stored, dict):
        raise CheckpointError(
            f'{source} holds weights and no published config, so it cannot be used alone. Give its config first, as in '
            f'`mmgvt predict CONFIG {public_name(source)} IMAGES`, or make a whole model with `mmgvt publish`. Files '
            'that mmgvt 0.5 and earlier published hold only weights.'
        )
    try:
        cfg = config_from(stored, f'{Path(public_name(source)).stem}.py')
    except InputError as error:
        raise CheckpointError(f'{source} was refused, and nothing in it was run: {error}.') from None
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(f'{source} has a damaged config: {error!r}') from error
    cfg.load_from = str(source if is_remote(source) else Path(source).expanduser().absolute())
    return cfg


def config_from(stored: Mapping[str, Any], name: str) -> Config:
    """Returns the config that `stored_config` stored, under the file name `name`, once it is known to be safe."""
    if stored['format'] > FORMAT:
        raise InputError(f'its config has format {stored["format"]}, and this mmgvt reads up to {FORMAT}: upgrade it')
    configs = []
    for part in 'unfitted', 'fitted':
        text = json.dumps(stored[part])
        settings = json.loads(text, object_hook=lambda node: tuple(node[_TUPLE]) if _TUPLE in node else node)
        if unknown := next(_unknown_keys(settings, _KEPT), None):
            raise InputError(f'a published config may not have the setting {unknown!r}')
        require_safe(settings)
        configs.append(Config(settings, cfg_text=name, filename=name))
    record_changes(*configs)
    return configs[-1]


def require_data(cfg: Config, data: object, loader: str) -> None:
    """Refuses to run a published model's `loader` without --data, or if the file was published without it."""
    if 'unfitted' in cfg and not cfg.get(loader):
        raise InputError(
            f'The model was published without its {loader}. Give its config, with the file as its weights.'
        )
    dataset = inner_dataset(cfg[loader].get('dataset') or {}) if cfg.get(loader) else {}
    if data is None and type_name(dataset) == _DATASET and not dataset.get('ann_file'):
        raise InputError('A published model does not say where its data is. Give a folder with --data.')
