"""What each task says about its scores and its predictions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ContextManager, Mapping

import numpy as np
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement

from ...data.formats.base import DISTILLATION
from ...results import Result
from ...viz.report.accumulators import Accumulator
from ...viz.report.page import Score

DatasetMeta = Mapping[str, Any]  # a dataset's `metainfo`: 'classes', and perhaps 'palette' and 'labels'


class Task:
    """A task that we do not know, such as another toolbox's. It can still be trained and tested."""

    name = ''  # as in a dataset index's `task`
    expects_pretrained = True
    scores: tuple[Score, ...] = ()  # the first that is measured chooses the best checkpoint

    def low_memory(self, model: BaseModel) -> ContextManager[None]:
        """Returns a context in which the model's predictions of large images take less memory."""
        return nullcontext()


class Distillation(Task):
    """A student learns a teacher's feature maps. It needs no toolbox and no labels."""

    name = DISTILLATION
    expects_pretrained = False
    scores = (Score('held_out/agreement', 'agreement', 100), Score('held_out/top1', 'top-1'))


class ToolboxTask(Task, ABC):
    """A task with classes, served by one of OpenMMLab's toolboxes.

    In its methods, `sample` is the toolbox's prediction for an image, and `record` is what the dataset knows of it.
    """

    scope: str
    cost_size: tuple[int, int]  # the (height, width) at which its papers count MACs
    tta_model: str
    tta_meta_keys: tuple[str, ...] | None = None  # the packing step's `meta_keys` for TTA; None keeps its default
    results_dump: str | None  # the metric that saves `test --out`; None if that is a folder of label maps

    @property
    def has_label_maps(self) -> bool:
        """Whether a prediction is a label for each pixel."""
        return self.results_dump is None

    @abstractmethod
    def result(self, image: Path | np.ndarray, sample: BaseDataElement, meta: DatasetMeta, threshold: float) -> Result:
        """Converts a toolbox's prediction to a result. Detections under `threshold` are left out."""

    @abstractmethod
    def ground_truth(self, image: Path, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> Result:
        """Returns the image's labels, as the result of a perfect model."""

    @abstractmethod
    def new_accumulator(self, model: BaseModel) -> Accumulator:
        """Returns an empty accumulator for the report's details of the model's predictions."""

    @abstractmethod
    def update(self, accumulator: Any, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> float | None:
        """Adds a validated image to the accumulator. Returns its quality for the gallery, or None if it has none."""

    def blank_samples(self, size: tuple[int, int]) -> list[BaseDataElement] | None:
        """Returns the data samples that the model needs beside an image of this size, with mode='tensor'."""
        return None
