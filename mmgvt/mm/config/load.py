"""Reading a config from a file, a shipped config's name, a work folder or a published model."""

from __future__ import annotations

import copy
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Union

from mmengine.config import Config

from ...errors import InputError
from ...weights.locate import locate
from ...weights.manifest import read_meta
from ...weights.read import Checkpoint
from ...weights.work_dir import INDEX_FOLDER, config_in, is_model_file, is_run
from ..catalogue import find_config
from ..config_nodes import TOOLBOXES, backbones_in, dicts_in
from ..distributed import from_main_process
from ..migrate import migrate, rename_keys
from ..run_folder import RunFolder
from .overrides import Overrides
from .published import published_config
from .text import settings_in

ConfigSource = Union[
    str, Path, Config
]  # a path, a work folder, a shipped config's name, a published model, or a config

_ZOOS = ('open-mmlab://', 'torchvision://', 'modelzoo://', 'mmcls://')


def load_config(source: ConfigSource, overrides: Overrides = None) -> Config:
    """Returns a config that the caller may change, with the overrides merged and its toolbox imported."""
    if isinstance(source, Config):
        cfg = copy.deepcopy(source)
    else:
        cfg = published_config(source) if is_model_file(source) else Config.fromfile(find_config(source))
    if not isinstance(source, Config) and is_saved(cfg):
        _update_saved_config(cfg, Path(cfg.filename).parent)
        cfg.work_dir = str(Path(cfg.filename).parent) if is_run(source) else cfg.work_dir
    cfg.merge_from_dict(copy.deepcopy(dict(overrides or {})))
    rename_keys(cfg)
    if backbones_in(cfg.get('model')) and str(cfg.model.get('pretrained')).startswith(_ZOOS):
        cfg.model.pretrained = None  # left over from an mmseg base config's ResNet
    scope = cfg.get('default_scope')
    if scope in TOOLBOXES:
        if not find_spec(scope):
            raise InputError(
                f'{cfg.filename} needs {scope}, which is not installed. `mmgvt doctor` says how to get it.'
            )
        import_module(scope)  # mmengine would hide its import error behind "not in the registry"
    return cfg


def recorded_config(checkpoint: Checkpoint) -> Config:
    """Returns the config whose text a trainer recorded in a checkpoint. It runs no code from that text."""
    cfg = settings_in(str(checkpoint['meta'].get('cfg', '')))
    if 'model' not in cfg:
        raise InputError('the checkpoint records no config that can be read')
    migrate(cfg)
    return cfg


def is_saved(cfg: Config) -> bool:
    """Whether a config that was read from a file is one that a run saved."""
    return 'launcher' in cfg and 'work_dir' in cfg


def is_saved_config_of(cfg: Config) -> bool:
    """Whether a config that resumes was read from the folder of the run that it resumes, and was saved by a run."""
    folders = [Path(cfg.work_dir), *([Path(cfg.load_from).parent] if cfg.get('load_from') else [])]
    return 'work_dir_format' in cfg and Path(cfg.filename or '/').parent.resolve() in map(Path.resolve, folders)


def _update_saved_config(cfg: Config, folder: Path) -> None:
    """Migrates a saved config, and points it at the annotation files in `folder`, to which its run may have moved."""
    migrate(cfg)
    for node in dicts_in(cfg):
        index = Path(str(node.get('ann_file')))
        if index.parent.parts[-2:] == (Path(cfg.get('work_dir', '')).name or index.parent.parent.name, INDEX_FOLDER):
            moved = folder / INDEX_FOLDER / index.name
            node['ann_file'] = str(moved.absolute() if moved.is_file() else index)


def config_being_resumed(cfg: Config) -> Config | None:
    """Returns the config of the run that `cfg` resumes. It reads this node's disk, and runs no code from it.

    The result is None if there is nothing to resume. It is also None if the checkpoint cannot be read, which is
    reported when the run loads it.
    """
    if not cfg.get('resume'):
        return None
    with suppress(InputError):
        folder = RunFolder(cfg)
        paths = [Path(locate(cfg.load_from))] if cfg.get('load_from') else folder.checkpoints()
        for path in paths:
            work_dir = folder.work_dir if path.parent.resolve() == folder.path.resolve() else path.parent
            recorded = str(read_meta(path).get('cfg', ''))
            with suppress(InputError):  # the folder's saved config has the user's later edits, such as moved files
                recorded = config_in(work_dir).read_text('utf-8') if work_dir == folder.work_dir else recorded
            if 'model' in (earlier := settings_in(recorded)):
                _update_saved_config(earlier, work_dir)
                return earlier
    return None


def config_resumed_by_rank_0(cfg: Config) -> Config | None:
    """Returns rank 0's `config_being_resumed` on every rank, since nodes may share no disk."""
    settings = from_main_process(lambda: (config_being_resumed(cfg) or Config()).to_dict())
    return Config(settings) if settings else None
