"""One object for each task, which holds everything that differs between them."""

from __future__ import annotations

from mmengine.config import Config

from ...errors import InputError
from .base import NEEDS_A_TOOLBOX, Task
from .classification import Classification
from .detection import Detection
from .distillation import Distillation
from .segmentation import Segmentation
from .toolbox import ToolboxTask

__all__ = ['TASKS', 'Detection', 'Task', 'ToolboxTask', 'task_of', 'toolbox_task_of']

TASKS: tuple[Task, ...] = (Distillation(), Detection(), Segmentation(), Classification())


def task_of(cfg: Config) -> Task:
    """The config's task. One that we do not know, such as another toolbox's, can still be trained and tested."""
    return next((task for task in TASKS if task.matches(cfg)), Task())


def toolbox_task_of(cfg: Config) -> ToolboxTask:
    """The task of an mmdet, mmseg or mmpretrain config."""
    task = task_of(cfg)
    if not isinstance(task, ToolboxTask):
        raise InputError(NEEDS_A_TOOLBOX)
    return task
