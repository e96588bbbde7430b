"""`train`."""

from __future__ import annotations

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from mmengine.config import Config
from mmengine.dist import broadcast_object_list, get_rank, get_world_size, is_main_process
from mmengine.registry import DATASETS, init_default_scope

from .. import files
from ..data import Inventory, take_inventory
from ..errors import InputError
from ..mm import schedule
from ..mm.backbone import Inheritance
from ..mm.config import ConfigSource, Overrides, backbones_in
from ..mm.engine.amp import enable_amp
from ..mm.engine.distributed import on_each_disk_first, wait_for_all_ranks
from ..mm.engine.run_folder import RunFolder
from ..mm.engine.runner import GVTRunner
from ..mm.tasks import task_of, toolbox_task_of
from .launching import launch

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
    amp: bool = False,
    amp_dtype: str | None = None,
    batch_size: int | None = None,
    auto_scale_lr: bool = False,
    epochs: int | None = None,
    iters: int | None = None,
    data: str | Path | None = None,
    ignore_label: int | str | None = None,
    channels: int | None = None,
) -> Run:
    """Trains a config, on its own data or on the folder `data`. Each argument is the `mmgvt train` flag of its name.

    `resume` is True to continue from the last whole checkpoint, or the one to continue from.
    """
    if data is None and (ignore_label is not None or channels):
        raise InputError('--ignore-label and --channels describe the folder given with --data')
    if epochs and iters:
        raise InputError('Give the length in epochs or in iterations, not both')
    cfg = launch(config, cfg_options, work_dir, launcher)
    if resume:
        cfg.resume, cfg.load_from = True, None if resume is True else str(resume)
    if pretrained:
        _set_pretrained(cfg, str(pretrained))
    task_of(cfg).choose_recipe(cfg)
    if amp or amp_dtype:
        enable_amp(cfg, amp_dtype)
    _set_batch(cfg, batch_size, auto_scale_lr, own_data=data is not None)
    folder = RunFolder.of(cfg)
    folder.require_free(cfg.get('resume', False), cfg.get('load_from'))

    inventory = None if data is None else _check_data(cfg, data, channels, ignore_label)
    with ExitStack() as held, ExitStack() as undo:
        if is_main_process():
            held.enter_context(folder.lock())
        if inventory:
            _fit_to_data(cfg, inventory, undo)
        if inventory or epochs or iters:
            schedule.rescale(cfg, _steps_per_epoch(cfg, inventory), epochs, iters)
        runner = GVTRunner.from_cfg(cfg)
        with runner.no_trace_unless_started(undo.pop_all()):
            runner.train()
    return Run(Path(cfg.work_dir), next(iter(folder.checkpoints()), None))


def _set_pretrained(cfg: Config, source: str) -> None:
    backbones = backbones_in(cfg.model)
    if not backbones:
        raise InputError('--pretrained needs a config with a GVTBackbone')
    if cfg.get('load_from') and not cfg.get('resume'):
        raise InputError(f'load_from={cfg.load_from!r} would overwrite --pretrained: give only one')
    for backbone in backbones:
        if source == RANDOM:
            backbone['init_cfg'] = None
        elif source != INHERIT:
            backbone['init_cfg'] = dict(type='Pretrained', checkpoint=source)
        else:  # with any of its settings that the config or --cfg-options gives
            given = backbone.get('init_cfg') if isinstance(backbone.get('init_cfg'), dict) else {}
            backbone['init_cfg'] = dict(type='Inherit', **{key: given[key] for key in Inheritance._fields if key in given})


def _set_batch(cfg: Config, batch_size: int | None, auto_scale_lr: bool, own_data: bool) -> None:
    if batch_size:
        cfg.train_dataloader.batch_size = batch_size
    if auto_scale_lr and 'base_batch_size' not in cfg.get('auto_scale_lr', {}):
        raise InputError('--auto-scale-lr needs auto_scale_lr.base_batch_size in the config')
    if (auto_scale_lr or batch_size or own_data) and cfg.get('auto_scale_lr'):
        cfg.auto_scale_lr.enable = True


def _check_data(cfg: Config, data: str | Path, channels: int | None, ignore_label: int | str | None) -> Inventory:
    """One process reads the data, and the others take its word."""
    task = task_of(cfg).name or toolbox_task_of(cfg).name  # the second says which tasks we know
    shared = [take_inventory(data, task, channels, ignore_label) if is_main_process() else None]
    wait_for_all_ranks()
    broadcast_object_list(shared)
    inventory = shared[0]
    assert inventory is not None
    if not inventory.root.is_dir():
        raise InputError(f'The node of rank {get_rank()} has no {inventory.root}. Each needs the data at that path.')
    if inventory.problems:
        if is_main_process():
            print(inventory.report(), file=sys.stderr)
        raise InputError(f'{data} has {len(inventory.problems)} problem(s), listed above. Nothing was trained.')
    return inventory


def _fit_to_data(cfg: Config, inventory: Inventory, undo: ExitStack) -> None:
    index = on_each_disk_first(lambda: _write_index(cfg, inventory, undo))
    task_of(cfg).fit_to_data(cfg, inventory, index)
    if is_main_process():
        print(inventory.report(), file=sys.stderr)


def _write_index(cfg: Config, inventory: Inventory, undo: ExitStack) -> dict[str, Path]:
    """Clean copies of the annotations in the work folder, by split. They replace no file, not even an earlier index."""
    paths = {}
    for split, content in task_of(cfg).index(inventory).items():
        text = json.dumps(content)
        path = paths[split] = files.place_for(Path(cfg.work_dir, 'data', f'{split}.json').absolute(), text)
        if not path.exists():
            files.write_text(path, text)
            undo.callback(files.remove_output, path)
    return paths


def _steps_per_epoch(cfg: Config, inventory: Inventory | None) -> int:
    init_default_scope(cfg.default_scope)
    samples = len(inventory.splits['train'] if inventory else DATASETS.build(cfg.train_dataloader.dataset))
    return -(-samples // (cfg.train_dataloader.batch_size * get_world_size()))
