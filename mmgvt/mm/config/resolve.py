"""Turning a config and the flags of `mmgvt train` into the config that runs, in ordered steps.

Each step is a function from a config to a new config. After each, the user's --cfg-options are put back, so no step
can overwrite them. Resolving writes no file.
"""

from __future__ import annotations

import copy
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple

from mmengine.config import Config
from mmengine.dist import is_main_process

from ...data import DatasetIndex
from ...errors import InputError
from .. import migrate
from ..config_nodes import LOADERS, backbones_in, has_index, type_name
from . import fitting, schedule
from .choices import Choices, is_own_data, open_choices
from .defaults import SUBSTITUTIONS, with_defaults
from .load import config_resumed_by_rank_0, is_saved, is_saved_config_of, load_config
from .overrides import Override, Overrides, flatten, run_step
from .precision import CPU_WRAPPER, GPU_WRAPPER, amp_flag, set_precision
from .size import set_size, size_of
from .start import INHERIT, RANDOM, set_pretrained, set_start, set_teacher
from .text import settings_in
from .trained import set_trained_model

_LENGTH_KEYS = ('train_cfg.max_epochs', 'train_cfg.max_iters')
_LAUNCH_KEYS = ('work_dir', 'launcher', 'resume', 'load_from')  # for which a flag wins, as in the toolboxes


class RunRequest(NamedTuple):
    """A config as it was loaded, and the flags of `mmgvt train`, which `api.train` documents."""

    config: Config
    cfg_options: Overrides = None
    source_run: Path | None = None  # the work folder that the config was loaded from
    work_dir: str | Path | None = None
    launcher: str = 'none'
    pretrained: str | None = None
    source: str | None = None  # --from
    resume: bool | str | Path = False
    amp: bool | None = None
    amp_dtype: str | None = None
    batch_size: int | None = None
    auto_scale_lr: bool = False
    epochs: int | None = None
    iters: int | None = None
    size: int | None = None
    data: str | Path | None = None
    data_reading: Mapping[str, object] = {}  # the arguments of `check_dataset` that were given
    data_folder: Callable[..., fitting.DataFolder] = fitting.DataFolder  # takes `data` and the reading's arguments
    tiles: bool = True
    is_paper_recipe: bool = False  # whether --data may choose the config's size, length and learning rates


class Resolved(NamedTuple):
    """The config that runs, and the text of each annotation file that it reads and that --data has yet to write."""

    config: Config
    annotations: Mapping[Path, str]


class Start(NamedTuple):
    """What a launch starts from."""

    config: Config  # with the options merged, and with its `work_dir`, `launcher`, `resume` and `load_from`
    earlier: Config | None  # of the run that it resumes


def resolve_start(request: RunRequest) -> Start:
    """Settles the work folder, and the checkpoint to resume or to load. It reads no data."""
    _refuse_contradictions(request)
    options, run = _options_of(request), request.source_run
    cfg = set_launch(load_config(request.config, options), request.work_dir, request.launcher)
    has_weights = 'load_from' in options or request.pretrained or request.source
    if (run or request.source) and has_weights and 'load_from' not in options:
        cfg.load_from = None  # where the config's own run began
    is_new = request.data is not None or has_weights
    cfg = set_start(cfg, request.resume, None if has_weights else run, None if is_new else run)
    return Start(cfg, config_resumed_by_rank_0(cfg))


def config_for_self_test(request: RunRequest) -> Config:
    """Returns the config with its starting weights and precision, by what this disk holds before the ranks join."""
    cfg, earlier = resolve_start(request)
    amp = amp_flag(request.amp, request.amp_dtype, request.cfg_options)
    pretrained = RANDOM if request.source and backbones_in(cfg.model) else request.pretrained  # --from distils nothing
    return set_precision(set_pretrained(cfg, pretrained), amp, request.amp_dtype, earlier=earlier)


def resolve(request: RunRequest, start: Start | None = None) -> Resolved:
    """Returns the config that `mmgvt train` runs. In a distributed run, every rank must call it."""
    cfg, earlier = start or resolve_start(request)
    options, has_length = _options_of(request), bool(request.epochs or request.iters)
    overrides = [each for each in flatten(options) if each.path[0] not in _LAUNCH_KEYS]

    def apply(step: Callable[..., Config], *arguments: Any, removes: bool = False, **named: Any) -> Config:
        return run_step(lambda config: step(config, *arguments, **named), cfg, overrides, removes)

    is_continued = earlier is not None and is_saved_config_of(cfg)  # so it has been through these steps already
    reading = {**(cfg.get('data_reading', {}) if is_continued else {}), **request.data_reading}
    dataset = None if request.data is None else request.data_folder(request.data, reading)
    is_refitted = dataset is not None and not is_continued and not dataset.keeps_model
    if is_refitted:
        launch = {key: cfg[key] for key in _LAUNCH_KEYS if key in cfg}
        cfg = load_config(fitting.unfit(request.config), {**options, **launch})
        cfg.pop('chosen', None)
    cfg = apply(set_pretrained, request.pretrained)
    cfg = apply(set_trained_model, request.source, earlier)
    cfg = apply(set_teacher, earlier, keeps_size='model.teacher.size' not in options)
    cfg = apply(set_batch, request.batch_size, request.auto_scale_lr, is_refitted)
    if dataset:
        overrides[:] = [each for each in overrides if not fitting.is_set_by_data(each)]
        is_fitted = not is_refitted and has_index(cfg)
        if not any('filter_cfg' in each.path for each in overrides):
            fitting.drop_coco_filter(cfg)
        cfg = apply(dataset.fit, earlier, is_fitted, removes=True)
    if choices := _choices_for(request, dataset.index, earlier) if dataset and is_refitted else None:
        cfg = apply(choices.set_step)
    cfg = fitted = apply(_resize, request.size)  # before tiles are planned for that size
    if dataset:
        if dataset.index and not is_fitted and not dataset.keeps_model:
            tiles = request.tiles and (earlier is None or type_name(earlier.model) == 'TiledDetector')
            cfg = apply(dataset.adapt, tiles, removes=True)
            fitting.record_changes(fitted, cfg)
        dataset.print_report()
    lengths = cfg.train_cfg.get('max_epochs'), cfg.train_cfg.get('max_iters')
    if lengths == (None, 0) and cfg.get('load_from') and not has_length:
        raise InputError('This model comes from a run of no iterations, so give a length with --iters or --epochs')
    if is_refitted or (has_length and not (is_continued and (request.epochs, request.iters) == lengths)):
        steps_per_epoch = fitting.steps_per_epoch(cfg, dataset)
        iters = request.iters or (choices.iters(steps_per_epoch) if choices else None)
        cfg = apply(schedule.stretch, steps_per_epoch, request.epochs, iters)
        cfg = apply(schedule.without_empty_schedulers, steps_per_epoch)
    if choices:
        cfg = apply(choices.set_rates, steps_per_epoch)
        print(choices.describe() if is_main_process() else '', end='', file=sys.stderr)
    cfg = apply(_set_format, earlier)
    if dtype := options.get('optim_wrapper.dtype'):  # it outranks the --amp-dtype of a resumed run
        cfg.amp_dtype = dtype
    cfg = apply(set_precision, amp_flag(request.amp, request.amp_dtype, options), request.amp_dtype, earlier=earlier)
    return Resolved(with_defaults(keep_named_types(cfg, options)), dataset.annotations if dataset else {})


def resolve_for_script(cfg: Config) -> Config:
    """Resolves a config that a toolbox's script has read, and has given its flags.

    mmdet's --resume clears the `load_from` of the config's file, and mmseg's takes it for the checkpoint to resume.
    Here it stays what the run starts from.
    """
    cfg, path = copy.deepcopy(cfg), Path(cfg.filename or '')
    in_file = settings_in(path.read_text('utf-8') if path.is_file() else '')
    if is_saved(in_file) or migrate.has_earlier_markers(cfg):
        migrate.migrate(cfg)
    migrate.rename_keys(cfg)
    load_from = in_file.get('load_from')
    if cfg.get('resume') and not in_file.get('resume') and load_from and cfg.get('load_from') in (None, load_from):
        cfg.resume, cfg.load_from = False, load_from
        cfg = set_start(cfg, True, None, None)
    earlier = config_resumed_by_rank_0(cfg)
    return with_defaults(set_precision(_set_format(cfg, earlier), earlier=earlier))


def _options_of(request: RunRequest) -> dict[str, object]:
    """Returns --cfg-options without a length that repeats its flag, since the flag stretches from the config's."""
    repeated = _LENGTH_KEYS if request.epochs or request.iters else ()
    return {key: value for key, value in (request.cfg_options or {}).items() if key not in repeated}


def _choices_for(request: RunRequest, index: DatasetIndex | None, earlier: Config | None) -> Choices | None:
    """Returns what will choose the settings that the user left open, or None if the config's own are to stay."""
    if not (request.is_paper_recipe and index):
        return None
    if is_own_data(request.config, index) if earlier is None else 'chosen' not in earlier:
        return None
    names = open_choices(
        ['.'.join(map(str, each.path)) for each in flatten(request.cfg_options)],
        size=request.size,
        batch_size=request.batch_size,
        iters=request.iters or request.epochs,
        lr=request.auto_scale_lr,
    )
    return Choices(names, index, None if earlier is None else {'size': size_of(earlier), **earlier.chosen})


def _resize(cfg: Config, size: int | None) -> Config:
    """Returns `set_size(cfg, size)`, in which any record of how the model was adapted to its data stays true."""
    resized = set_size(cfg, size)
    if size and cfg.get('unfitted'):
        with suppress(InputError):  # the user's edits have made the record useless already
            fitting.record_changes(set_size(fitting.unfit(cfg), size), resized)
    return resized


def set_launch(cfg: Config, work_dir: str | Path | None, launcher: str) -> Config:
    """Returns a copy of `cfg` with its launcher and its work folder."""
    cfg = copy.deepcopy(cfg)
    cfg.launcher = launcher
    cfg.work_dir = str(work_dir or cfg.get('work_dir') or Path('work_dirs', Path(cfg.filename or 'config').stem))
    cfg.work_dir = os.path.expanduser(cfg.work_dir)
    return cfg


def set_batch(cfg: Config, batch_size: int | None, auto_scale_lr: bool, has_data_flag: bool) -> Config:
    """Returns a copy of `cfg` with --batch-size. That flag and --data scale the rate, unless the config forbids it."""
    cfg = copy.deepcopy(cfg)
    if batch_size:
        cfg.train_dataloader.batch_size = batch_size
    scaling = cfg.get('auto_scale_lr') or {}
    if auto_scale_lr and 'base_batch_size' not in scaling:
        raise InputError('--auto-scale-lr needs auto_scale_lr.base_batch_size in the config')
    is_implied = (batch_size or has_data_flag) and scaling.get('enable') is None
    if 'base_batch_size' in scaling and (auto_scale_lr or is_implied):
        scaling['enable'] = True
    return cfg


def _set_format(cfg: Config, earlier: Config | None) -> Config:
    cfg = copy.deepcopy(cfg)
    if earlier:
        migrate.keep_earlier_recipe(cfg, earlier)
    else:
        migrate.start_new_run(cfg)
    return cfg


def keep_named_types(cfg: Config, options: Overrides) -> Config:
    """Returns a copy of `cfg` that turns off each substitution of a type that the user set with --cfg-options."""
    cfg, before = copy.deepcopy(cfg), options or {}
    if before.keys().isdisjoint(key for keys in SUBSTITUTIONS.values() for key in keys):
        return cfg
    after = {'.'.join(map(str, each.path)): each.value for each in flatten(with_defaults(cfg).to_dict())}
    for name, keys in SUBSTITUTIONS.items():
        if any(key in before and before[key] != after.get(key) for key in keys):
            cfg.merge_from_dict({f'substitutions.{name}': False})
    return cfg


def _refuse_contradictions(request: RunRequest) -> None:
    """Refuses a flag and an option that set one thing in two ways, since either would have to be ignored."""
    if request.epochs and request.iters:
        raise InputError('Give the length in epochs or in iterations, not both')
    if request.source and request.pretrained:
        raise InputError('--from gives the whole model, and --pretrained its backbone: give one')
    if request.data is None and (request.data_reading or not request.tiles):
        flag = next(iter(request.data_reading), 'no-tiles').replace('_', '-')
        raise InputError(f'--{flag} describes the folder given with --data, and there is none')
    for override in flatten(request.cfg_options):
        if other := _contradicting_flag(override, request):
            raise InputError(f'{other} contradicts --cfg-options {".".join(override.path)}={override.value}: give one')


def _contradicting_flag(override: Override, request: RunRequest) -> str | None:
    key, value = '.'.join(map(str, override.path)), override.value
    flags_by_key = {
        'train_dataloader.batch_size': ('--batch-size', request.batch_size),
        'auto_scale_lr.enable': ('--auto-scale-lr', request.auto_scale_lr),
        'optim_wrapper.dtype': ('--amp-dtype', request.amp_dtype),
        'amp_dtype': ('--amp-dtype', request.amp_dtype),
    }
    if key in flags_by_key and flags_by_key[key][1] and flags_by_key[key][1] != value:
        return flags_by_key[key][0]
    if key in _LENGTH_KEYS and (request.iters or request.epochs):
        is_same = value == (request.iters if key.endswith('iters') else request.epochs)
        return None if is_same else '--iters' if request.iters else '--epochs'
    if key == 'train_cfg.type' and request.iters and 'Epoch' in str(value):
        return '--iters'
    if request.data and override.path[0] in LOADERS and override.key.endswith(('.data_root', '.ann_file')):
        return '--data'
    if request.source and value and key.startswith(('load_from', 'model.backbone.init_cfg', 'default_hooks.teacher')):
        return None if key.endswith('init_cfg.size') else '--from'
    if key.startswith('model.backbone.init_cfg') and request.pretrained:
        is_inherit_setting = key.rpartition('.')[2] in ('donor', 'steps', 'size') or value == 'Inherit'
        fits = {INHERIT: is_inherit_setting, RANDOM: value is None}.get(request.pretrained, key.endswith('.prefix'))
        return None if fits else '--pretrained'
    asks_for_amp = value and (key in ('amp', 'val_cfg.fp16', 'test_cfg.fp16', 'amp_dtype', 'optim_wrapper.dtype'))
    if request.amp is False and (asks_for_amp or (key == 'optim_wrapper.type' and value in (GPU_WRAPPER, CPU_WRAPPER))):
        return '--no-amp'
    return '--amp' if (request.amp or request.amp_dtype) and amp_flag(None, None, {key: value}) is False else None
