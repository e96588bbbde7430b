"""What training asks of a task."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import ContextManager, Mapping

from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.model import BaseModel

from ...data import DatasetIndex
from ...errors import InputError
from ...viz.report.page import Score
from ..config_nodes import TOOLBOXES

NEEDS_A_TOOLBOX = f'This needs a config whose default_scope is one of {", ".join(TOOLBOXES)}'
LOADERS = {'train_dataloader': 'train', 'val_dataloader': 'val', 'test_dataloader': 'val'}  # with the split of each


class Task:
    """As it stands, a task of which we know nothing: it checks nothing, and cannot be fitted to data."""

    name = ''  # as in a data layout's `task`
    expects_pretrained = True
    scores: tuple[Score, ...] = ()  # the first that is measured chooses the best checkpoint

    def matches(self, cfg: Config) -> bool:
        """Whether the config is of this task."""
        return False

    def choose_recipe(self, cfg: Config, earlier: Config | None) -> None:
        """Settles whatever depends on how the run starts. `earlier` is the saved config of a run that resumes."""

    def index(self, dataset_index: DatasetIndex) -> dict[str, dict]:
        """By split, the content of each JSON file that the fitted config will read."""
        return {}

    def fit_to_sizes(self, cfg: Config, dataset_index: DatasetIndex, tiles: bool) -> None:
        """Follows `fit_to_data`, for what depends on how large and how many the things in the images are."""

    def fit_to_data(self, cfg: Config, dataset_index: DatasetIndex, index: Mapping[str, Path]) -> None:
        """Rewrites `cfg` for a checked data folder. `index` says where each split's JSON file was put."""
        raise InputError(NEEDS_A_TOOLBOX)

    def in_little_memory(self, model: BaseModel) -> ContextManager[None]:
        """While this lasts, the model's predictions of large images take less memory."""
        return nullcontext()

    def check_dataset_config(self, dataset: dict) -> None:
        """Refuses a dataset's settings, if building it would go wrong obscurely or in silence."""

    def check_dataset(self, model: dict, dataset: BaseDataset, for_training: bool) -> None:
        """Refuses a dataset that does not fit the model's settings."""
