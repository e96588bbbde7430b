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
from .base import ToolboxFitter, metainfo_of, set_test_pipeline, steps_of
from .max_dets import max_dets_for_image, raise_max_dets
from .tiles import fit_tiles

_MASK_PARTS = ('mask_head', 'mask_roi_extractor')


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
    task, metric_types = DETECTION, ('CocoMetric', coco_metric.NAME)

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

    def metric(self, cfg: Config, index: DatasetIndex, ann_file: Path, given: dict) -> dict[str, object]:
        """Returns mmdet's metric, which `with_defaults` substitutes."""
        possible = ['bbox', 'segm'] if any(step.get('with_mask') for step in steps_of(cfg)) else ['bbox']
        kinds = [kind for kind in possible if kind in given.get('metric', ())] or possible
        classwise = 'iou_thrs' not in given  # mmdet's table of classes needs the usual thresholds
        return {'classwise': classwise, **given, 'type': 'CocoMetric', 'ann_file': str(ann_file), 'metric': kinds}

    def fit(self, cfg: Config, index: DatasetIndex[AnnotatedImage], ann_files: Mapping[str, Path]) -> None:
        if any('Panoptic' in type_name(step) for step in steps_of(cfg)):
            raise InputError('--data reads objects, and this config is for panoptic labels. Take an instance config.')
        super().fit(cfg, index, ann_files)

    def adapt(self, cfg: Config, index: DatasetIndex[AnnotatedImage], tiles: bool) -> None:
        """Removes the mask head if there are only boxes, tiles for small objects, and allows for crowded images."""
        super().adapt(cfg, index, tiles)
        roi_head = cfg.model.get('roi_head') or {}
        if not index.has_masks and roi_head.get('mask_head'):
            roi_head.update(dict.fromkeys(_MASK_PARTS))
            index.note('The objects have no masks, so the model is built without its mask head.')
        elif index.has_masks and roi_head.get('mask_head', True) is None:
            index.note("The objects have masks, but the config's mask_head is None, so only boxes are learned.")
        empty = sum(not record.instances for record in index.splits[TRAIN])
        if empty and (inner_dataset(cfg.train_dataloader.dataset).get('filter_cfg') or {}).get('filter_empty_gt'):
            index.note(f"The config's filter_cfg leaves out {empty} training images that have no objects.")
        max_objects = self._adapt_scoring(cfg, index)
        seen = fit_tiles(cfg, index, tiles, max_objects)
        if raised := raise_max_dets(cfg.model, seen):
            limits = ' and '.join(f'{number} {what}' for what, number in raised.items())
            index.note(f'The model sees up to {seen} objects at once, so it may now make {limits}.')
        set_test_pipeline(cfg)

    def adapt_for_testing(self, cfg: Config, index: DatasetIndex[AnnotatedImage]) -> None:
        super().adapt_for_testing(cfg, index)
        self._adapt_scoring(cfg, index)

    def _adapt_scoring(self, cfg: Config, index: DatasetIndex[AnnotatedImage]) -> int:
        """Reads and scores masks only if there are any, and counts enough detections. Returns the most in an image."""
        max_objects = max(len(record.instances) for split in SPLITS for record in index.splits[split])
        for step in steps_of(cfg):
            if step.get('with_mask') and not index.has_masks:
                step['with_mask'] = False
        is_crowded = max_objects > coco_metric.COCO_MAX_DETS
        counts_more = is_crowded and (cfg.get('substitutions') or {}).get('coco_metric', True)
        for metric in dicts_in([cfg.get('val_evaluator'), cfg.get('test_evaluator')]):
            if type_name(metric) in self.metric_types and not index.has_masks:
                metric['metric'] = ['bbox']
            if type_name(metric) in self.metric_types and counts_more and 'iou_thrs' not in metric:
                metric['max_dets'] = max(metric.get('max_dets', 0), max_dets_for_image(max_objects))
        if counts_more:
            index.note(
                f'An image has {max_objects} objects, so mAP counts {max_dets_for_image(max_objects)} detections.'
            )
        return max_objects
