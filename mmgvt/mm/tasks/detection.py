"""Detection and instance segmentation, by mmdet."""

from __future__ import annotations

import json
from itertools import count
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import torch
from mmengine.config import Config
from mmengine.structures import BaseDataElement
from torch import Tensor

from ...data import DatasetIndex
from ...data.formats.base import DETECTION
from ...data.index import SPLITS
from ...data.io.names import TRAIN
from ...data.records import AnnotatedImage, RunLengths
from ...errors import InputError
from ...results import DetectionResult, Result
from ...viz.report.accumulators import Matches
from ...viz.report.page import Score
from .. import coco_metric
from ..config.max_dets import cap_for_image, raise_caps
from ..config.tiles import fit_tiles
from ..config_nodes import dicts_in, type_name
from .toolbox import REMEDY, DatasetMeta, ToolboxTask, coloured_classes

_CLASSES_SHOWN = 8
_COCOS_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
_MASK_PARTS = ('mask_head', 'mask_roi_extractor')


def _own_or_counted(ids: Sequence[object], kinds: tuple[type, ...]) -> Sequence[Any]:
    """The user's ids, if they are distinct and all of one of `kinds`. Or else 1, 2, ..."""
    is_usable = len(set(ids)) == len(ids) and any(all(type(each) is kind for each in ids) for kind in kinds)
    return ids if is_usable else range(1, len(ids) + 1)


def _category_ids(dataset_index: DatasetIndex, split: str) -> Sequence[int]:
    """Those of the split's own file. A class that the file does not list comes after them."""
    own = dataset_index.category_ids.get(split) or dataset_index.category_ids.get(TRAIN, {})
    spare = count(1 + max((each for each in own.values() if isinstance(each, int)), default=0))
    return _own_or_counted(
        [next(spare) if own.get(name) is None else own[name] for name in dataset_index.classes], (int,)
    )


def _result(image: Path | np.ndarray, sample: BaseDataElement, meta: DatasetMeta, *objects: Any) -> DetectionResult:
    from mmdet.datasets import CocoDataset

    classes = meta['classes']
    usual = _COCOS_IDS if tuple(classes) == CocoDataset.METAINFO['classes'] else range(1, len(classes) + 1)
    height, width = sample.ori_shape[:2]
    boxes, scores, class_ids, masks = objects
    return DetectionResult(
        image, width, height, classes, boxes, scores, class_ids, masks, meta.get('category_ids', usual)
    )


def _encoded(mask: Tensor | dict) -> RunLengths:
    """A detector with tiles gives its masks in RLE already."""
    from pycocotools import mask as rle

    encoded = mask if isinstance(mask, dict) else rle.encode(np.asfortranarray(mask.cpu().numpy(), np.uint8))
    counts = encoded['counts']
    return RunLengths(size=list(encoded['size']), counts=counts if isinstance(counts, str) else counts.decode())


def _with_sides(rows: Sequence[Sequence[float]]) -> np.ndarray:
    """(N, 6), with each row's first four turned from two corners to x, y, width and height."""
    array = np.array(rows, np.float64).reshape(-1, 6)
    array[:, 2:4] -= array[:, :2]
    return array


class Detection(ToolboxTask):
    """A box, and perhaps a mask, for each object."""

    name, scope = DETECTION, 'mmdet'
    scores = (
        Score('coco/bbox_mAP', 'box AP', 100),
        Score('coco/segm_mAP', 'mask AP', 100),
        Score('coco/bbox_mAP_50', 'box AP50', 100),
        Score('coco/segm_mAP_50', 'mask AP50', 100),
        Score('pascal_voc/mAP', 'VOC mAP', 100),
    )
    cost_size = (800, 1280)
    tta_model = 'MaskTTAModel'
    tta_meta_keys = ('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'flip', 'flip_direction')
    results_dump = 'DumpDetResults'

    def split_index(self, dataset_index: DatasetIndex[AnnotatedImage], split: str) -> dict:
        """A COCO file that mmdet and pycocotools read without surprises, with the user's own ids if there are any."""
        images: list[dict] = []
        annotations: list[dict] = []
        records, category_ids = dataset_index.splits[split], _category_ids(dataset_index, split)
        for image_id, record in zip(_own_or_counted([record.own_id for record in records], (int, str)), records):
            width, height = record.size
            images.append(dict(id=image_id, file_name=dataset_index.relative(record.image), width=width, height=height))
            for instance in record.instances:
                ids = dict(id=len(annotations) + 1, image_id=image_id, category_id=category_ids[instance.label])
                shape = dict(bbox=list(instance.box), area=instance.area, iscrowd=int(instance.crowd))
                outline = list(map(list, instance.mask)) if isinstance(instance.mask, list) else instance.mask
                mask = {} if outline is None else dict(segmentation=outline)
                annotations.append({**ids, **shape, **mask})
        categories = [dict(id=number, name=name) for number, name in zip(category_ids, dataset_index.classes)]
        return dict(info={}, images=images, annotations=annotations, categories=categories)

    def dataset_settings(self, dataset_index: DatasetIndex) -> dict[str, object]:
        """mmdet's own dataset."""
        return dict(type='CocoDataset', metainfo=coloured_classes(dataset_index), data_prefix=dict(img=''))

    def fit_labels(self, cfg: Config, dataset_index: DatasetIndex, steps: Sequence[dict]) -> None:
        """Data without masks trains boxes alone."""
        if any('Panoptic' in type_name(step) for step in steps):
            raise InputError('--data reads objects, and this config is for panoptic labels. Take an instance config.')
        if not dataset_index.has_masks and cfg.model.get('roi_head', {}).get('mask_head'):
            cfg.model.roi_head.update(dict.fromkeys(_MASK_PARTS))
            dataset_index.note('The objects have no masks, so the model is built without its mask head.')
        masks = any(step.get('with_mask') for step in steps) and dataset_index.has_masks
        for step in steps:
            if 'with_mask' in step:
                step['with_mask'] = masks

    def fit_to_sizes(self, cfg: Config, dataset_index: DatasetIndex[AnnotatedImage], tiles: bool) -> None:
        """Tiles for objects that resizing would lose, and caps that allow for the most crowded image."""
        most = max(len(record.instances) for split in SPLITS for record in dataset_index.splits[split])
        seen = fit_tiles(cfg, dataset_index, tiles, most)
        if raised := raise_caps(cfg.model, seen):
            caps = ' and '.join(f'{count} {what}' for what, count in raised.items())
            dataset_index.note(f'The model sees up to {seen} objects at once, so it may now make {caps}.')
        if most > coco_metric.COCO_CAP:
            cfg.val_evaluator.most = cfg.test_evaluator.most = cap_for_image(most)
            dataset_index.note(f'An image has {most} objects, so mAP counts {cap_for_image(most)} detections, not 100.')
        self.note_test_pipeline(cfg)

    def fit_for_testing(self, cfg: Config, dataset_index: DatasetIndex[AnnotatedImage], index: Path) -> None:
        """The model keeps its mask head, and the metric counts at least as many detections as it did."""
        roi_head, cap = cfg.model.get('roi_head', {}), max(node.get('most', 0) for node in dicts_in(cfg.test_evaluator))
        masking = {part: roi_head[part] for part in _MASK_PARTS if part in roi_head}
        super().fit_for_testing(cfg, dataset_index, index)
        roi_head.update(masking)
        most = max(len(record.instances) for record in dataset_index.splits[TRAIN])
        if cap or most > coco_metric.COCO_CAP:
            cfg.test_evaluator.most = max(cap, cap_for_image(most))

    def evaluator(self, dataset_index: DatasetIndex, steps: Sequence[dict], val_index: Path) -> dict[str, object]:
        """COCO's AP, per class too."""
        metric = ['bbox', 'segm'] if any(step.get('with_mask') for step in steps) else ['bbox']
        return dict(type=coco_metric.NAME, ann_file=str(val_index), metric=metric, classwise=True)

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

    def result(self, image: Path | np.ndarray, sample: BaseDataElement, meta: DatasetMeta, threshold: float) -> Result:
        """The objects, the surest first."""
        found = sample.pred_instances
        scores, order = found.scores.float().cpu().sort(descending=True, stable=True)
        kept = order[scores >= threshold].tolist()
        masks = [_encoded(found.masks[index]) for index in kept] if 'masks' in found else None
        boxes, labels = found.bboxes.float().cpu().numpy()[kept], found.labels.cpu().numpy()[kept]
        return _result(image, sample, meta, boxes, scores[: len(kept)].numpy(), labels, masks)

    def new_tally(self) -> Matches:
        """Of boxes."""
        return Matches()

    def judge(self, tally: Matches, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> float | None:
        """By the F1 of its boxes."""
        if 'pred_instances' not in sample or 'instances' not in record:
            return None
        found = sample.pred_instances
        columns = (values.cpu().double() for values in (found.bboxes, found.labels, found.scores))
        objects = [[*each['bbox'], each['bbox_label'], each.get('ignore_flag', 0)] for each in record['instances']]
        return tally.add(_with_sides(torch.column_stack(list(columns)).tolist()), _with_sides(objects))

    def labelled(self, image: Path, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> Result:
        """Without the crowds."""
        objects = [each for each in record['instances'] if not each.get('ignore_flag')]
        boxes, labels = (np.array([each[key] for each in objects]) for key in ('bbox', 'bbox_label'))
        masks = [each.get('mask') or None for each in objects]
        return _result(image, sample, meta, boxes.reshape(-1, 4), np.full(len(objects), np.nan), labels, masks)

    def blank_samples(self, size: tuple[int, int]) -> list[BaseDataElement]:
        """The heads need the image's size."""
        from mmdet.structures import DetDataSample

        return [DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1, 1)))]
