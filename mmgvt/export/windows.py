"""Makes a segmentor's graph predict in sliding windows, as mmseg does with `test_cfg.mode='slide'`.

All windows of all images go through the network as one batch. Where windows overlap, their logits are averaged.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np
from onnx import ModelProto
from torch import nn

from .dense import record_dense
from .graph import Graph, Value
from .trace import declare


class _Axis:
    """The windows along one axis of the images. The last is moved back to end at the border."""

    def __init__(self, graph: Graph, length: Value, crop: int, stride: int) -> None:
        self.graph, self.length, self.side = graph, length, graph.Min(length, crop)
        self.count = (length - self.side + (stride - 1)) // stride + 1
        self.starts = graph.Min(graph.arange(self.count) * stride, length - self.side)
        self.pixels = self.starts.unsqueeze(1) + graph.arange(self.side)  # (windows, side)
        self.max_overlapping = -(-crop // stride) + 1

    def average(self, joined: Value, axis: int) -> Value:
        """Averages the windows that lie end to end along `axis` of an NCHW tensor into one image."""
        graph, pixels = self.graph, self.graph.arange(self.length)
        offsets = pixels - self.starts.unsqueeze(1)
        covers = ((offsets >= 0) & (offsets < self.side)).to(np.float32)
        first, count = graph.ArgMax(covers, axis=0, keepdims=0), graph.ReduceSum(covers, [0], keepdims=0)
        terms = []
        for step in range(self.max_overlapping):  # the windows that cover a pixel are consecutive
            window = graph.Min(first + step, self.count - 1)
            index = window * self.side + graph.Max(pixels - self.starts.take(window), 0)
            weight = (count > float(step)).to(np.float32) / count
            terms.append(joined.take(index, axis) * (weight.unsqueeze(1) if axis == 2 else weight))
        return graph.Sum(*terms)


def record_sliding(model: nn.Module, channels: int, crop: Sequence[int], stride: Sequence[int]) -> ModelProto:
    """Returns a graph from `images` to `logits`, for a model that maps windows to logits of their size."""
    recorded, graph = record_dense(model, channels, ['window_logits'], 'windows'), Graph('windows')
    images, classes = Value(graph, 'images'), recorded.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    rows, columns = (_Axis(graph, images.size(2 + axis), crop[axis], stride[axis]) for axis in (0, 1))
    windows = images.take(rows.pixels, 2).take(columns.pixels, 4).permute(0, 2, 4, 1, 3, 5)
    graph.name(windows.reshape(-1, channels, rows.side, columns.side), 'windows')
    graph.nodes.extend(recorded.graph.node)
    logits = Value(graph, 'window_logits').reshape(-1, rows.count, columns.count, classes, rows.side, columns.side)
    joined = logits.permute(0, 3, 1, 4, 2, 5).reshape(-1, classes, rows.count * rows.side, columns.count * columns.side)
    graph.name(columns.average(rows.average(joined, 2), 3), 'logits')
    recorded.graph.ClearField('node')
    recorded.graph.node.extend(graph.nodes)
    recorded.graph.initializer.extend(graph.constants)
    declare(recorded, 'input', dict(images=(np.float32, ('batch', channels, 'height', 'width'))))
    declare(recorded, 'output', dict(logits=(np.float32, ('batch', classes, 'height', 'width'))))
    return recorded
