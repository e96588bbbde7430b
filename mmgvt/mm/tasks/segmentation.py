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

from ...data import Inventory
from ...data.drawing import Caption, tint
from ...data.images import COLOUR, unpack
from ...data.layouts.base import SEGMENTATION
from ...data.mask_values import IGNORED
from ...data.records import MaskedImage
from ...errors import InputError
from ..banded_argmax import labels_in_bands
from ..config import replace_steps
from .toolbox import REMEDY, DatasetMeta, ToolboxTask, coloured_classes

_MASKS_SAMPLED = 100


class Segmentation(ToolboxTask):
    """One class for each pixel."""

    name, scope = SEGMENTATION, 'mmseg'
    cost_size = (512, 2048)
    tta_model = 'SegTTAModel'
    results_dump = None

    def split_index(self, inventory: Inventory[MaskedImage], split: str) -> dict:
        """Each image with its mask, in mmengine's format."""
        rows = [
            dict(img_path=inventory.relative(row.image), seg_map_path=inventory.relative(row.mask))
            for row in inventory.splits[split]
        ]
        return dict(metainfo={}, data_list=rows)

    def dataset_settings(self, inventory: Inventory) -> dict[str, object]:
        """Our dataset for such a list. `labels` keeps each class's value in the masks."""
        metainfo = dict(coloured_classes(inventory), labels=inventory.labels)
        return dict(type='ListedDataset', metainfo=metainfo, data_prefix=dict(img_path='', seg_map_path=''))

    def fit_labels(self, cfg: Config, inventory: Inventory, steps: Sequence[dict]) -> None:
        """Masks are read by our loader, which maps their values to classes."""
        for loader in 'LoadAnnotations', 'LoadLabelMap':
            smoothed = dict(is_smoothed=True) if inventory.is_smoothed else {}
            replace_steps(steps, loader, dict(type='LoadLabelMap', labels=inventory.labels, **smoothed))

    def evaluator(self, inventory: Inventory, steps: Sequence[dict], val_index: Path) -> dict[str, object]:
        """mIoU."""
        return dict(type='IoUMetric', iou_metrics=['mIoU'])

    def check_dataset(self, model: dict, dataset: BaseDataset, for_training: bool) -> None:
        """Training masks are looked at too."""
        super().check_dataset(model, dataset, for_training)
        if for_training:
            _check_label_maps(dataset)

    def in_little_memory(self, model: BaseModel) -> ContextManager[None]:
        """mmseg would resize the logits of every class to the image, which takes 7 GB for 150 at 4000 x 3000."""
        return labels_in_bands(model)

    def summary(self, sample: BaseDataElement, meta: DatasetMeta, threshold: float) -> dict[str, object]:
        """The number of pixels of each class."""
        counts = sample.pred_sem_seg.data.flatten().bincount().tolist()
        return dict(pixels={meta['classes'][label]: count for label, count in enumerate(counts) if count})

    def paint(
        self, pixels: np.ndarray, sample: BaseDataElement, colours: np.ndarray, threshold: float
    ) -> list[Caption]:
        """Tints every pixel."""
        tint(pixels, slice(None), colours[sample.pred_sem_seg.data[0].cpu().numpy()])
        return []

    def label_map(self, sample: BaseDataElement, meta: DatasetMeta) -> np.ndarray:
        """With the values, or the colours, that the training masks used."""
        first = int(bool(meta.get('reduce_zero_label')))
        values = np.array(meta.get('labels') or range(first, first + len(meta['classes'])))
        table = unpack(values) if values.max() >= COLOUR else values.astype(np.min_scalar_type(values.max()))
        return table[sample.pred_sem_seg.data[0].cpu().numpy()]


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
