"""A Faster, Mask or Cascade R-CNN whose layers torch records, with placeholders for all that lies between them."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn

from ...errors import InputError
from ..graph import Graph, Value
from ..trace import placeholder
from . import boxes as nodes

_KNOWN = {
    'rpn_head': ('RPNHead',),
    'rpn_head.prior_generator': ('AnchorGenerator',),
    'rpn_head.bbox_coder': ('DeltaXYWHBBoxCoder',),
    'roi_head': ('StandardRoIHead', 'CascadeRoIHead'),
}
_ONLY_THE_BACKBONE = 'Only Faster, Mask and Cascade R-CNN are exported whole, and {}. --backbone exports the backbone.'


def _stages(part: Any) -> list[Any]:
    return list(part) if isinstance(part, nn.ModuleList) else [part]


def require_two_stages(model: Any) -> None:
    """Refuses a detector of another kind. Any subtler difference shows when the graph is compared with it."""
    for name, kinds in _KNOWN.items():
        part = model
        for attribute in name.split('.'):
            part = getattr(part, attribute, None)
        if type(part).__name__ not in kinds:
            raise InputError(_ONLY_THE_BACKBONE.format(f'this model has no {" or ".join(kinds)} as its {name}'))
    if {model.test_cfg.rpn.nms.get('type', 'nms'), model.test_cfg.rcnn.nms.get('type', 'nms')} != {'nms'}:
        raise InputError(_ONLY_THE_BACKBONE.format('only with plain NMS'))


class TwoStage(nn.Module):
    """From a padded image, its `frame`, the box of the original image and a score threshold, to the detections."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.outputs = ['boxes', 'scores', 'labels', *['masks'] * model.roi_head.with_mask]

    def _features(self, extractor: Any, boxes: Tensor, maps: Sequence[Tensor]) -> Tensor:
        def write(graph: Graph, boxes: Value, *maps: Value) -> list[Value]:
            return [nodes.aligned_features(graph, extractor, boxes, maps)]

        shape = boxes.shape[0], extractor.out_channels, *extractor.roi_layers[0].output_size
        return placeholder(write, [boxes, *maps[: extractor.num_inputs]], [shape])[0]

    def _proposals(self, maps: Sequence[Tensor], frame: Tensor) -> Sequence[Tensor]:
        head = self.model.rpn_head

        def write(graph: Graph, frame: Value, *outputs: Value) -> Sequence[Value]:
            return nodes.proposals(graph, head, frame, outputs)

        (logits, deltas), count = head(maps), head.test_cfg.max_per_img
        return placeholder(write, [frame, *logits, *deltas], [(count, 4), (count,)])

    def _refined(self, head: Any, *inputs: Tensor) -> Tensor:
        return placeholder(lambda graph, *values: [nodes.refined(graph, head, *values)], inputs, [inputs[0].shape])[0]

    def _detections(self, maps: Sequence[Tensor], frame: Tensor, threshold: Tensor) -> Sequence[Tensor]:
        roi_head, cfg = self.model.roi_head, self.model.roi_head.test_cfg
        heads, (boxes, is_real) = _stages(roi_head.bbox_head), self._proposals(maps, frame)
        logits = []
        for head, extractor in zip(heads, _stages(roi_head.bbox_roi_extractor)):
            own, deltas = head(self._features(extractor, boxes, maps))
            logits.append(own)
            if head is not heads[-1]:
                boxes = self._refined(head, boxes, own, deltas, frame)
        scores = torch.stack(logits).mean(0).softmax(1) * is_real[:, None]

        def write(graph: Graph, *values: Value) -> Sequence[Value]:
            return nodes.detections(graph, heads[-1], cfg, *values)

        shapes = [(cfg.max_per_img, 4), (cfg.max_per_img,), (cfg.max_per_img,)]  # at most
        return placeholder(write, [boxes, scores, deltas, frame, threshold], shapes)

    def forward(self, images: Tensor, frame: Tensor, original: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        """The tensors named by `outputs`."""
        roi_head, maps = self.model.roi_head, self.model.extract_feat(images)
        boxes, scores, labels = self._detections(maps, frame, threshold)
        in_the_original = boxes * (original / frame)
        if not roi_head.with_mask:
            return in_the_original, scores, labels
        # With one box more, the mask head never gets an empty batch. Pasting leaves it out.
        (with_a_spare,) = placeholder(lambda graph, x: [graph.Pad(x, [0, 0, 1, 0])], [boxes], [boxes.shape])
        stages = zip(_stages(roi_head.mask_head), _stages(roi_head.mask_roi_extractor))
        masks = [head(self._features(extractor, with_a_spare, maps)).sigmoid() for head, extractor in stages]

        def paste(graph: Graph, *values: Value) -> list[Value]:
            return [nodes.pasted(graph, roi_head.test_cfg, *values)]

        inputs = [sum(masks[1:], masks[0]) / len(masks), in_the_original, labels, original]
        return in_the_original, scores, labels, placeholder(paste, inputs, [(boxes.shape[0], 1, 1)])[0]
