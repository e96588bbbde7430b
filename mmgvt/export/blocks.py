"""GVT's blocks as ONNX nodes. Each group is a separate (B, tokens, width) tensor, with plain 2-D weights.

Runtimes fuse and prepack that form well, and torch's exporter would take ten seconds to follow one block.
"""

from __future__ import annotations

from contextlib import contextmanager
from itertools import groupby
from typing import Any, Iterator, Sequence, cast

import numpy as np
from torch import Tensor, nn

from ..fusion import parts
from ..fusion.describe import describe_block
from ..layers.gate import GATE_OFFSET
from ..network import GVT
from ..ops.parameters import FeedForward, Linear, Norm
from . import tiles
from .graph import Graph, Value
from .trace import placeholder

_LARGE_SIDE = 1 << 12  # of a map for which no block does anything special


def _of_group(layer: Linear, group: int, groups: int) -> Linear:
    return Linear(layer.weight.chunk(groups)[group], None if layer.bias is None else layer.bias.chunk(groups)[group])


def _linear(x: Value, layer: Linear) -> Value:
    x = x @ layer.weight.t()
    return x if layer.bias is None else x + layer.bias


def _with_fewer_biases(qkv: Linear, proj: Linear, heads: int) -> list[Linear]:
    """Returns q, k, v and proj. Each bias costs a pass, so k's is dropped and v's moved to proj. q gets the scale."""
    q, k, v = (_of_group(qkv, part, 3) for part in range(3))
    scale, bias = (len(q.weight) // heads) ** -0.5, proj.bias
    if v.bias is not None:
        bias = proj.weight @ v.bias + (0 if bias is None else bias)
    scaled = Linear(q.weight * scale, None if q.bias is None else q.bias * scale)
    return [scaled, k._replace(bias=None), v._replace(bias=None), proj._replace(bias=bias)]


class _Map:
    """Writes the layers of blocks that work on one map's size."""

    def __init__(self, graph: Graph, x: Value, groups: int) -> None:
        self.graph, self.groups, self.height, self.width = graph, groups, x.size(1), x.size(2)

    def linear(self, x: Value, layer: Linear, group: int, groups: int) -> Value:
        return _linear(x, _of_group(layer, group, groups))

    def norm(self, x: Value, norm: Norm, group: int) -> Value:
        vectors = (each.chunk(self.groups)[group] for each in (norm.weight, norm.bias) if each is not None)
        return self.graph.LayerNormalization(x, *vectors, axis=-1, epsilon=norm.eps)

    def local_attention(self, x: Value, mixer: parts.NeighborhoodMixer | parts.WindowMixer, group: int) -> Value:
        """Writes local attention. One gather each cuts q, k and v into tiles, and one more puts the result back."""
        graph, heads, channels = self.graph, mixer.heads, mixer.qkv.weight.shape[1]
        if isinstance(mixer, parts.WindowMixer):
            rows, columns, masks = tiles.windows(graph, self.height, self.width, mixer)
        else:
            rows, columns, masks = tiles.neighborhoods(graph, self.height, self.width, mixer)
        qkv, proj = _of_group(mixer.qkv, group, len(masks)), _of_group(mixer.proj, group, len(masks))
        *layers, proj = _with_fewer_biases(qkv, proj, heads)
        sees_padding = isinstance(mixer, parts.WindowMixer) or mixer.pads_small_maps
        x = graph.Pad(x, [0, 0, 0, 0, 1, 0]) if sees_padding else x  # by one token, which stands for all of it
        beyond = self.height * self.width if sees_padding else 0

        def tiled(layer: Linear, down: Value, across: Value) -> Value:
            row, column = tiles.pairs(down, across)
            token = graph.Where((row < self.height) & (column < self.width), row * self.width + column, beyond)
            token = token.reshape(-1, down.size(1) * across.size(1))
            by_head = _linear(x, layer).reshape(0, -1, channels // heads)
            return by_head.take(token * heads + np.arange(heads)[:, None, None], 1)

        q = tiled(layers[0], rows.queries, columns.queries)
        k, v = (tiled(layer, rows.keys, columns.keys) for layer in layers[1:])
        scores = q @ k.permute(0, 1, 2, 4, 3) + masks[group]
        mixed = (graph.Softmax(scores, axis=-1) @ v).reshape(0, -1, channels // heads)
        side, across = columns.queries.size(1), columns.queries.size(0)
        tile = rows.tile_of.unsqueeze(1) * across + columns.tile_of
        position = (tile * side + rows.index_in_tile.unsqueeze(1)) * side + columns.index_in_tile
        per_head = rows.queries.size(0) * across * side * side
        by_token = mixed.take(position.reshape(-1, 1) + per_head * np.arange(heads), 1)
        return _linear(by_token.reshape(0, 0, channels), proj)

    def _averaging_matrix(self, length: Value, grid: int) -> Value:
        cells = self.graph.Min(length, grid)
        cell, position = self.graph.arange(cells).unsqueeze(1), self.graph.arange(length)
        inside = (((position + 1) * cells > cell * length) & (position * cells < (cell + 1) * length)).to(np.float32)
        return inside / self.graph.ReduceSum(inside, [1])

    def dense_attention(self, x: Value, mixer: parts.DenseMixer, group: int, groups: int) -> Value:
        pooled, channels, heads = x, mixer.q.weight.shape[1], mixer.heads
        if mixer.grid is not None:
            rows = self._averaging_matrix(self.height, mixer.grid) @ x.reshape(0, self.height, -1)
            pooled = self._averaging_matrix(self.width, mixer.grid) @ rows.reshape(0, 0, -1, channels)
            pooled = pooled.reshape(0, -1, channels)
        q = self.linear(x, mixer.q, group, groups).reshape(0, 0, heads, -1).permute(0, 2, 1, 3)
        kv = self.linear(pooled, mixer.kv, group, groups).reshape(0, 0, 2, heads, -1)
        scores = q @ (kv.take(0, 2).permute(0, 2, 3, 1) * mixer.head_size**-0.5)
        mixed = self.graph.Softmax(scores, axis=-1) @ kv.take(1, 2).permute(0, 2, 1, 3)
        return self.linear(mixed.permute(0, 2, 1, 3).reshape(0, 0, -1), mixer.proj, group, groups)

    def mixer_branch(self, x: Value, half: parts.MixerHalf, group: int) -> Value:
        x, local_groups = self.norm(x, cast(Norm, half.norm), group), half.groups - half.global_groups
        if group >= local_groups:
            mixer, group, groups = half.global_mixer, group - local_groups, half.global_groups
        else:
            mixer, groups = half.local_mixer, local_groups
        if isinstance(mixer, parts.DenseMixer):
            return self.dense_attention(x, mixer, group, groups)
        return self.local_attention(x, cast(Any, mixer), group)

    def ffn_branch(self, x: Value, half: parts.FFNHalf, group: int) -> Value:
        ffn = cast(FeedForward, half.ffn)
        x = self.linear(self.norm(x, cast(Norm, half.norm), group), ffn.fc1, group, self.groups)
        scale, bias, _ = ffn.activation
        if scale is not None and bias is not None:
            x = self.graph.Relu(x) * self.graph.Relu(x) * scale[group] + bias[group]
        else:
            x = x * (self.graph.Erf(x / 2**0.5) + 1.0) * 0.5  # in the form that runtimes know as GELU
        return self.linear(x, ffn.fc2, group, self.groups)

    def add(self, x: Value, branch: Value, half: parts.MixerHalf | parts.FFNHalf, group: int) -> Value:
        if half.shortcut_scale is not None:
            x = x * half.shortcut_scale.chunk(self.groups)[group]
        return x + (branch if half.layer_scale is None else branch * half.layer_scale.chunk(self.groups)[group])

    def block(self, groups: Sequence[Value], block: parts.Block) -> Sequence[Value]:
        """Writes the nodes of one block, and returns each group's output."""
        groups = [self.add(x, self.mixer_branch(x, block.mixer, i), block.mixer, i) for i, x in enumerate(groups)]
        groups = [self.add(x, self.ffn_branch(x, block.ffn, i), block.ffn, i) for i, x in enumerate(groups)]
        if not isinstance(block.gate, parts.Gate):
            return groups
        ones = self.graph.Expand(1.0, self.graph.vector(1, self.height * self.width))  # a product beats a ReduceSum
        sums = self.graph.Concat(*(ones @ x for x in groups), axis=2)
        mean = sums / (self.height * self.width).to(np.float32)
        gate = Linear(block.gate.weight, block.gate.bias + GATE_OFFSET)
        return [x * self.graph.Sigmoid(self.linear(mean, gate, i, self.groups)) for i, x in enumerate(groups)]


class _WrittenBlocks(nn.Module):
    """A placeholder for consecutive blocks with the same groups."""

    def __init__(self, blocks: Sequence[parts.Block], channels: int) -> None:
        super().__init__()
        groups, width = blocks[0].mixer.groups, channels // blocks[0].mixer.groups

        def write(graph: Graph, x: Value) -> list[Value]:
            layers, tokens = _Map(graph, x, groups), x.reshape(0, -1, channels)
            by_group: Sequence[Value] = [tokens.part(i * width, (i + 1) * width, 2) for i in range(groups)]
            for block in blocks:
                by_group = layers.block(by_group, block)
            return [graph.Reshape(graph.Concat(*by_group, axis=2), graph.Shape(x))]

        self.write = write

    def forward(self, x: Tensor) -> Tensor:
        return placeholder(self.write, [x], [x.shape])[0]


def _groups_if_writable(block: parts.Block | parts.Opaque) -> int | None:
    if isinstance(block, parts.Opaque) or parts.first_opaque_reason(block) or block.mixer.groups != block.ffn.groups:
        return None
    return block.mixer.groups


def _with_placeholders(modules: Sequence[nn.Module], like: Tensor) -> Iterator[nn.Module]:
    described = [(module, describe_block(module, like)) for module in modules]
    for groups, pairs in groupby(described, lambda pair: _groups_if_writable(pair[1])):
        run, blocks = zip(*pairs)
        yield from [_WrittenBlocks(blocks, like.shape[3])] if groups else run


@contextmanager
def blocks_as_placeholders(model: nn.Module) -> Iterator[None]:
    """Replaces the recognised blocks with placeholders. Within the context, the model can only be recorded."""
    originals: dict[nn.Module, nn.ModuleList] = {}
    try:
        for network in [module for module in model.modules() if isinstance(module, GVT)]:
            for index, stage in enumerate(network.stages):
                size = (1, _LARGE_SIDE, _LARGE_SIDE, network.architecture.channels(index))
                like = next(network.parameters()).new_zeros(()).expand(size)
                originals[stage] = blocks = cast(nn.ModuleList, stage.blocks)
                stage.blocks = nn.ModuleList(_with_placeholders(list(blocks), like))
        yield
    finally:
        for stage, blocks in originals.items():
            stage.blocks = blocks
