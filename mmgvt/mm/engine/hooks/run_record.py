"""Recording a run: its config, its manifest, and what each checkpoint needs for resuming."""

from __future__ import annotations

import copy
import hashlib
import os
import uuid
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ....utils import files
from ....utils.plain_data import to_plain
from ....weights import state_dict_of
from ...config import config_text
from ...config_nodes import dicts_in
from ...data_digest import dataset_digest
from ...distributed import from_main_process
from ..state import DivergedError, state_of
from .checkpoint import update_manifest

_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)
_TRAINING_SAMPLES_READ = 256
_PATH_KEYS = ('ann_file', 'data_root', 'data_prefix', 'outfile_prefix', 'output_dir', 'path')


@HOOKS.register_module()
class RunRecordHook(Hook):
    """Saves the config and the manifest, and leaves only tensors and plain data in each checkpoint."""

    priority = 95  # after every check, and after every hook that adds to a checkpoint

    def __init__(self) -> None:
        self._meta: dict[str, str | None] = {}

    def before_train(self, runner: Runner) -> None:
        state = state_of(runner)
        resumed = state.resumed_meta
        if not state.is_training:  # in mmengine's plain runner
            state.begin_training()
        self._meta = from_main_process(lambda: _identify(runner))
        state.val_data = self._meta['val_data']
        if resumed.get('train_data', self._meta['train_data']) != self._meta['train_data']:
            runner.logger.warning('The training data has changed since the checkpoint. The run uses the new data.')
        if state.is_other_val_data(resumed.get('val_data')):
            runner.logger.warning('The validation has changed since the checkpoint, so the best score starts afresh.')
            for key in [key for key in runner.message_hub.runtime_info if key.startswith('best_score')]:
                runner.message_hub.pop_info(key)
        if runner.rank == 0:
            path = _save_config(runner)
            state.config_name = path.name
            update_manifest(runner)
            runner.logger.info(f'The config of this run is {path}')

    def after_run(self, runner: Runner) -> None:
        state_of(runner).cleanup.close()  # mmengine's plain runner would not

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        for name, tensor in state_dict_of(checkpoint).items():
            if not tensor.isfinite().all():
                raise DivergedError(runner, f'{name} is no longer finite')
        meta, recipe, dataset = checkpoint['meta'], state_of(runner).recipe, runner.train_dataloader.dataset
        meta.update(self._meta, recipe=recipe and recipe._asdict())
        if category_ids := getattr(getattr(dataset, 'dataset', dataset), 'cat_ids', None):
            meta['dataset_meta'] = {**meta.get('dataset_meta', {}), 'category_ids': category_ids}
        if as_text := sanitize_checkpoint(checkpoint):
            runner.logger.warning(f'The checkpoint holds objects of {sorted(as_text)} as text')


def _identify(runner: Runner) -> dict[str, str | None]:
    """Returns the run's id, and digests of its data. The validation digest also covers the pipeline and the metric."""
    resumed, cfg, val_data = state_of(runner).resumed_meta, runner.cfg, None
    if runner.val_loop is not None:
        parts = [(cfg.get('val_dataloader') or {}).get('dataset'), cfg.get('val_evaluator')]
        settings = sorted(
            f'{key}={value!r}'
            for node in dicts_in([*parts, (cfg.get('model') or {}).get('test_cfg')])
            for key, value in node.items()
            if key not in _PATH_KEYS and not any(dicts_in(value))
        )
        content = ascii([dataset_digest(runner.val_dataloader.dataset), settings])
        val_data = hashlib.sha256(content.encode()).hexdigest()[:16]
    return dict(
        run_id=resumed.get('run_id') if resumed else uuid.uuid4().hex,
        train_data=dataset_digest(runner.train_dataloader.dataset, _TRAINING_SAMPLES_READ),
        val_data=val_data,
    )


def _save_config(runner: Runner) -> Path:
    """Saves the config under its own name, or under another if the user has a file of that name."""
    cfg = copy.deepcopy(runner.cfg)
    cfg.launcher, cfg.resume, cfg.work_dir = 'none', False, runner.cfg.get('work_dir') or runner.work_dir
    text = config_text(cfg)
    path = Path(runner.work_dir, Path(runner.cfg.filename or 'config.py').with_suffix('.py').name)
    if not files.is_output(path):
        path = files.free_path_for(path, text)
    if files.is_output(path) or not path.exists():
        files.write_text(path, text)
    return path


def sanitize_checkpoint(checkpoint: dict) -> set[str]:
    """Leaves only what torch's `weights_only` accepts. Returns the names of the types that had to become text."""
    info = checkpoint['message_hub']['runtime_info']
    checkpoint['message_hub'] = dict(log_scalars={}, runtime_info=info, resumed_keys=dict.fromkeys(info, True))
    as_text: set[str] = set()

    def convert(value: object, key: str) -> object:
        if type(value) in _PLAIN or torch.is_tensor(value):
            return value
        as_text.update([] if isinstance(value, os.PathLike) else [type(value).__name__])
        return str(value)

    for key in [key for key in checkpoint if 'state_dict' not in key]:
        # A function is left out, since whoever loads the state has it already.
        checkpoint[key] = to_plain(checkpoint[key], convert, omit=callable)
    return as_text
