"""Wraps a Faster, Mask or Cascade R-CNN so that torch records its layers, with placeholders between them."""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from ...errors import InputError
from ..trace import placeholder
from . import boxes as nodes

_SUPPORTED_TYPES = {
    'rpn_head': ('RPNHead',),
    'rpn_head.prior_generator': ('AnchorGenerator',),
    'rpn_head.bbox_coder': ('DeltaXYWHBBoxCoder',),
    'roi_head': ('StandardRoIHead', 'CascadeRoIHead'),
}
_UNSUPPORTED = 'Only Faster, Mask and Cascade R-CNN are exported whole, and {}. --backbone exports the backbone.'


def _stages(part: Any) -> list[Any]:
    return list(part) if isinstance(part, nn.ModuleList) else [part]


def require_two_stage(model: Any) -> None:
    """Refuses a detector of another kind. Any subtler difference shows when the graph is compared with it."""
    for name, kinds in _SUPPORTED_TYPES.items():
        part = model
        for attribute in name.split('.'):
            part = getattr(part, attribute, None)
        if type(part).__name__ not in kinds:
            raise InputError(_UNSUPPORTED.format(f'this model has no {" or ".join(kinds)} as its {name}'))
    if {model.test_cfg.rpn.nms.get('type', 'nms'), model.test_cfg.rcnn.nms.get('type', 'nms')} != {'nms'}:
        raise InputError(_UNSUPPORTED.format('only with plain NMS'))


class TwoStage(nn.Module):
    """Maps a padded image, the boxes of the resized and the original image, and a score threshold to `outputs`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.outputs = ['boxes', 'scores', 'labels', *['masks'] * model.roi_head.with_mask]

    def _roi_features(self, extractor: Any, boxes: Tensor, maps: Sequence[Tensor]) -> Tensor:
        shape = boxes.shape[0], extractor.out_channels, *extractor.roi_layers[0].output_size
        return placeholder(partial(nodes.roi_align, extractor), [boxes, *maps[: extractor.num_inputs]], [shape])[0]

    def _proposals(self, maps: Sequence[Tensor], frame: Tensor) -> Sequence[Tensor]:
        head = self.model.rpn_head
        (logits, deltas), count = head(maps), head.test_cfg.max_per_img
        return placeholder(partial(nodes.proposals, head), [frame, *logits, *deltas], [(count, 4), (count,)])

    def _detections(self, maps: Sequence[Tensor], frame: Tensor, threshold: Tensor) -> Sequence[Tensor]:
        roi_head, cfg = self.model.roi_head, self.model.roi_head.test_cfg
        heads, (boxes, is_real) = _stages(roi_head.bbox_head), self._proposals(maps, frame)
        logits = []
        for head, extractor in zip(heads, _stages(roi_head.bbox_roi_extractor)):
            stage_logits, deltas = head(self._roi_features(extractor, boxes, maps))
            logits.append(stage_logits)
            if head is not heads[-1]:
                inputs = boxes, stage_logits, deltas, frame
                (boxes,) = placeholder(partial(nodes.refine_boxes, head), inputs, [boxes.shape])
        scores = torch.stack(logits).mean(0).softmax(1) * is_real[:, None]
        shapes = [(cfg.max_per_img, 4), (cfg.max_per_img,), (cfg.max_per_img,)]  # at most
        return placeholder(partial(nodes.detections, heads[-1], cfg), [boxes, scores, deltas, frame, threshold], shapes)

    def forward(self, images: Tensor, frame: Tensor, original: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        roi_head, maps = self.model.roi_head, self.model.extract_feat(images)
        boxes, scores, labels = self._detections(maps, frame, threshold)
        rescaled = boxes * (original / frame)
        if not roi_head.with_mask:
            return rescaled, scores, labels
        # With one box more, the mask head never gets an empty batch. Pasting leaves it out.
        (padded,) = placeholder(lambda graph, x: [graph.Pad(x, [0, 0, 1, 0])], [boxes], [boxes.shape])
        stages = zip(_stages(roi_head.mask_head), _stages(roi_head.mask_roi_extractor))
        masks = [head(self._roi_features(extractor, padded, maps)).sigmoid() for head, extractor in stages]
        paste = partial(nodes.paste_masks, roi_head.test_cfg)
        inputs = [sum(masks[1:], masks[0]) / len(masks), rescaled, labels, original]
        return rescaled, scores, labels, placeholder(paste, inputs, [(boxes.shape[0], 1, 1)])[0]
