"""Calls the C++ kernels, whose source has the details. Each writes its maps into tensors that it is given.

Maps are in either layout of `maps.py`. The kernels trust every shape: their callers check them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..parameters import GELU, Activation, FeedForward, Linear, MaybeTensor, Norm
from . import library
from .interface import (
    FLOAT32,
    NO_ACTIVATION,
    NO_FFN,
    NO_LINEAR,
    NO_NORM,
    ROW_ALIGNMENT,
    STRIP_TOKENS,
    Attended,
    Extent,
    Neighborhoods,
    NormedFFN,
    Patches,
    Windows,
)
from .maps import empty, groups_of

_MAX_PARTIAL_SUMS = 32  # over all groups
_MIN_ITEMS, _MIN_HIDDEN_PER_PART = 8, 768  # a narrower part would spend much of its time on the norm and the sum
_TOKENS_PER_CHANNEL = 8  # a share with fewer would spend more on its partial sum than on its tokens


class Call(NamedTuple):
    """The size of the map, and what the linear layers' factors are rounded to."""

    extent: Extent
    precision: int = FLOAT32


def run(kernel: str, *arguments: object) -> None:
    """Runs a kernel. Those with no function here take the arguments of their C++ source, but for `threads`."""
    library.current().call(kernel, *arguments)


def _shares(extent: Extent, groups: int, width: int) -> int:
    """Returns how many partial sums a weight's gradient has. It ignores the threads, so that results repeat."""
    count = max(1, min(extent.tokens // (_TOKENS_PER_CHANNEL * width), _MAX_PARTIAL_SUMS // groups))
    return min(count + count * groups % 2, extent.strips)  # an odd number of work items would leave a thread idle


def _partial_matrix(shares: int, groups: int, rows: int, columns: int) -> Tensor:
    return empty(shares, groups, rows, columns + -columns % ROW_ALIGNMENT)


def _partial_norm(shares: int, groups: int, norm: Norm, width: int) -> Norm:
    if norm.weight is None:
        return NO_NORM
    return Norm(empty(shares, groups, width), None if norm.bias is None else empty(shares, groups, width))


def _partial_linear(shares: int, groups: int, layer: Linear, rows: int, columns: int, outputs: int) -> Linear:
    bias = None if layer.bias is None else empty(shares, groups, outputs)
    return Linear(_partial_matrix(shares, groups, rows, columns), bias)


def _total(partial: Tensor) -> Tensor:
    return partial.sum(0) if len(partial) > 1 else partial[0]


def _total_vector(partial: MaybeTensor) -> MaybeTensor:
    return None if partial is None else _total(partial).flatten()


def _total_norm(partial: Norm) -> Norm:
    return partial if partial.weight is None else Norm(_total(partial.weight).flatten(), _total_vector(partial.bias))


def _total_layer(partial: Linear, width: int, is_transposed: bool = False) -> Linear:
    if partial.weight is None:
        return partial
    weight = _total(partial.weight)[..., :width]
    return Linear((weight.mT if is_transposed else weight).contiguous().flatten(0, 1), _total_vector(partial.bias))


def _sums(extent: Extent, totals: MaybeTensor) -> MaybeTensor:
    return None if totals is None else empty(extent.strips + extent.images, *totals.shape[1:])


def _ffn_shares(extent: Extent, groups: int, ffn: FeedForward) -> MaybeTensor:
    """Returns scratch for a wide FFN on few strips to be computed in parts. It ignores the threads, like `_shares`."""
    if ffn.fc1.weight is None:
        return None
    items, width, hidden = groups * extent.strips, ffn.fc1.weight.shape[1], ffn.fc2.weight.shape[1]
    parts = min(-(-_MIN_ITEMS // items), hidden // _MIN_HIDDEN_PER_PART, width)
    return empty(1 + parts, items, width, STRIP_TOKENS) if parts > 1 else None


def norm_linear(
    call: Call,
    *,
    x: Tensor,
    gate: MaybeTensor = None,
    norm: Norm = NO_NORM,
    normed: MaybeTensor = None,
    linear: Linear = NO_LINEAR,
    activation: Activation = NO_ACTIVATION,
    out: MaybeTensor = None,
) -> None:
    """Computes normed = norm(gate * x), and out = activation(linear(normed))."""
    run('norm_linear', call.extent, x, gate, norm, normed, linear, activation, out, call.precision)


def norm_linear_backward(
    call: Call,
    *,
    dshortcut: MaybeTensor = None,
    dnormed: MaybeTensor = None,
    dout: MaybeTensor = None,
    x: Tensor,
    gate: MaybeTensor = None,
    norm: Norm = NO_NORM,
    linear: Linear = NO_LINEAR,
    mask: MaybeTensor = None,
    dx: Tensor,
    dgate: MaybeTensor = None,
) -> tuple[Norm, Linear]:
    """Fills `dx` and `dgate`, and returns the layers' gradients.

    The forward pass was: shortcut = gate * x; normed = norm(shortcut); out = mask * linear(normed).
    """
    groups, width = groups_of(x), x.shape[2]
    shares = _shares(call.extent, groups, width)
    dnorm = _partial_norm(shares, groups, norm, width)
    dlinear = (
        NO_LINEAR if dout is None else _partial_linear(shares, groups, linear, dout.shape[2], width, dout.shape[2])
    )
    given = dshortcut, dnormed, dout, x, gate, norm, linear, mask
    wanted = dx, _sums(call.extent, dgate), dgate, dnorm, dlinear
    run('norm_linear_backward', call.extent, *given, *wanted, shares, call.precision)
    return _total_norm(dnorm), _total_layer(dlinear, width)


def projection_ffn(
    call: Call,
    *,
    x: Tensor,
    gate: MaybeTensor = None,
    mixed: MaybeTensor = None,
    projection: Linear = NO_LINEAR,
    scale1: MaybeTensor = None,
    mask1: MaybeTensor = None,
    y: MaybeTensor = None,
    norm: Norm = NO_NORM,
    ffn: FeedForward = NO_FFN,
    scale2: MaybeTensor = None,
    mask2: MaybeTensor = None,
    out: Tensor,
    mean: MaybeTensor = None,
) -> None:
    """Computes all of a block that follows its attention, and each image's mean of `out`.

    y = scale1 * gate * x + mask1 * projection(mixed); out = scale2 * y + mask2 * ffn(norm(y)).
    """
    mixer_half, ffn_half = (x, gate, mixed, projection, scale1, mask1, y), (NormedFFN(norm, ffn), scale2, mask2, out)
    scratch = _sums(call.extent, mean), mean, _ffn_shares(call.extent, groups_of(x), ffn)
    run('projection_ffn', call.extent, *mixer_half, *ffn_half, *scratch, call.precision)


def ffn_backward(
    call: Call, *, grad: Tensor, shift: MaybeTensor = None, y: Tensor, layers: NormedFFN, mask: MaybeTensor, dy: Tensor
) -> NormedFFN:
    """Fills `dy` for y + mask * ffn(norm(y)), whose gradient is grad + shift. Returns the layers' gradients."""
    norm, (fc1, _, fc2) = layers
    groups, width, hidden = groups_of(y), y.shape[2], fc2.weight.shape[1]
    shares = _shares(call.extent, groups, width)
    dnorm = _partial_norm(shares, groups, norm, width)
    dfc1 = _partial_linear(shares, groups, fc1, hidden, width, outputs=hidden)
    dfc2 = _partial_linear(shares, groups, fc2, hidden, width, outputs=width)
    partial = NormedFFN(dnorm, FeedForward(dfc1, GELU, dfc2))
    run('ffn_backward', call.extent, grad, shift, y, layers, mask, dy, partial, call.precision)
    dffn = FeedForward(_total_layer(dfc1, width), GELU, _total_layer(dfc2, width, is_transposed=True))
    return NormedFFN(_total_norm(dnorm), dffn)


def depthwise(extent: Extent, *, x: Tensor, gate: MaybeTensor = None, layer: Linear, out: Tensor) -> None:
    """Computes out = convolution(gate * x), with a (groups * channels, side, side) weight."""
    run('depthwise', extent, x, gate, layer, out)


def dense_attention(extent: Extent, *, maps: Attended, heads: int, keys: int, routes: MaybeTensor = None) -> None:
    """Attends to each image's `keys` keys. `maps.out` may be `maps.q`, as in every kind of attention."""
    run('dense_attention', extent, maps, heads, keys, None if routes is None else routes.to(torch.int32).contiguous())


def dense_attention_backward(extent: Extent, *, maps: Attended, dout: Tensor, dq: Tensor, heads: int) -> Tensor:
    """Fills `dq`, and returns the gradients of the keys and values, which are rows, side by side in each group."""
    cells, groups, channels = maps.k.shape
    tokens, keys = extent.height * extent.width, cells // extent.images
    shares = max(1, min(tokens // (_TOKENS_PER_CHANNEL * keys), _MAX_PARTIAL_SUMS // (extent.images * groups * heads)))
    partial = empty(shares, cells, groups, 2 * channels)
    dk, dv = partial.flatten(0, 1).chunk(2, 2)
    run('dense_attention_backward', extent, maps, Attended(dq, dk, dv, dout), heads, keys, shares)
    return _total(partial)


def neighborhood_attention_backward(
    extent: Extent, *, maps: Attended, grads: Attended, heads: int, settings: Neighborhoods
) -> Tensor:
    """Fills the gradients of q, k and v from that of `out`, and returns the table's."""
    side = 2 * settings.kernel - 1
    dtable = empty(extent.images, groups_of(maps.q) * heads, side, side).zero_()
    run('neighborhood_attention_backward', extent, maps, grads, heads, settings, dtable)
    return _total(dtable)


def window_attention_backward(
    extent: Extent, *, maps: Attended, grads: Attended, heads: int, settings: Windows
) -> tuple[Tensor, Tensor]:
    """Fills the gradients of q, k and v from that of `out`, and returns those of the table and of the padding."""
    dtable = empty(extent.images, *settings.table.shape).zero_()
    dpadding = empty(extent.images, groups_of(maps.q), 3, maps.q.shape[2]).zero_()
    partial = settings._replace(table=dtable, padding=dpadding)
    run('window_attention_backward', extent, maps, grads, heads, settings, partial)
    return _total(dtable), _total(dpadding)


def convolution_weight_grad(call: Call, *, grad: Tensor, x: Tensor, patches: Patches) -> Tensor:
    """Returns the gradient of the (outputs, inputs, side, side) weight."""
    side, inputs, outputs = patches.side, x.shape[3], grad.shape[2]
    partial = _partial_matrix(_shares(call.extent, side, side * inputs + outputs), side, outputs, side * inputs)
    run('convolution_weight_grad', call.extent, grad, x, patches, partial, call.precision)
    return _total(partial)[..., : side * inputs].unflatten(2, (side, inputs)).permute(1, 3, 0, 2).contiguous()
