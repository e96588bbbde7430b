"""Semantic segmentation, by mmseg."""

from __future__ import annotations

from pathlib import Path
from typing import ContextManager, Sequence

import numpy as np
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from PIL import Image
from torch import Tensor

from ...data import DatasetIndex
from ...data.formats.base import SEGMENTATION
from ...data.records import MaskedImage
from ...data.validate.mask_values import IGNORED
from ...errors import InputError
from ...results import Result, SegmentationResult
from ...viz.drawing import class_colours
from ...viz.report.accumulators import Confusion
from ...viz.report.page import Score
from ..config_nodes import replace_steps
from .chunked_argmax import chunked_argmax
from .toolbox import REMEDY, DatasetMeta, ToolboxTask, coloured_classes

_MASKS_SAMPLED = 100


class Segmentation(ToolboxTask):
    """One class for each pixel."""

    name, scope = SEGMENTATION, 'mmseg'
    scores = (Score('mIoU', 'mIoU'), Score('mDice', 'mDice'), Score('aAcc', 'pixel accuracy'))
    cost_size = (512, 2048)
    tta_model = 'SegTTAModel'
    results_dump = None

    def split_index(self, dataset_index: DatasetIndex[MaskedImage], split: str) -> dict:
        """Each image with its mask, in mmengine's format."""
        rows = [
            dict(img_path=dataset_index.relative(row.image), seg_map_path=dataset_index.relative(row.mask))
            for row in dataset_index.splits[split]
        ]
        return dict(metainfo={}, data_list=rows)

    def dataset_settings(self, dataset_index: DatasetIndex) -> dict[str, object]:
        """Our dataset for such a list. `labels` keeps each class's value in the masks."""
        metainfo = dict(coloured_classes(dataset_index), labels=dataset_index.labels)
        return dict(type='ListedDataset', metainfo=metainfo, data_prefix=dict(img_path='', seg_map_path=''))

    def fit_labels(self, cfg: Config, dataset_index: DatasetIndex, steps: Sequence[dict]) -> None:
        """Masks are read by our loader, which maps their values to classes."""
        for loader in 'LoadAnnotations', 'LoadLabelMap':
            smoothed = dict(is_smoothed=True) if dataset_index.is_smoothed else {}
            replace_steps(steps, loader, dict(type='LoadLabelMap', labels=dataset_index.labels, **smoothed))

    def evaluator(self, dataset_index: DatasetIndex, steps: Sequence[dict], val_index: Path) -> dict[str, object]:
        """mIoU."""
        return dict(type='IoUMetric', iou_metrics=['mIoU'])

    def check_dataset(self, model: dict, dataset: BaseDataset, for_training: bool) -> None:
        """Training masks are looked at too."""
        super().check_dataset(model, dataset, for_training)
        if for_training:
            _check_label_maps(dataset)

    def in_little_memory(self, model: BaseModel) -> ContextManager[None]:
        """mmseg would resize the logits of every class to the image, which takes 7 GB for 150 at 4000 x 3000."""
        return chunked_argmax(model)

    def result(self, image: Path | np.ndarray, sample: BaseDataElement, meta: DatasetMeta, threshold: float) -> Result:
        """Each pixel's class."""
        return _as_result(image, sample.pred_sem_seg.data[0], meta)

    def new_tally(self) -> Confusion:
        """Of pixels."""
        return Confusion('Pixels', 'mIoU')

    def judge(self, tally: Confusion, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> float | None:
        """By the mean IoU of the classes in the labels or in the prediction."""
        if 'gt_sem_seg' not in sample or 'pred_sem_seg' not in sample:
            return None
        found, count = sample.pred_sem_seg.data[0].long(), len(meta['classes'])
        true = sample.gt_sem_seg.data[0].to(found)
        counts = (true * count + found)[(true < count) & (true != IGNORED)].bincount().cpu().numpy()
        return tally.add({divmod(pair, count): int(counts[pair]) for pair in np.flatnonzero(counts).tolist()})

    def labelled(self, image: Path, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> Result:
        """The void is left as it is."""
        return _as_result(image, sample.gt_sem_seg.data[0], meta)


def _as_result(image: Path | np.ndarray, class_ids: Tensor, meta: DatasetMeta) -> SegmentationResult:
    classes, first = meta['classes'], int(bool(meta.get('reduce_zero_label')))
    values = meta.get('labels') or range(first, first + len(classes))
    compact = class_ids.cpu().numpy().astype(np.min_scalar_type(max(len(classes), IGNORED)))
    return SegmentationResult(image, compact.shape[1], len(compact), classes, compact, values, class_colours(meta))


def _check_label_maps(dataset: BaseDataset) -> None:
    """Looks at a sample of the masks as mmseg will read them."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, _MASKS_SAMPLED).astype(int)).tolist()
    records = [dataset.get_data_info(index) for index in indices]
    classes, seen = len(dataset.metainfo['classes']), set()
    for record in records:
        path = Path(record.get('seg_map_path') or '')
        if 'reduce_zero_label' not in record or record.get('label_map') or not path.is_file():
            return  # not a local mask that mmseg reads as it stands
        with Image.open(path) as image:
            labels = set(np.unique(np.asarray(image)).tolist()) - {IGNORED}
        if record['reduce_zero_label']:
            labels = {label - 1 for label in labels if label}
        if labels and max(labels) >= classes:
            raise InputError(f'{path} has a label beyond the {classes} classes of the config. {REMEDY}')
        seen |= labels
    if len(seen) < 2 <= classes:
        erased = '0 and 255 are' if records[0]['reduce_zero_label'] else '255 is'
        raise InputError(
            f'Only {len(seen)} class is left in {len(records)} masks such as {path}, since {erased} ignored. {REMEDY}'
        )
