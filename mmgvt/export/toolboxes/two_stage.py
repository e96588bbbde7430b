"""Wraps a Faster, Mask or Cascade R-CNN so that torch records its layers, with placeholders between them."""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from ..trace import placeholder
from . import boxes as nodes
from .settings import refuse, require, require_type

_BOX_HEADS = ('BBoxHead', 'ConvFCBBoxHead', 'Shared2FCBBoxHead', 'Shared4Conv1FCBBoxHead')
_NMS_KEYS = ('type', 'iou_threshold', 'class_agnostic', 'split_thr')


def _stages(part: Any) -> list[Any]:
    return list(part) if isinstance(part, nn.ModuleList) else [part]


def require_two_stage(model: Any) -> None:
    """Refuses a detector other than Faster, Mask and Cascade R-CNN, and each setting that `boxes.py` does not obey."""
    if not (getattr(model, 'with_rpn', False) and getattr(model, 'with_roi_head', False)):
        remedy = 'Only Faster, Mask and Cascade R-CNN are exported whole. --backbone exports the backbone.'
        raise refuse('model.type', type(model).__name__, remedy)
    rpn, roi = model.rpn_head, model.roi_head
    require_type('model.rpn_head', rpn, ['RPNHead'])
    require_type('model.rpn_head.anchor_generator', rpn.prior_generator, ['AnchorGenerator'])
    require('model.rpn_head.loss_cls.use_sigmoid', rpn.use_sigmoid_cls, [True])
    _require_plain_coder('model.rpn_head.bbox_coder', rpn.bbox_coder)
    require_type('model.roi_head', roi, ['StandardRoIHead', 'CascadeRoIHead'])
    if roi.with_shared_head:
        raise refuse('model.roi_head.shared_head.type', type(roi.shared_head).__name__)
    for head in _stages(roi.bbox_head):
        require_type('model.roi_head.bbox_head', head, _BOX_HEADS)
        require('model.roi_head.bbox_head.with_reg', head.with_reg, [True])
        _require_plain_coder('model.roi_head.bbox_head.bbox_coder', head.bbox_coder)
        if head.custom_cls_channels:  # such a loss brings its own way to score
            raise refuse('model.roi_head.bbox_head.loss_cls.type', type(head.loss_cls).__name__)
    for name in ('bbox_roi_extractor', *['mask_roi_extractor'] * roi.with_mask):
        for extractor in _stages(getattr(roi, name)):
            require_type(f'model.roi_head.{name}', extractor, ['SingleRoIExtractor'])
            require_type(f'model.roi_head.{name}.roi_layer', extractor.roi_layers[0], ['RoIAlign'])
            require(f'model.roi_head.{name}.roi_layer.pool_mode', extractor.roi_layers[0].pool_mode, ['avg'])
    for head in _stages(roi.mask_head) if roi.with_mask else ():
        require_type('model.roi_head.mask_head', head, ['FCNMaskHead'])
        if roi.test_cfg.mask_thr_binary < 0:  # which asks for soft masks
            raise refuse('model.test_cfg.rcnn.mask_thr_binary', roi.test_cfg.mask_thr_binary)
    _require_plain_nms('model.test_cfg.rpn', rpn.test_cfg)
    _require_plain_nms('model.test_cfg.rcnn', roi.test_cfg)


def _require_plain_coder(name: str, coder: Any) -> None:
    require_type(name, coder, ['DeltaXYWHBBoxCoder'])
    require(f'{name}.clip_border', coder.clip_border, [True])
    require(f'{name}.add_ctr_clamp', coder.add_ctr_clamp, [False])


def _require_plain_nms(name: str, settings: Any) -> None:
    require(f'{name}.nms.type', settings.nms.get('type', 'nms'), ['nms'])
    for key in sorted(set(settings.nms) - set(_NMS_KEYS)):
        raise refuse(f'{name}.nms.{key}', settings.nms[key])
    if settings.max_per_img < 1:
        raise refuse(f'{name}.max_per_img', settings.max_per_img, 'An export needs a limit.')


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
