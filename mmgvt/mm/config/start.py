"""The steps that settle what a run starts from: a checkpoint to resume, another run, or pretrained weights."""

from __future__ import annotations

import copy
from pathlib import Path

from mmengine.config import Config
from mmengine.dist import all_gather_object

from ...errors import InputError
from ...weights.manifest import read_entry
from ...weights.work_dir import checkpoint_in, is_run
from ..backbone import Inheritance
from ..config_nodes import backbones_in, dicts_in, type_name
from ..distributed import from_main_process
from ..run_folder import RunFolder

INHERIT, RANDOM = 'inherit', 'none'  # what --pretrained takes beside a source of weights


def set_start(cfg: Config, resume: bool | str | Path, weights_run: Path | None, unfinished_run: Path | None) -> Config:
    """Returns a copy of `cfg` with `resume` and `load_from` set for this launch.

    With nothing to resume, --resume changes nothing, so one command both starts and continues a run.

    Args:
        cfg: The config, with its `work_dir` set.
        resume: True, or the checkpoint or the work folder to continue from.
        weights_run: A work folder from whose best weights a new run starts.
        unfinished_run: A work folder whose run --resume continues, if it is unfinished and `work_dir` has no run.
    """
    cfg, folder = copy.deepcopy(cfg), RunFolder(cfg)
    has_checkpoints = any(all_gather_object(bool(folder.checkpoints())))  # nodes may share no disk
    if resume is True and unfinished_run and not has_checkpoints and _is_unfinished(cfg, unfinished_run):
        resume = unfinished_run
    if resume is True and has_checkpoints:
        cfg.resume, cfg.load_from = True, None
    elif resume and resume is not True:
        cfg.resume, cfg.load_from = True, _checkpoint_to_resume(cfg, resume)
    elif weights_run and not (resume and weights_run.resolve() == folder.work_dir.resolve()):
        cfg.load_from = str(checkpoint_in(weights_run))
    if cfg.get('resume') and cfg.get('load_from') and from_main_process(lambda: folder.continues(cfg.load_from)):
        cfg.load_from = None
    return cfg


def _is_unfinished(cfg: Config, run: Path) -> bool:
    entries = [read_entry(path) for path in RunFolder(cfg, run).checkpoints()[:1]]
    unit = 'epoch' if 'max_epochs' in cfg.train_cfg else 'iter'
    return any((getattr(entry, unit) or 0) < cfg.train_cfg[f'max_{unit}s'] for entry in entries)


def _checkpoint_to_resume(cfg: Config, source: str | Path) -> str | None:
    """Returns a path, or None for the last whole checkpoint in this run's own folder."""
    if not is_run(source):
        return str(source)
    if Path(source).resolve() == Path(cfg.work_dir).resolve():
        return None
    if not (last := RunFolder(cfg, Path(source).expanduser()).last_whole()):
        raise InputError(f'There is no checkpoint to resume in {source}')
    return last.path


def set_pretrained(cfg: Config, source: str | None) -> Config:
    """Returns a copy of `cfg` whose backbones start as --pretrained says."""
    cfg = copy.deepcopy(cfg)
    if not source:
        return cfg
    if not backbones_in(cfg.model):
        raise InputError('--pretrained needs a config with a GVTBackbone')
    if cfg.get('load_from') and not cfg.get('resume'):
        raise InputError(f'load_from={cfg.load_from!r} would overwrite --pretrained: give only one')
    if not cfg.get('resume'):
        (cfg.get('default_hooks') or {}).pop('teacher', None)  # a converted run's, which would fit the model again
    for backbone in backbones_in(cfg.model):
        given = backbone.pop('init_cfg', None)  # mmengine would refuse to override a None with a dict
        if source == INHERIT:
            settings = {key: given[key] for key in Inheritance._fields if isinstance(given, dict) and key in given}
            backbone['init_cfg'] = dict(type='Inherit', **settings)
        elif source != RANDOM:
            backbone['init_cfg'] = dict(type='Pretrained', checkpoint=source)
    return cfg


def set_teacher(cfg: Config, earlier: Config | None, keeps_size: bool) -> Config:
    """Returns a copy of `cfg` in which a resumed distillation keeps its teacher, its crop size and its optimiser."""
    cfg = copy.deepcopy(cfg)
    if type_name(cfg.model) != 'GVTDistiller':
        return cfg
    if earlier and type_name(earlier.model) == 'GVTDistiller':
        if not cfg.model.teacher.get('name'):  # a new weights path wins; loading checks that it is the same model
            given = {key: value for key, value in cfg.model.teacher.items() if value}
            cfg.model.teacher = {**earlier.model.teacher, **given}
        for node in dicts_in(cfg) if keeps_size else ():
            if node is cfg.model.teacher or type_name(node) == 'LoadSquareCrop':
                node['size'] = earlier.model.teacher.size
        for key in 'optimizer', 'paramwise_cfg':
            cfg.optim_wrapper.update({key: earlier.optim_wrapper[key]} if key in earlier.optim_wrapper else {})
    if cfg.model.teacher.get('name') and type_name(cfg.model.backbone.get('init_cfg')) == 'Inherit':
        cfg.model.backbone.init_cfg = None  # only a donor can be inherited from, and not any timm model
    return cfg
