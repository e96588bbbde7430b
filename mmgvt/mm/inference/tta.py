"""Test-time augmentation for detectors, with masks, which mmdet's own refuses."""

from __future__ import annotations

import torch
from mmengine.model import BaseModel, BaseTTAModel
from mmengine.registry import MODELS
from mmengine.structures import BaseDataElement, InstanceData

_FLIPPED_AXES = {'horizontal': (2,), 'vertical': (1,), 'diagonal': (1, 2)}


def _unflipped(sample: BaseDataElement) -> InstanceData:
    """Returns a view's detections with its flip undone. mmdet undoes only the scaling."""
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
        for view in data['data_samples']:
            for sample in view:  # hide the flip, which Cascade's mask head would fail to undo
                sample.set_metainfo(dict(flipped_view=bool(sample.get('flip')), flip=False))
        return super().test_step(data)

    def merge_preds(self, data_samples_list: list) -> list:
        for samples in data_samples_list:
            views = [_unflipped(sample) for sample in samples]
            if len(views) > 1 and any(len(view) for view in views):
                samples[0].pred_instances = self.merge(views)
        return [samples[0] for samples in data_samples_list]

    def merge(self, views: list[InstanceData]) -> InstanceData:
        """Merges the detections of one image's views."""
        from mmcv.ops import batched_nms, bbox_overlaps

        boxes, scores, labels = (torch.cat([view[key] for view in views]) for key in ('bboxes', 'scores', 'labels'))
        view_index = torch.cat([torch.full_like(view.labels, index) for index, view in enumerate(views)])
        _, kept = batched_nms(boxes, scores, labels, dict(type='nms', iou_threshold=self.iou_threshold))
        overlap = bbox_overlaps(boxes, boxes[kept]).nan_to_num(0).masked_fill(labels[:, None] != labels[kept], -1)
        cluster = overlap.argmax(1)
        cluster[kept] = torch.arange(len(kept), device=cluster.device)
        weights = scores.new_zeros(len(kept), len(scores))
        for index in range(len(views)):
            candidates = torch.nn.functional.one_hot(cluster, len(kept)).T * (scores * (view_index == index))
            best = candidates.max(1, keepdim=True)
            weights.scatter_add_(1, best.indices, best.values)
        total, order = weights.sum(1).sort(descending=True, stable=True)
        total, order = total[: self.max_per_img], order[: self.max_per_img]
        shares = weights[order] / total[:, None]
        voted = (shares[..., None] * boxes).sum(1)  # autocast would round a matrix product to half precision
        merged = InstanceData(bboxes=voted, scores=total / len(views), labels=labels[kept[order]])
        if 'masks' in views[0]:
            masks = [mask for view in views for mask in view.masks]
            votes = ([row[voter] * masks[voter] for voter in row.nonzero()[:, 0].tolist()] for row in shares)
            merged.masks = torch.stack([torch.stack(vote).sum(0) >= 0.5 for vote in votes])
        return merged
