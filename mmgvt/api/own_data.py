"""What `train --data` does before it trains."""

from __future__ import annotations

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import broadcast_object_list, get_rank, is_main_process

from .. import files
from ..data import Inventory, take_inventory
from ..errors import InputError
from ..mm.config import Overrides, dicts_in
from ..mm.engine.distributed import on_each_disk_first, wait_for_all_ranks
from ..mm.engine.run_folder import RunFolder
from ..mm.tasks import task_of, toolbox_task_of
from ..mm.tasks.base import LOADERS

DATA_RULES = 2  # of the rules that choose a run's splits and classes. A config without `data_rules` followed the first.
_FITTED = ('model', 'data_preprocessor', 'val_evaluator', 'test_evaluator', 'tta_pipeline')


def config_being_resumed(cfg: Config, folder: RunFolder) -> Config | None:
    """The config that the run saved when it began, as rank 0 has it."""
    path = Path(cfg.work_dir, Path(cfg.filename or 'config.py').with_suffix('.py').name)
    is_resumed = cfg.get('resume') and is_main_process() and folder.checkpoints() and path.is_file()
    shared = [Config.fromfile(path).to_dict() if is_resumed else None]
    broadcast_object_list(shared)
    return Config(shared[0]) if shared[0] else None


def keep_earlier_data(cfg: Config, earlier: Config | None, data: str | Path, cfg_options: Overrides) -> bool:
    """A run that began under other rules goes on with the splits and the classes that it has. Says whether it does."""
    if earlier is None or earlier.get('data_rules') == DATA_RULES:
        return False
    dataset, root = earlier.train_dataloader.dataset, Path(data).expanduser().absolute()
    if dataset.get('type') != 'UnlabelledImages' and Path(dataset.get('ann_file') or '').parent.name != 'data':
        return False  # it did not begin with --data
    if not root.is_dir():
        raise InputError(f'There is no data folder at {data}')
    if Path(dataset.data_root).is_dir() and not root.samefile(dataset.data_root):
        raise InputError(f'The run began on {dataset.data_root}, and cannot be resumed on {data}')
    if dataset.get('type') != 'UnlabelledImages':
        cfg.update({key: earlier[key] for key in _FITTED if key in earlier})
    for loader in LOADERS:
        cfg[loader].dataset = dict(earlier[loader].dataset, data_root=str(root))
    for node in dicts_in(cfg._cfg_dict):  # the work folder may have been moved
        if node.get('ann_file') and Path(cfg.work_dir, 'data', Path(node['ann_file']).name).is_file():
            node['ann_file'] = str(Path(cfg.work_dir, 'data', Path(node['ann_file']).name).absolute())
    cfg.merge_from_dict({key: value for key, value in (cfg_options or {}).items() if key.startswith('model.backbone.')})
    if is_main_process():
        print('This run began with an earlier mmgvt, and keeps the splits and classes that it had.', file=sys.stderr)
    return True


def check_data(cfg: Config, data: str | Path, **reading: Any) -> Inventory:
    """One process reads the data, and the others take its word."""
    task = task_of(cfg).name or toolbox_task_of(cfg).name  # the second says which tasks we know
    shared = [take_inventory(data, task, **reading) if is_main_process() else None]
    wait_for_all_ranks()
    broadcast_object_list(shared)
    inventory = shared[0]
    assert inventory is not None
    if not inventory.root.is_dir():
        raise InputError(f'The node of rank {get_rank()} has no {inventory.root}. Each needs the data at that path.')
    if inventory.problems:
        if is_main_process():
            print(inventory.report(), file=sys.stderr)
        raise InputError(f'{data} has {len(inventory.problems)} kind(s) of problem, listed above. Nothing was trained.')
    return inventory


def fit_to_data(cfg: Config, inventory: Inventory, tiles: bool, undo: ExitStack) -> None:
    """Writes the index, rewrites `cfg` for it, and prints what was found and changed."""
    index = on_each_disk_first(lambda: _write_index(cfg, inventory, undo))
    task_of(cfg).fit_to_data(cfg, inventory, index)
    task_of(cfg).fit_to_sizes(cfg, inventory, tiles)
    cfg.data_rules = DATA_RULES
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
