"""What a two-stage detector does between its layers, as ONNX nodes. The settings are read from mmdet's own modules.

Boxes are (N, 4): left, top, right, bottom. `frame` is the box (width, height, width, height) of the resized image.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from ..graph import Graph, Operand, Value

_LARGEST_GROWTH = -math.log(16 / 1000)  # of a box's side in one step, in mmdet
_MASKS_AT_ONCE = 10  # each takes an image of floats while it is pasted
_DROPPED = -1.0  # a score under every threshold


def _corners(boxes: Value) -> tuple[Value, Value]:
    return boxes.part(0, 2, -1), boxes.part(2, 4, -1)


def decoded(graph: Graph, coder: Any, boxes: Value, deltas: Value, frame: Value) -> Value:
    """Moves and scales each box by its deltas."""
    (low, high), (move, growth) = _corners(boxes), _corners(deltas * _floats(coder.stds) + _floats(coder.means))
    centre = (low + high) * 0.5 + (high - low) * move
    half = (high - low) * graph.Exp(graph.Clip(growth, -_LARGEST_GROWTH, _LARGEST_GROWTH)) * 0.5
    return graph.Min(graph.Max(graph.Concat(centre - half, centre + half, axis=-1), 0.0), frame)


def _floats(values: Sequence[float]) -> np.ndarray:
    return np.array(values, np.float32)


def _suppress(
    graph: Graph, boxes: Value, scores: Value, classes: Value, frame: Value, cfg: Any, threshold: Operand
) -> Value:
    """NMS within each class, by moving the classes apart. The indices that are kept, the surest first."""
    apart = boxes + classes.to(np.float32).unsqueeze(1) * (graph.ReduceMax(frame) + 1.0)
    limits = [cfg.max_per_img], [float(cfg.nms.iou_threshold)], threshold
    return graph.NonMaxSuppression(apart.unsqueeze(0), scores.unsqueeze(0, 1), *limits).take(2, 1)


def proposals(graph: Graph, head: Any, frame: Value, maps: Sequence[Value]) -> tuple[Value, Value]:
    """From each level's logits, and then each one's deltas, to `max_per_img` boxes; and 1 for each that is real."""
    cfg, anchors = head.test_cfg, head.prior_generator
    parts = []
    for level, (logits, deltas) in enumerate(zip(maps, maps[anchors.num_levels :])):
        shapes, columns = anchors.base_anchors[level], logits.size(3)
        scores = graph.Sigmoid(logits.permute(0, 2, 3, 1).reshape(-1))
        count = graph.Min(scores.size(0), cfg.nms_pre) if cfg.get('nms_pre', -1) > 0 else scores.size(0)
        best = graph.TopK(scores, graph.vector(count), outputs=2)
        x, y = (place.unsqueeze(1) for place in (best // len(shapes) % columns, best // len(shapes) // columns))
        corner = graph.Concat(x, y, x, y, axis=1).to(np.float32) * _floats(2 * tuple(anchors.strides[level]))
        priors = corner + graph.Gather(shapes, best % len(shapes))
        moves = deltas.permute(0, 2, 3, 1).reshape(-1, 4).take(best)
        parts.append((decoded(graph, head.bbox_coder, priors, moves, frame), scores.take(best), best * 0 + level))
    boxes, scores, levels = (graph.Concat(*part, axis=0) for part in zip(*parts))
    low, high = _corners(boxes)
    is_large = (high - low) > float(cfg.get('min_bbox_size', -1))
    scores = graph.Where(is_large.take(0, 1) & is_large.take(1, 1), scores, _DROPPED)
    kept = _suppress(graph, boxes, scores, levels, frame, cfg, [_DROPPED / 2])
    padded = graph.Pad(boxes.take(kept), [0, 0, cfg.max_per_img, 0]).part(0, cfg.max_per_img)
    return padded, (graph.arange(cfg.max_per_img) < kept.size(0)).to(np.float32)


def aligned_features(graph: Graph, extractor: Any, boxes: Value, maps: Sequence[Value]) -> Value:
    """RoIAlign of each box, on the level that suits its size."""
    low, high = _corners(boxes)
    side = graph.Sqrt((high - low).take(0, 1) * (high - low).take(1, 1))
    levels = graph.Floor(graph.Log(side / float(extractor.finest_scale) + 1e-6) / math.log(2))
    levels = graph.Clip(levels, 0.0, len(maps) - 1.0).to(np.int64)
    chosen = [graph.NonZero(graph.Equal(levels, level)).take(0) for level in range(len(maps))]
    features = [
        graph.RoiAlign(
            x,
            boxes.take(own),
            own * 0,
            output_height=layer.output_size[0],
            output_width=layer.output_size[1],
            sampling_ratio=layer.sampling_ratio,
            spatial_scale=layer.spatial_scale,
            coordinate_transformation_mode='half_pixel' if layer.aligned else 'output_half_pixel',
        )
        for x, own, layer in zip(maps, chosen, extractor.roi_layers)
    ]
    order = graph.Concat(*chosen, axis=0)
    return graph.Concat(*features, axis=0).take(graph.TopK(order, graph.Shape(order), largest=0, outputs=2))


def _of_own_class(graph: Graph, values: Value, classes: Value) -> Value:
    """(N, classes or 1, ...) to (N, ...)."""
    own = graph.Min(classes, values.size(1) - 1)
    return graph.GatherND(values, graph.Concat(graph.arange(own.size(0)).unsqueeze(1), own.unsqueeze(1), axis=1))


def refined(graph: Graph, head: Any, boxes: Value, logits: Value, deltas: Value, frame: Value) -> Value:
    """A cascade's next boxes, each moved as its likeliest class would have it."""
    classes = graph.ArgMax(logits.part(0, head.num_classes, 1), axis=1, keepdims=0)
    return decoded(graph, head.bbox_coder, boxes, _of_own_class(graph, deltas.reshape(0, -1, 4), classes), frame)


def detections(
    graph: Graph, head: Any, cfg: Any, boxes: Value, scores: Value, deltas: Value, frame: Value, threshold: Value
) -> tuple[Value, Value, Value]:
    """From (N, classes + 1) `scores` to the boxes, scores and classes that NMS keeps."""
    count = head.num_classes
    moved = decoded(graph, head.bbox_coder, boxes.unsqueeze(1), deltas.reshape(0, -1, 4), frame)
    moved, scores = graph.Expand(moved, [1, count, 4]).reshape(-1, 4), scores.part(0, count, 1).reshape(-1)
    kept = _suppress(graph, moved, scores, graph.arange(scores.size(0)) % count, frame, cfg, threshold)
    return moved.take(kept), scores.take(kept), kept % count


def pasted(graph: Graph, cfg: Any, masks: Value, boxes: Value, classes: Value, image: Value) -> Value:
    """From (N, classes, m, m) probabilities to (N, H, W) booleans. `image` is the box of the whole image."""
    masks, (low, high) = _of_own_class(graph, masks, classes), _corners(boxes)

    def weights(axis: int, first: int) -> Value:
        """(masks, pixels, m): bilinear sampling along one axis, with zeros outside."""
        start, end = (x.part(first, first + _MASKS_AT_ONCE).part(axis, axis + 1, 1) for x in (low, high))
        side = masks.size(2 - axis)
        pixels, cells = (graph.arange(n).to(np.float32) + 0.5 for n in (image.take(axis).to(np.int64), side))
        places = (pixels - start) / graph.Max(end - start, 1e-6) * side.to(np.float32)
        return graph.Relu(graph.Sub(1.0, graph.Abs(places.unsqueeze(2) - cells)))

    parts = [
        weights(1, first) @ masks.part(first, first + _MASKS_AT_ONCE) @ weights(0, first).permute(0, 2, 1)
        >= float(cfg.mask_thr_binary)
        for first in range(0, cfg.max_per_img, _MASKS_AT_ONCE)
    ]
    return graph.Concat(*parts, axis=0)
