"""Writes what a two-stage detector does between its layers as ONNX nodes, with the settings of mmdet's modules.

Boxes are (N, 4): left, top, right, bottom. `frame` is the box (width, height, width, height) of the resized image.
With its leading settings bound, a function that returns several values, or a list, is the `write` of a placeholder.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from ..graph import Graph, Operand, Value

_MAX_LOG_SCALE = -math.log(16 / 1000)  # of a box's side in one step, in mmdet
_MASKS_AT_ONCE = 10  # each takes an image of floats while it is pasted
_SPLIT_THRESHOLD = 10000  # mmcv's default
_DROPPED_SCORE = -1.0  # a score under every threshold


def _corners(boxes: Value) -> tuple[Value, Value]:
    return boxes.part(0, 2, -1), boxes.part(2, 4, -1)


def decode_boxes(graph: Graph, coder: Any, boxes: Value, deltas: Value, frame: Value) -> Value:
    """Moves and scales each box by its deltas."""
    (low, high), (move, growth) = _corners(boxes), _corners(deltas * _floats(coder.stds) + _floats(coder.means))
    centre = (low + high) * 0.5 + (high - low) * move
    half = (high - low) * graph.Exp(graph.Clip(growth, -_MAX_LOG_SCALE, _MAX_LOG_SCALE)) * 0.5
    return graph.Min(graph.Max(graph.Concat(centre - half, centre + half, axis=-1), 0.0), frame)


def _floats(values: Sequence[float]) -> np.ndarray:
    return np.array(values, np.float32)


def _batched_nms(
    graph: Graph, boxes: Value, scores: Value, classes: Value, frame: Value, cfg: Any, threshold: Operand
) -> Value:
    """Runs NMS within each class, by moving the classes apart. It returns the kept indices, highest score first."""
    gap = graph.ReduceMax(frame) + 1.0
    if cfg.nms.get('class_agnostic'):  # mmcv keeps the classes apart all the same, from `split_thr` boxes on
        candidates = graph.ReduceSum((scores > threshold).to(np.float32))
        gap = gap * (candidates >= float(cfg.nms.get('split_thr', _SPLIT_THRESHOLD))).to(np.float32)
    shifted = boxes + classes.to(np.float32).unsqueeze(1) * gap
    limits = [cfg.max_per_img], [float(cfg.nms.iou_threshold)], threshold
    return graph.NonMaxSuppression(shifted.unsqueeze(0), scores.unsqueeze(0, 1), *limits).take(2, 1)


def proposals(head: Any, graph: Graph, frame: Value, *maps: Value) -> tuple[Value, Value]:
    """Returns the RPN's proposals, padded to `max_per_img`, and a mask that is 0 on the padding.

    `maps` holds each level's logits, and then each level's deltas.
    """
    cfg, anchors = head.test_cfg, head.prior_generator
    parts = []
    for level, (logits, deltas) in enumerate(zip(maps, maps[anchors.num_levels :])):
        shapes, columns = anchors.base_anchors[level], logits.size(3)
        scores = graph.Sigmoid(logits.permute(0, 2, 3, 1).reshape(-1))
        count = graph.Min(scores.size(0), cfg.nms_pre) if cfg.get('nms_pre', -1) > 0 else scores.size(0)
        best = graph.TopK(scores, graph.vector(count), outputs=2)
        x, y = (cell.unsqueeze(1) for cell in (best // len(shapes) % columns, best // len(shapes) // columns))
        corner = graph.Concat(x, y, x, y, axis=1).to(np.float32) * _floats(2 * tuple(anchors.strides[level]))
        priors = corner + graph.Gather(shapes, best % len(shapes))
        moves = deltas.permute(0, 2, 3, 1).reshape(-1, 4).take(best)
        parts.append((decode_boxes(graph, head.bbox_coder, priors, moves, frame), scores.take(best), best * 0 + level))
    boxes, scores, levels = (graph.Concat(*part, axis=0) for part in zip(*parts))
    low, high = _corners(boxes)
    is_large = (high - low) > float(cfg.get('min_bbox_size', -1))
    scores = graph.Where(is_large.take(0, 1) & is_large.take(1, 1), scores, _DROPPED_SCORE)
    kept = _batched_nms(graph, boxes, scores, levels, frame, cfg, [_DROPPED_SCORE / 2])
    padded = graph.Pad(boxes.take(kept), [0, 0, cfg.max_per_img, 0]).part(0, cfg.max_per_img)
    return padded, (graph.arange(cfg.max_per_img) < kept.size(0)).to(np.float32)


def roi_align(extractor: Any, graph: Graph, boxes: Value, *maps: Value) -> list[Value]:
    """Pools each box's features with RoIAlign, from the level that suits its size."""
    low, high = _corners(boxes)
    side = graph.Sqrt((high - low).take(0, 1) * (high - low).take(1, 1))
    levels = graph.Floor(graph.Log(side / float(extractor.finest_scale) + 1e-6) / math.log(2))
    levels = graph.Clip(levels, 0.0, len(maps) - 1.0).to(np.int64)
    chosen = [graph.NonZero(graph.Equal(levels, level)).take(0) for level in range(len(maps))]
    features = [
        graph.RoiAlign(
            x,
            boxes.take(indices),
            indices * 0,
            output_height=layer.output_size[0],
            output_width=layer.output_size[1],
            sampling_ratio=layer.sampling_ratio,
            spatial_scale=layer.spatial_scale,
            coordinate_transformation_mode='half_pixel' if layer.aligned else 'output_half_pixel',
        )
        for x, indices, layer in zip(maps, chosen, extractor.roi_layers)
    ]
    order = graph.Concat(*chosen, axis=0)
    return [graph.Concat(*features, axis=0).take(graph.TopK(order, graph.Shape(order), largest=0, outputs=2))]


def _select_class(graph: Graph, values: Value, classes: Value) -> Value:
    """Picks each row's entry for its class, from (N, classes or 1, ...) to (N, ...)."""
    rows, columns = graph.arange(classes.size(0)), graph.Min(classes, values.size(1) - 1)
    return graph.GatherND(values, graph.Concat(rows.unsqueeze(1), columns.unsqueeze(1), axis=1))


def refine_boxes(head: Any, graph: Graph, boxes: Value, logits: Value, deltas: Value, frame: Value) -> list[Value]:
    """Returns a cascade's next boxes, each moved by the deltas of its likeliest class."""
    classes = graph.ArgMax(logits.part(0, head.num_classes, 1), axis=1, keepdims=0)
    return [decode_boxes(graph, head.bbox_coder, boxes, _select_class(graph, deltas.reshape(0, -1, 4), classes), frame)]


def detections(
    head: Any, cfg: Any, graph: Graph, boxes: Value, scores: Value, deltas: Value, frame: Value, threshold: Value
) -> tuple[Value, Value, Value]:
    """Returns the boxes, scores and classes that NMS keeps. `scores` is (N, classes + 1)."""
    count = head.num_classes
    moved = decode_boxes(graph, head.bbox_coder, boxes.unsqueeze(1), deltas.reshape(0, -1, 4), frame)
    moved, scores = graph.Expand(moved, [1, count, 4]).reshape(-1, 4), scores.part(0, count, 1).reshape(-1)
    kept = _batched_nms(graph, moved, scores, graph.arange(scores.size(0)) % count, frame, cfg, threshold)
    return moved.take(kept), scores.take(kept), kept % count


def paste_masks(cfg: Any, graph: Graph, masks: Value, boxes: Value, classes: Value, image: Value) -> list[Value]:
    """Pastes (N, classes, m, m) probabilities into (N, H, W) booleans. `image` is the box of the whole image."""
    masks, (low, high) = _select_class(graph, masks, classes), _corners(boxes)

    def weights(axis: int, first: int) -> Value:
        """Returns the (masks, pixels, m) weights of bilinear sampling along one axis, with zeros outside the box."""
        start, end = (x.part(first, first + _MASKS_AT_ONCE).part(axis, axis + 1, 1) for x in (low, high))
        side = masks.size(2 - axis)
        pixels, cells = (graph.arange(n).to(np.float32) + 0.5 for n in (image.take(axis).to(np.int64), side))
        positions = (pixels - start) / graph.Max(end - start, 1e-6) * side.to(np.float32)
        return graph.Relu(graph.Sub(1.0, graph.Abs(positions.unsqueeze(2) - cells)))

    parts = [
        weights(1, first) @ masks.part(first, first + _MASKS_AT_ONCE) @ weights(0, first).permute(0, 2, 1)
        >= float(cfg.mask_thr_binary)
        for first in range(0, cfg.max_per_img, _MASKS_AT_ONCE)
    ]
    return [graph.Concat(*parts, axis=0)]
