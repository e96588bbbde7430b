"""What `--data` does before training or testing."""

from __future__ import annotations

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Mapping, Sequence

from mmengine.config import Config
from mmengine.dist import broadcast_object_list, get_rank, is_main_process

from ..data import DatasetIndex, check_dataset
from ..data.io.names import VAL
from ..data.splits.evaluation import split_for_model
from ..errors import InputError
from ..mm.config import INDEX_FOLDER, Overrides
from ..mm.config_nodes import dicts_in
from ..mm.distributed import barrier, local_main_first
from ..mm.tasks import task_of, toolbox_task_of
from ..mm.tasks.base import LOADERS
from ..utils import files

DATA_RULES = 2  # of the rules that choose a run's splits and classes. A config without `data_rules` followed the first.
_FITTED = ('model', 'data_preprocessor', 'val_evaluator', 'test_evaluator', 'tta_pipeline')


def keep_earlier_data(cfg: Config, earlier: Config | None, data: str | Path, cfg_options: Overrides) -> bool:
    """A run that began under other rules goes on with the splits and the classes that it has. Says whether it does."""
    if earlier is None or earlier.get('data_rules') == DATA_RULES:
        return False
    dataset, root = earlier.train_dataloader.dataset, Path(data).expanduser().absolute()
    if dataset.get('type') != 'UnlabelledImages' and Path(dataset.get('ann_file') or '').parent.name != INDEX_FOLDER:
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
        if node.get('ann_file') and Path(cfg.work_dir, INDEX_FOLDER, Path(node['ann_file']).name).is_file():
            node['ann_file'] = str(Path(cfg.work_dir, INDEX_FOLDER, Path(node['ann_file']).name).absolute())
    cfg.merge_from_dict({key: value for key, value in (cfg_options or {}).items() if key.startswith('model.backbone.')})
    if is_main_process():
        print('This run began with an earlier mmgvt, and keeps the splits and classes that it had.', file=sys.stderr)
    return True


def check_data(cfg: Config, data: str | Path, **reading: Any) -> DatasetIndex:
    """One process reads the data, and the others take its word."""
    task = task_of(cfg).name or toolbox_task_of(cfg).name  # the second says which tasks we know
    shared = [check_dataset(data, task, **reading) if is_main_process() else None]
    barrier()
    broadcast_object_list(shared)
    dataset_index = shared[0]
    assert dataset_index is not None
    if not dataset_index.root.is_dir():
        raise InputError(
            f'The node of rank {get_rank()} has no {dataset_index.root}. Each needs the data at that path.'
        )
    if dataset_index.problems:
        if is_main_process():
            print(dataset_index.report(), file=sys.stderr)
        raise InputError(f'{data} has {len(dataset_index.problems)} kind(s) of problem, listed above. Nothing was run.')
    return dataset_index


def fit_to_data(cfg: Config, dataset_index: DatasetIndex, tiles: bool, undo: ExitStack) -> None:
    """Writes the index, rewrites `cfg` for it, and prints what was found and changed."""
    index = local_main_first(lambda: _write_index(cfg, task_of(cfg).index(dataset_index), undo))
    task_of(cfg).fit_to_data(cfg, dataset_index, index)
    task_of(cfg).fit_to_sizes(cfg, dataset_index, tiles)
    cfg.data_rules = DATA_RULES
    if is_main_process():
        print(dataset_index.report(), file=sys.stderr)


def fit_for_testing(
    cfg: Config, dataset_index: DatasetIndex, split: str, classes: Sequence[str], undo: ExitStack
) -> None:
    """Points `cfg` at one split of the data, for a model with these classes."""
    if is_main_process():
        print(dataset_index.report(), file=sys.stderr)
    task, chosen = toolbox_task_of(cfg), split_for_model(dataset_index, split, classes)
    index = local_main_first(lambda: _write_index(cfg, {split: task.split_index(chosen, VAL)}, undo))
    task.fit_for_testing(cfg, chosen, index[split])


def restore_options(cfg: Config, cfg_options: Overrides) -> None:
    """What the user said of the evaluators and of the datasets' `indices` has the last word over what was fitted."""
    parts = ('val_evaluator.', 'test_evaluator.', *(f'{loader}.dataset.indices' for loader in LOADERS))
    cfg.merge_from_dict({key: value for key, value in (cfg_options or {}).items() if key.startswith(parts)})


def _write_index(cfg: Config, contents: Mapping[str, dict], undo: ExitStack) -> dict[str, Path]:
    """Clean copies of the annotations in the work folder, by split. They replace no file, not even an earlier index."""
    paths = {}
    for split, content in contents.items():
        text = json.dumps(content)
        path = paths[split] = files.place_for(Path(cfg.work_dir, INDEX_FOLDER, f'{split}.json').absolute(), text)
        if not path.exists():
            files.write_text(path, text)
            undo.callback(files.remove_output, path)
    return paths
