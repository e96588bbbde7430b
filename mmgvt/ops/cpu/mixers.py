"""The kinds of attention in a fused block, from the block's input up to the output projection, forward and backward."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from ..parameters import Linear, MaybeTensor, Norm
from ..pooling import spread_from_grid
from . import kernels
from .interface import STRIP_TOKENS, Attended, Extent, Neighborhoods, Windows
from .kernels import Call
from .maps import Scratch, empty, empty_strips

NEIGHBORHOOD, WINDOW, DENSE = range(3)


class Form(NamedTuple):
    """A mixer's settings."""

    kind: int
    groups: int
    heads: int
    size: int  # of the neighbourhood, the window, or the grid of keys; 0 for all keys
    step: int  # the dilation or the shift


class MixerInputs(NamedTuple):
    """The settings and the layers of one mixer."""

    form: Form
    first: Linear  # qkv; or for dense attention, q
    second: Linear  # the bias table as its weight, in the module's own shape; or for dense attention, kv
    projection: Linear

    @property
    def channels(self) -> int:
        """The channels of all the heads of one group."""
        return self.projection.weight.shape[1]


class Gradients(NamedTuple):
    """What a mixer hands back to the norm and its first layer, and the gradients that it makes itself."""

    dout: Tensor
    dnormed: MaybeTensor
    dsecond: Linear
    dpadding: MaybeTensor = None  # adds to that of the first layer's bias


def _grid(extent: Extent, form: Form) -> Extent:
    if not form.size:
        return extent
    return Extent(extent.images, torch.sym_min(extent.height, form.size), torch.sym_min(extent.width, form.size))


def saved_shapes(extent: Extent, mixer: MixerInputs, width: int) -> list[tuple[int, ...]]:
    """Returns the shapes of the tensors that `forward` returns."""
    groups, channels, cells = mixer.form.groups, mixer.channels, _grid(extent, mixer.form).tokens
    mixed, qkv = ((groups, extent.strips, parts * channels, STRIP_TOKENS) for parts in (1, 3))
    if mixer.form.kind != DENSE:
        return [mixed, qkv]
    return [mixed, mixed, (cells, groups, width), (cells, groups, 2 * channels)]


def _attended(qkv: Tensor, out: MaybeTensor = None) -> Attended:
    q, k, v = qkv.chunk(3, 2)
    return Attended(q, k, v, out)


def _neighborhoods(mixer: MixerInputs) -> Neighborhoods:
    return Neighborhoods(mixer.second.weight, mixer.form.size, mixer.form.step)


def _windows(mixer: MixerInputs) -> Windows:
    table, bias, form = mixer.second.weight, mixer.first.bias, mixer.form
    by_head = table.t().contiguous().view(-1, 2 * form.size - 1, 2 * form.size - 1)
    return Windows(by_head, None if bias is None else bias.view(form.groups, 3, -1), form.size, form.step)


def forward(
    call: Call, x: Tensor, gate: MaybeTensor, norm: Norm, mixer: MixerInputs, scratch: Scratch | None
) -> list[Tensor]:
    """Returns the mixed map, then what `backward` needs. With `scratch`, only the map is valid, until its next use."""
    extent, form, channels, width = call.extent, mixer.form, mixer.channels, x.shape[2]
    sizes = (channels, width) if form.kind == DENSE else (3 * channels,)
    if scratch is None:
        mixed, projected, *normed = (empty_strips(extent, form.groups, size) for size in (channels, *sizes))
    else:
        projected, *normed = scratch.strips(form.groups, *sizes)
        mixed = projected[:, :, :channels]
    wanted = normed[0] if normed else None
    kernels.norm_linear(call, x=x, gate=gate, norm=norm, normed=wanted, linear=mixer.first, out=projected)
    if form.kind == DENSE:
        grid = _grid(extent, form)
        cells = empty(grid.tokens, form.groups, width)
        kernels.run('pool', extent, normed[0], grid, cells)
        kv = empty(grid.tokens, form.groups, 2 * channels)
        kernels.norm_linear(call._replace(extent=grid), x=cells, linear=mixer.second, out=kv)
        maps = Attended(projected, kv[..., :channels], kv[..., channels:], mixed)
        kernels.dense_attention(extent, maps=maps, heads=form.heads, keys=grid.height * grid.width)
        return [mixed, projected, cells, kv]
    maps = _attended(projected, mixed)
    if form.kind == WINDOW:
        kernels.run('window_attention', extent, maps, form.heads, _windows(mixer))
    else:
        kernels.run('neighborhood_attention', extent, maps, form.heads, _neighborhoods(mixer))
    return [mixed, projected]


def _dense_backward(call: Call, dmixed: Tensor, saved: Sequence[Tensor], mixer: MixerInputs) -> Gradients:
    (_, q, cells, kv), grid, dcells = saved, _grid(call.extent, mixer.form), empty(*saved[2].shape)
    maps = Attended(q, *kv.chunk(2, 2))
    dkv = kernels.dense_attention_backward(call.extent, maps=maps, dout=dmixed, dq=dmixed, heads=mixer.form.heads)
    on_the_grid = call._replace(extent=grid)
    _, dsecond = kernels.norm_linear_backward(on_the_grid, dout=dkv, x=cells, linear=mixer.second, dx=dcells)
    with torch.autocast('cpu', enabled=False):
        dnormed = spread_from_grid(dcells.unflatten(0, grid), call.extent.height, call.extent.width)
    return Gradients(dmixed, dnormed.flatten(0, 2), dsecond)


def backward(call: Call, dmixed: Tensor, saved: Sequence[Tensor], mixer: MixerInputs) -> Gradients:
    """Returns the mixer's gradients, and overwrites `dmixed`. `saved` is what `forward` returned."""
    extent, form = call.extent, mixer.form
    if form.kind == DENSE:
        return _dense_backward(call, dmixed, saved, mixer)
    dqkv = empty(*saved[1].shape)
    maps, grads = _attended(saved[1]), _attended(dqkv, dmixed)
    if form.kind == WINDOW:
        dtable, dpadding = kernels.window_attention_backward(
            extent, maps=maps, grads=grads, heads=form.heads, settings=_windows(mixer)
        )
        return Gradients(dqkv, None, Linear(dtable.flatten(1).t().contiguous()), dpadding.flatten())
    dtable = kernels.neighborhood_attention_backward(
        extent, maps=maps, grads=grads, heads=form.heads, settings=_neighborhoods(mixer)
    )
    return Gradients(dqkv, None, Linear(dtable))
