"""One object for each task, with its scores and its kind of prediction. config/fitting fits each to data."""

from __future__ import annotations

from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope

from ...errors import InputError
from ..config_nodes import TOOLBOXES, inner_dataset, type_name
from .base import Distillation, Task, ToolboxTask
from .classification import Classification
from .detection import Detection
from .segmentation import Segmentation

__all__ = ['Detection', 'Segmentation', 'Task', 'ToolboxTask', 'metainfo_from_config', 'task_of', 'toolbox_task_of']

_BY_SCOPE: dict[str, Task] = {task.scope: task for task in (Detection(), Segmentation(), Classification())}


def task_of(cfg: Config) -> Task:
    """Returns the config's task, which its model or its `default_scope` tells."""
    if type_name(cfg.get('model')) == 'GVTDistiller':
        return Distillation()
    return _BY_SCOPE.get(cfg.get('default_scope'), Task())


def toolbox_task_of(cfg: Config) -> ToolboxTask:
    """Returns the task of an mmdet, mmseg or mmpretrain config, and refuses any other config."""
    task = task_of(cfg)
    if not isinstance(task, ToolboxTask):
        raise InputError(f'This needs a config whose default_scope is one of {", ".join(TOOLBOXES)}')
    return task


def metainfo_from_config(cfg: Config) -> dict:
    """Returns what the test dataset would say of its classes, without reading any data."""
    init_default_scope(cfg.default_scope)
    dataset = inner_dataset(cfg.test_dataloader.dataset)
    with DATASETS.switch_scope_and_registry(dataset.get('_scope_')) as registry:  # the root one has no toolbox's types
        kind = registry.get(dataset['type']) if isinstance(dataset['type'], str) else dataset['type']
    return {**getattr(kind, 'METAINFO', {}), **(dataset.get('metainfo') or {})}
