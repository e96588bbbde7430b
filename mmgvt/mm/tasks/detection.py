"""Detection and instance segmentation, by mmdet."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Sequence

import numpy as np
from mmengine.config import Config
from mmengine.structures import BaseDataElement, InstanceData
from torch import nn

from ...data import Inventory, run_lengths
from ...data.drawing import Caption, tint
from ...data.inventory import SPLITS
from ...data.layouts.base import DETECTION
from ...data.records import AnnotatedImage
from ...errors import InputError
from ..config import dicts_in, type_name
from ..crowded import COCO_CAP, cap_for_image, raise_caps
from ..tiles import fit_tiles
from .toolbox import REMEDY, DatasetMeta, ToolboxTask, coloured_classes

_CLASSES_SHOWN = 8


def _confident(sample: BaseDataElement, threshold: float) -> InstanceData:
    return sample.pred_instances[sample.pred_instances.scores >= threshold].cpu().numpy()


def _tint_mask(pixels: np.ndarray, mask: np.ndarray | dict, colour: np.ndarray) -> None:
    """A detector with tiles gives its masks in RLE."""
    if isinstance(mask, dict):
        runs = run_lengths.runs_of(mask['counts'].decode(), pixels[..., 0].size)
        ends = runs.cumsum()
        places = np.concatenate([np.arange(0), *map(np.arange, ends[:-1:2], ends[1::2])])
        mask = np.divmod(places, len(pixels))[::-1]  # type: ignore[assignment]
    tint(pixels, mask, colour)  # type: ignore[arg-type]


class Detection(ToolboxTask):
    """A box, and perhaps a mask, for each object."""

    name, scope = DETECTION, 'mmdet'
    cost_size = (800, 1280)
    tta_model = 'MaskTTAModel'
    tta_meta_keys = ('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'flip', 'flip_direction')
    results_dump = 'DumpDetResults'

    def split_index(self, inventory: Inventory[AnnotatedImage], split: str) -> dict:
        """A COCO file that mmdet and pycocotools read without surprises: ids count from 1, in order."""
        images: list[dict] = []
        annotations: list[dict] = []
        for number, record in enumerate(inventory.splits[split], 1):
            width, height = record.size
            images.append(dict(id=number, file_name=inventory.relative(record.image), width=width, height=height))
            for instance in record.instances:
                ids = dict(id=len(annotations) + 1, image_id=number, category_id=instance.label + 1)
                shape = dict(bbox=list(instance.box), area=instance.area, iscrowd=int(instance.crowd))
                outline = list(map(list, instance.mask)) if isinstance(instance.mask, list) else instance.mask
                mask = {} if outline is None else dict(segmentation=outline)
                annotations.append({**ids, **shape, **mask})
        categories = [dict(id=number, name=name) for number, name in enumerate(inventory.classes, 1)]
        return dict(info={}, images=images, annotations=annotations, categories=categories)

    def dataset_settings(self, inventory: Inventory) -> dict[str, object]:
        """mmdet's own dataset."""
        return dict(type='CocoDataset', metainfo=coloured_classes(inventory), data_prefix=dict(img=''))

    def fit_labels(self, cfg: Config, inventory: Inventory, steps: Sequence[dict]) -> None:
        """Data without masks trains boxes alone."""
        if not inventory.has_masks and cfg.model.get('roi_head', {}).get('mask_head'):
            cfg.model.roi_head.update(mask_head=None, mask_roi_extractor=None)
            inventory.note('The objects have no masks, so the model is built without its mask head.')
        masks = any(step.get('with_mask') for step in steps) and inventory.has_masks
        for step in steps:
            if 'with_mask' in step:
                step['with_mask'] = masks

    def fit_to_sizes(self, cfg: Config, inventory: Inventory[AnnotatedImage], tiles: bool) -> None:
        """Tiles for objects that resizing would lose, and caps that allow for the most crowded image."""
        most = max(len(record.instances) for split in SPLITS for record in inventory.splits[split])
        seen = fit_tiles(cfg, inventory, tiles, most)
        if raised := raise_caps(cfg.model, seen):
            caps = ' and '.join(f'{count} {what}' for what, count in raised.items())
            inventory.note(f'The model sees up to {seen} objects at once, so it may now make {caps}.')
        if most > COCO_CAP:
            for evaluator in cfg.val_evaluator, cfg.test_evaluator:
                evaluator.update(type='CrowdedCocoMetric', most=cap_for_image(most))
            inventory.note(f'An image has {most} objects, so mAP counts {cap_for_image(most)} detections, not 100.')

    def evaluator(self, inventory: Inventory, steps: Sequence[dict], val_index: Path) -> dict[str, object]:
        """COCO's AP, per class too."""
        metric = ['bbox', 'segm'] if any(step.get('with_mask') for step in steps) else ['bbox']
        return dict(type='CocoMetric', ann_file=str(val_index), metric=metric, classwise=True)

    def check_dataset_config(self, dataset: dict) -> None:
        """mmdet numbers classes in the order of the file, but names them in the order of the config."""
        from mmdet.datasets import CocoDataset

        for node in dicts_in(dataset):
            if type_name(node) != 'CocoDataset':
                continue
            path = Path(node.get('data_root') or '', node.get('ann_file') or '')
            if not path.is_file():
                if '://' in f'{node.get("data_root")}{node.get("ann_file")}' or node.get('backend_args'):
                    continue
                raise InputError(f'There is no annotation file at {path}. {REMEDY}')
            wanted = list((node.get('metainfo') or {}).get('classes') or CocoDataset.METAINFO['classes'])
            listed = [category['name'] for category in json.loads(path.read_bytes()).get('categories', [])]
            if [name for name in listed if name in wanted] != wanted:
                raise InputError(
                    f'The config has {len(wanted)} classes, {wanted[:_CLASSES_SHOWN]}, but {path} lists '
                    f'{len(listed)}, {listed[:_CLASSES_SHOWN]}. Their names and order must agree. {REMEDY}'
                )

    def summary(self, sample: BaseDataElement, meta: DatasetMeta, threshold: float) -> dict[str, object]:
        """Each object's class, score and box, and its mask in COCO's RLE."""
        from pycocotools import mask as rle

        found, objects = _confident(sample, threshold), []
        for index, (label, score, box) in enumerate(zip(found.labels, found.scores.tolist(), found.bboxes.tolist())):
            objects.append(dict(name=meta['classes'][label], score=score, box_xyxy=box))
            if 'masks' in found:
                mask = found.masks[index]
                mask = mask if isinstance(mask, dict) else rle.encode(np.asfortranarray(mask, np.uint8))
                objects[-1]['mask'] = dict(size=mask['size'], counts=mask['counts'].decode())
        return dict(objects=objects)

    def paint(
        self, pixels: np.ndarray, sample: BaseDataElement, colours: np.ndarray, threshold: float
    ) -> list[Caption]:
        """Tints each mask, and captions each box."""
        found, captions = _confident(sample, threshold), []
        for index in reversed(range(len(found))):  # the surest goes on top
            label = found.labels[index]
            if 'masks' in found:
                _tint_mask(pixels, found.masks[index], colours[label])
            captions.append(Caption(found.bboxes[index].tolist(), label, found.scores[index]))
        return captions

    def exportable(self, model: nn.Module) -> nn.Module:
        """A detector cannot be exported whole."""
        raise InputError('A whole detector needs RoIAlign and NMS from mmcv. Export its backbone with --backbone.')

    def blank_samples(self, size: tuple[int, int]) -> list[BaseDataElement]:
        """The heads need the image's size."""
        from mmdet.structures import DetDataSample

        return [DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1, 1)))]
