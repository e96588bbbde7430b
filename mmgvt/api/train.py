"""`train`."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from mmengine.config import Config
from mmengine.dist import get_world_size, is_main_process
from mmengine.registry import DATASETS, init_default_scope

from ..data import DatasetIndex
from ..errors import InputError
from ..mm.backbone import Inheritance
from ..mm.config import ConfigSource, Overrides, schedule
from ..mm.config.precision import set_precision
from ..mm.config_nodes import backbones_in
from ..mm.engine.resuming import precision_in_the_work_folder
from ..mm.engine.run_folder import RunFolder
from ..mm.engine.runner import GVTRunner
from ..mm.tasks import task_of
from ..weights.work_dir import checkpoint_for, is_run
from . import earlier_runs, own_data
from .launching import amp_flag, config_of_the_run, join_ranks

INHERIT, RANDOM = 'inherit', 'none'  # what --pretrained takes beside a source of weights


class Run(NamedTuple):
    """What training leaves behind."""

    work_dir: Path
    checkpoint: Path | None  # the last one


def train(
    config: ConfigSource,
    *,
    cfg_options: Overrides = None,
    work_dir: str | Path | None = None,
    launcher: str = 'none',
    pretrained: str | Path | None = None,
    resume: bool | str | Path = False,
    amp: bool | None = None,
    amp_dtype: str | None = None,
    batch_size: int | None = None,
    auto_scale_lr: bool = False,
    epochs: int | None = None,
    iters: int | None = None,
    data: str | Path | None = None,
    ignore_label: int | str | None = None,
    channels: int | None = None,
    crowds: str = 'auto',
    tiles: bool = True,
) -> Run:
    """Trains a config, on its own data or on the folder `data`. Each argument is the `mmgvt train` flag of its name.

    `resume` is True to continue from the last whole checkpoint, or the one to continue from. If `config` is a work
    folder and the run is not resumed, the new run starts from that folder's weights. `amp=False` is --no-amp.
    """
    if data is None and (ignore_label is not None or channels or crowds != 'auto' or not tiles):
        raise InputError('--ignore-label, --channels, --crowds and --no-tiles describe the folder given with --data')
    if epochs and iters:
        raise InputError('Give the length in epochs or in iterations, not both')
    cfg = config_of_the_run(config, cfg_options, work_dir, launcher)
    if resume:
        cfg.resume, cfg.load_from = True, _resume_point(config, resume, cfg)
    elif is_run(config) and 'load_from' not in (cfg_options or {}):
        cfg.load_from = None if pretrained else str(checkpoint_for(config, None))
    if pretrained:
        _set_pretrained(cfg, str(pretrained))
    amp = amp_flag(amp, amp_dtype, cfg_options)
    if dtype := (cfg_options or {}).get('optim_wrapper.dtype'):  # it outranks the --amp-dtype of a resumed run
        cfg.amp_dtype = dtype
    join_ranks(set_precision(cfg, amp, amp_dtype, earlier=precision_in_the_work_folder(cfg)))
    folder = RunFolder.of(cfg)
    earlier = earlier_runs.config_being_resumed(cfg, folder)
    task_of(cfg).choose_recipe(cfg, earlier)
    _set_batch(cfg, batch_size, auto_scale_lr, has_own_data=data is not None)
    folder.require_free(cfg.get('resume', False), cfg.get('load_from'))

    index = None
    if data is not None and not own_data.keep_earlier_data(cfg, earlier, data, cfg_options):
        given = dict(channels=channels, ignore_label=ignore_label, crowds=None if crowds == 'auto' else crowds)
        before = cfg.get('data_reading', {}) if resume else {}  # if the config is the run's own
        cfg.data_reading = {**before, **{key: value for key, value in given.items() if value is not None}}
        index = own_data.check_data(cfg, data, **cfg.data_reading)
    with ExitStack() as held, ExitStack() as undo:
        if is_main_process():
            held.enter_context(folder.lock())
        if index:
            own_data.fit_to_data(cfg, index, tiles, undo)
            own_data.restore_options(cfg, cfg_options)
        if data is not None or epochs or iters:
            schedule.rescale(cfg, _steps_per_epoch(cfg, index), epochs, iters)
        earlier_runs.keep_earlier_recipe(cfg, earlier, cfg_options)
        runner = GVTRunner.from_cfg(cfg, amp, amp_dtype)
        with runner.no_trace_unless_started(undo.pop_all()):
            runner.train()
    return Run(Path(cfg.work_dir), next(iter(folder.checkpoints()), None))


def _resume_point(config: ConfigSource, resume: bool | str | Path, cfg: Config) -> str | None:
    """None for the last whole checkpoint in this run's own folder."""
    source = (config if is_run(config) else None) if resume is True else resume
    if not is_run(source):
        return str(source) if source else None
    if Path(str(source)).resolve() == Path(cfg.work_dir).resolve():
        return None
    if not (last := RunFolder.of(cfg, str(source)).last_whole()):
        raise InputError(f'There is no checkpoint to resume in {source}')
    return last.path


def _set_pretrained(cfg: Config, source: str) -> None:
    backbones = backbones_in(cfg.model)
    if not backbones:
        raise InputError('--pretrained needs a config with a GVTBackbone')
    if cfg.get('load_from') and not cfg.get('resume'):
        raise InputError(f'load_from={cfg.load_from!r} would overwrite --pretrained: give only one')
    for backbone in backbones:
        if source == RANDOM:
            backbone.pop('init_cfg', None)  # mmengine would refuse to override a None with a dict
        elif source != INHERIT:
            backbone['init_cfg'] = dict(type='Pretrained', checkpoint=source)
        else:  # with any of its settings that the config or --cfg-options gives
            given = backbone['init_cfg'] if isinstance(backbone.get('init_cfg'), dict) else {}
            backbone['init_cfg'] = dict(
                type='Inherit', **{key: given[key] for key in Inheritance._fields if key in given}
            )


def _set_batch(cfg: Config, batch_size: int | None, auto_scale_lr: bool, has_own_data: bool) -> None:
    if batch_size:
        cfg.train_dataloader.batch_size = batch_size
    scaling = cfg.get('auto_scale_lr') or {}
    if auto_scale_lr and 'base_batch_size' not in scaling:
        raise InputError('--auto-scale-lr needs auto_scale_lr.base_batch_size in the config')
    is_implied = (batch_size or has_own_data) and scaling.get('enable') is None
    if 'base_batch_size' in scaling and not scaling.get('enable') and (auto_scale_lr or is_implied):
        scaling['enable'] = True
        if (accumulated := cfg.optim_wrapper.get('accumulative_counts', 1)) > 1:  # which mmengine does not count
            scaling['base_batch_size'] /= accumulated


def _steps_per_epoch(cfg: Config, index: DatasetIndex | None) -> int:
    init_default_scope(cfg.default_scope)
    dataset = cfg.train_dataloader.dataset
    is_whole = 'indices' not in dataset
    samples = (
        len(index.splits['train']) * dataset.get('times', 1) if index and is_whole else len(DATASETS.build(dataset))
    )
    return -(-samples // (cfg.train_dataloader.batch_size * get_world_size()))
