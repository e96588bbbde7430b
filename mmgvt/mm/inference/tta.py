"""Test-time augmentation for detectors, with masks, which mmdet's own refuses."""

from __future__ import annotations

import copy

import torch
from mmengine.config import Config
from mmengine.model import BaseModel, BaseTTAModel
from mmengine.registry import MODELS
from mmengine.structures import BaseDataElement, InstanceData

from ...errors import InputError
from ..config_nodes import dicts_in, loads_labels, pipeline_of, type_name
from ..tasks import toolbox_task_of

_FLIPPED_AXES = {'horizontal': (2,), 'vertical': (1,), 'diagonal': (1, 2)}


def _unflipped(sample: BaseDataElement) -> InstanceData:
    """mmdet scales a view's predictions back to the original image, but leaves them flipped."""
    from mmdet.structures.bbox import bbox_flip

    found = sample.pred_instances
    if sample.flipped_view:
        found.bboxes = bbox_flip(found.bboxes, sample.ori_shape, sample.flip_direction)
        if 'masks' in found:
            found.masks = found.masks.flip(_FLIPPED_AXES[sample.flip_direction])
    return found


@MODELS.register_module()
class MaskTTAModel(BaseTTAModel):
    """NMS over all views picks the objects. Each view's best match then votes, by score, on the box and the mask.

    An object's score is the mean over the views, so what only one view sees ranks low.
    """

    def __init__(
        self, module: BaseModel | dict, iou_threshold: float = 0.5, max_per_img: int = 100, **options: object
    ) -> None:
        super().__init__(module, **options)
        self.iou_threshold, self.max_per_img = iou_threshold, max_per_img

    def test_step(self, data: dict) -> list:
        """Runs every view, and merges them."""
        for view in data['data_samples']:
            for sample in view:  # told of a flip, Cascade's mask head would try to undo it, and fail
                sample.set_metainfo(dict(flipped_view=bool(sample.get('flip')), flip=False))
        return super().test_step(data)

    def merge_preds(self, data_samples_list: list) -> list:
        """From each image's samples, one for each view, to one sample."""
        for samples in data_samples_list:
            views = [_unflipped(sample) for sample in samples]
            if len(views) > 1 and any(len(view) for view in views):
                samples[0].pred_instances = self.merge(views)
        return [samples[0] for samples in data_samples_list]

    def merge(self, views: list[InstanceData]) -> InstanceData:
        """One image's detections, from those of its views."""
        from mmcv.ops import batched_nms, bbox_overlaps

        boxes, scores, labels = (torch.cat([view[key] for view in views]) for key in ('bboxes', 'scores', 'labels'))
        source = torch.cat([torch.full_like(view.labels, index) for index, view in enumerate(views)])
        _, leaders = batched_nms(boxes, scores, labels, dict(type='nms', iou_threshold=self.iou_threshold))
        overlap = bbox_overlaps(boxes, boxes[leaders]).nan_to_num(0).masked_fill(labels[:, None] != labels[leaders], -1)
        owner = overlap.argmax(1)
        owner[leaders] = torch.arange(len(leaders), device=owner.device)
        weights = scores.new_zeros(len(leaders), len(scores))
        for index in range(len(views)):
            candidates = torch.nn.functional.one_hot(owner, len(leaders)).T * (scores * (source == index))
            best = candidates.max(1, keepdim=True)
            weights.scatter_add_(1, best.indices, best.values)
        total, order = weights.sum(1).sort(descending=True, stable=True)
        total, order = total[: self.max_per_img], order[: self.max_per_img]
        shares = weights[order] / total[:, None]
        voted = (shares[..., None] * boxes).sum(1)  # autocast would round a matrix product to half precision
        merged = InstanceData(bboxes=voted, scores=total / len(views), labels=labels[leaders[order]])
        if 'masks' in views[0]:
            masks = [mask for view in views for mask in view.masks]
            votes = ([row[voter] * masks[voter] for voter in row.nonzero()[:, 0].tolist()] for row in shares)
            merged.masks = torch.stack([torch.stack(vote).sum(0) >= 0.5 for vote in votes])
        return merged


def enable_tta(cfg: Config) -> None:
    """Wraps the model and swaps the test pipeline. A config without `tta_pipeline` is tested with a flip."""
    task = toolbox_task_of(cfg)
    if type_name(cfg.model) == 'TiledDetector':
        raise InputError('--tta does not work with a detector that predicts in tiles')
    pipeline = cfg.get('tta_pipeline') or _flip_pipeline(pipeline_of(cfg.test_dataloader), task.tta_meta_keys)
    wrapper = cfg.get('tta_model')
    if not wrapper or type_name(wrapper) == 'DetTTAModel':  # which refuses masks
        wrapper = dict(type=task.tta_model)
    if cfg.get('data_preprocessor'):  # the runner would give it to the wrapper
        cfg.model.setdefault('data_preprocessor', cfg.pop('data_preprocessor'))
    cfg.model = dict(wrapper, module=cfg.model)
    for node in dicts_in(cfg.test_dataloader.dataset):
        if 'pipeline' in node:
            node['pipeline'] = pipeline
    cfg.test_dataloader.pop('collate_fn', None)
    # They would not find their keys in the wrapper. A checkpoint's `state_dict` holds the averaged weights already.
    cfg.custom_hooks = [hook for hook in cfg.get('custom_hooks') or () if not type_name(hook).endswith('EMAHook')]


def _flip_pipeline(plain: list, meta_keys: tuple[str, ...] | None) -> list:
    *steps, pack = copy.deepcopy(list(plain))
    if any(type_name(step) == 'Pad' for step in steps):
        raise InputError('The test pipeline pads, so a flip cannot be undone: give the config a tta_pipeline')
    if meta_keys:
        pack['meta_keys'] = meta_keys
    truth = [step for step in steps if loads_labels(step)]
    flips = [dict(type='RandomFlip', prob=prob) for prob in (0.0, 1.0)]
    views = dict(type='TestTimeAug', transforms=[flips, *([step] for step in (*truth, pack))])
    return [*(step for step in steps if step not in truth), views]
