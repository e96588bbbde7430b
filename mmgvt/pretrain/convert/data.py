"""The data of a conversion: a folder with the teacher's classes, or images that the teacher labels itself."""

from __future__ import annotations

import copy
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np
from mmengine.config import Config
from PIL import Image

from ...data import DatasetIndex, check_dataset
from ...data.formats import UNLABELLED
from ...data.formats.base import DISTILLATION, SEGMENTATION
from ...data.index import SPLITS
from ...data.io.names import TRAIN, VAL
from ...data.records import AnnotatedImage, ClassifiedImage, Instance, MaskedImage, Record
from ...data.splits.evaluation import split_for_model
from ...errors import InputError
from ...mm.config.fitting import DataFolder
from ...mm.config_nodes import inner_dataset, loaders_of
from ...mm.distributed import from_main_process
from ...mm.predictor import Predictor
from ...results import ClassificationResult, DetectionResult
from ...utils import files
from ...utils.progress import track

LABELS_FOLDER = 'teacher_labels'
_LABELLED_BY_TEACHER = 'unlabelled images, which the teacher labelled'
_VALIDATION_KEYS = ('val_dataloader', 'val_evaluator', 'test_dataloader', 'test_evaluator')


class ConversionData(DataFolder):
    """The folder given to `mmgvt convert` with --data. The model stays as the teacher is, whatever the folder holds.

    Args:
        path: The folder.
        reading: The arguments of `check_dataset`.
        teacher: Loads the trained model. Only rank 0 calls it.
        is_dry_run: Saves none of the teacher's label maps.
    """

    keeps_model = True

    def __init__(
        self, path: str | Path, reading: dict[str, Any], teacher: Callable[[], Predictor], is_dry_run: bool
    ) -> None:
        super().__init__(path, reading)
        self.teacher, self.is_dry_run = teacher, is_dry_run

    def fit(self, cfg: Config, earlier: Config | None, is_fitted: bool) -> Config:
        """Returns a copy of `cfg` that trains on the folder.

        If the folder has no labels and the teacher's own validation set is still there, that set stays.
        """
        fitted = super().fit(cfg, earlier, is_fitted)
        fitted.pop('validated_on', None)
        if not self.index or self.index.format != _LABELLED_BY_TEACHER:
            return fitted
        if 'validated_on' not in cfg and from_main_process(lambda: _has_validation_files(cfg)):
            del self.annotations[Path(inner_dataset(fitted.val_dataloader.dataset)['ann_file'])]
            fitted.update({key: copy.deepcopy(cfg[key]) for key in _VALIDATION_KEYS if key in cfg})
        else:
            fitted.validated_on = "the teacher's own labels"
        return fitted

    def read(self, cfg: Config, **options: Any) -> DatasetIndex:
        teacher = self.teacher()
        index = None if self.reading.get('format') == UNLABELLED else super().read(cfg, **options)
        if index is None or index.format == 'unknown':
            layout = {key: value for key, value in self.reading.items() if key in ('format', 'images', 'labels')}
            images = check_dataset(self.path, **layout)
            if images.task == DISTILLATION and not images.problems:
                return self._labelled_by(teacher, images, Path(cfg.work_dir, LABELS_FOLDER).absolute())
            index = images if index is None or images.task == DISTILLATION else index
        if index.problems:
            return index
        train, val = (split_for_model(index, split, teacher.classes) for split in SPLITS)
        category_ids = {TRAIN: train.category_ids[TRAIN], VAL: val.category_ids[TRAIN]}
        return replace(train, splits={TRAIN: train.splits[TRAIN], VAL: val.splits[VAL]}, category_ids=category_ids)

    def _labelled_by(self, teacher: Predictor, images: DatasetIndex, folder: Path) -> DatasetIndex:
        splits = {
            split: [
                _record_of(teacher(record.image), record.image, folder, self.is_dry_run)
                for record in track(images.splits[split], f'The teacher labels the {split} images')
            ]
            for split in SPLITS
        }
        if not any(True for record in splits[TRAIN] for _ in record.usable_labels()):
            raise InputError(
                f'The trained model finds nothing in the images of {self.path}, so they would teach little'
            )
        task, classes = teacher.task.name, teacher.classes
        labels = list(range(len(classes))) if task == SEGMENTATION else []
        return replace(images, task=task, format=_LABELLED_BY_TEACHER, classes=classes, splits=splits, labels=labels)


def _record_of(result: Any, image: Path, folder: Path, is_dry_run: bool) -> Record:
    """Returns a prediction as an image's labels. A label map is saved in `folder`, named after its content."""
    if isinstance(result, ClassificationResult):
        return ClassifiedImage(image, int(result.class_ids[0]))
    if isinstance(result, DetectionResult):
        boxes = np.hstack([result.boxes[:, :2], result.boxes[:, 2:] - result.boxes[:, :2]]).tolist()
        masks: Sequence[Any] = result.encoded_masks or [None] * len(boxes)
        found = zip(result.class_ids.tolist(), boxes, masks)
        instances = [Instance(label, box, box[2] * box[3], False, mask) for label, box, mask in found]
        return AnnotatedImage(image, (result.width, result.height), instances)
    label_map = Image.fromarray(result.class_ids.astype(np.uint8 if len(result.classes) < 255 else np.uint16))
    path = folder / f'{hashlib.sha256(str(label_map.size).encode() + label_map.tobytes()).hexdigest()[:16]}.png'
    if not (is_dry_run or files.is_output(path)):
        with files.output(path) as partial:
            label_map.save(partial, 'PNG')
    return MaskedImage(image, path, np.unique(result.class_ids).tolist())


def _has_validation_files(cfg: Config) -> bool:
    if 'val_dataloader' not in loaders_of(cfg):
        return False
    dataset = inner_dataset(cfg.val_dataloader.dataset)
    root = dataset.get('data_root') or ''
    return bool(root) and Path(root).is_dir() and Path(root, dataset.get('ann_file') or '').exists()
