"""Fitting a detector's config to a dataset index."""

from __future__ import annotations

from itertools import count
from pathlib import Path
from typing import Any, Mapping, Sequence

from mmengine.config import Config

from ....data import DatasetIndex
from ....data.formats.base import DETECTION
from ....data.index import SPLITS
from ....data.io.names import TRAIN
from ....data.records import AnnotatedImage
from ....errors import InputError
from ... import coco_metric
from ...config_nodes import dicts_in, inner_dataset, type_name
from .base import ToolboxFitter, metainfo_of, set_test_pipeline
from .max_dets import max_dets_for_image, raise_max_dets
from .tiles import fit_tiles

_MASK_PARTS = ('mask_head', 'mask_roi_extractor')
_KEPT_METRIC_KEYS = {'classwise', 'iou_thrs', 'metric_items', 'proposal_nums', 'prefix', 'use_mp_eval'}


def _usable_ids(ids: Sequence[object], kinds: tuple[type, ...]) -> Sequence[Any]:
    """Returns the user's ids if they are distinct and all of one of the types `kinds`, or else 1, 2, ..."""
    is_usable = len(set(ids)) == len(ids) and any(all(type(each) is kind for each in ids) for kind in kinds)
    return ids if is_usable else range(1, len(ids) + 1)


def _category_ids(index: DatasetIndex, split: str) -> Sequence[int]:
    """Returns each class's id in the split's own file. A class that the file lacks gets the next free id."""
    given = index.category_ids.get(split) or index.category_ids.get(TRAIN, {})
    spare = count(1 + max((each for each in given.values() if isinstance(each, int)), default=0))
    return _usable_ids([next(spare) if given.get(name) is None else given[name] for name in index.classes], (int,))


class DetectionFitter(ToolboxFitter):
    task = DETECTION

    def annotations(self, index: DatasetIndex[AnnotatedImage], split: str) -> dict:
        """Returns a COCO file's content, with the user's image and category ids if they are usable."""
        images: list[dict] = []
        annotations: list[dict] = []
        records, category_ids = index.splits[split], _category_ids(index, split)
        for image_id, record in zip(_usable_ids([record.coco_id for record in records], (int, str)), records):
            width, height = record.size
            images.append(dict(id=image_id, file_name=index.relative(record.image), width=width, height=height))
            for instance in record.instances:
                ids = dict(id=len(annotations) + 1, image_id=image_id, category_id=category_ids[instance.label])
                shape = dict(bbox=list(instance.box), area=instance.area, iscrowd=int(instance.crowd))
                outline = list(map(list, instance.mask)) if isinstance(instance.mask, list) else instance.mask
                mask = {} if outline is None else dict(segmentation=outline)
                annotations.append({**ids, **shape, **mask})
        categories = [dict(id=number, name=name) for number, name in zip(category_ids, index.classes)]
        return dict(info={}, images=images, annotations=annotations, categories=categories)

    def dataset_settings(self, index: DatasetIndex) -> dict[str, object]:
        return dict(type='CocoDataset', metainfo=metainfo_of(index), data_prefix=dict(img=''))

    def metric(self, index: DatasetIndex, steps: Sequence[dict], ann_file: Path, given: dict) -> dict[str, object]:
        kinds = ['bbox', 'segm'] if any(step.get('with_mask') for step in steps) else ['bbox']
        kept = {key: given[key] for key in given.keys() & _KEPT_METRIC_KEYS if type_name(given).endswith('CocoMetric')}
        return {'type': coco_metric.NAME, 'classwise': True, **kept, 'ann_file': str(ann_file), 'metric': kinds}

    def fit_labels(self, cfg: Config, index: DatasetIndex, steps: Sequence[dict]) -> None:
        """Removes the mask head if the data has only boxes."""
        if any('Panoptic' in type_name(step) for step in steps):
            raise InputError('--data reads objects, and this config is for panoptic labels. Use an instance config.')
        roi_head = cfg.model.get('roi_head') or {}
        if not index.has_masks and roi_head.get('mask_head'):
            roi_head.update(dict.fromkeys(_MASK_PARTS))
            index.note('The objects have no masks, so the model is built without its mask head.')
        elif index.has_masks and roi_head.get('mask_head', True) is None:
            index.note("The objects have masks, but the config's mask_head is None, so only boxes are learned.")
        with_mask = any(step.get('with_mask') for step in steps) and index.has_masks
        for step in steps:
            if 'with_mask' in step:
                step['with_mask'] = with_mask

    def fit(self, cfg: Config, index: DatasetIndex[AnnotatedImage], ann_files: Mapping[str, Path], tiles: bool) -> None:
        """Also turns on tiles for small objects, and raises the limits on detections for crowded images."""
        super().fit(cfg, index, ann_files, tiles)
        empty = sum(not record.instances for record in index.splits[TRAIN])
        if empty and (inner_dataset(cfg.train_dataloader.dataset).get('filter_cfg') or {}).get('filter_empty_gt'):
            index.note(f"The config's filter_cfg leaves out {empty} training images that have no objects.")
        max_objects = max(len(record.instances) for split in SPLITS for record in index.splits[split])
        objects_at_once = fit_tiles(cfg, index, tiles, max_objects)
        if raised := raise_max_dets(cfg.model, objects_at_once):
            limits = ' and '.join(f'{number} {what}' for what, number in raised.items())
            index.note(f'The model sees up to {objects_at_once} objects at once, so it may now make {limits}.')
        if max_objects > coco_metric.COCO_MAX_DETS:
            max_dets = cfg.val_evaluator.max_dets = cfg.test_evaluator.max_dets = max_dets_for_image(max_objects)
            index.note(f'An image has {max_objects} objects, so mAP counts {max_dets} detections, not 100.')
        set_test_pipeline(cfg)

    def fit_for_testing(self, cfg: Config, index: DatasetIndex[AnnotatedImage], ann_file: Path) -> None:
        """The model keeps its mask head and its tiles, and the metric counts at least as many detections as it did."""
        max_dets = max(node.get('max_dets', 0) for node in dicts_in(cfg.test_evaluator))
        roi_head = cfg.model.get('roi_head') or {}
        mask_parts = {part: roi_head[part] for part in _MASK_PARTS if part in roi_head}
        super().fit(cfg, index, dict.fromkeys(SPLITS, ann_file), tiles=False)
        roi_head.update(mask_parts)
        max_objects = max(len(record.instances) for record in index.splits[TRAIN])
        if max_dets or max_objects > coco_metric.COCO_MAX_DETS:
            cfg.test_evaluator.max_dets = max(max_dets, max_dets_for_image(max_objects))
