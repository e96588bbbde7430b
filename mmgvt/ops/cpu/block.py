"""A grouped block by the CPU kernels, forward and backward, up to the mean that its gate needs.

It makes three passes over memory: norm and qkv; attention; then projection, norm, FFN, both shortcuts and the mean. The
gate is left for the next block to apply as it reads its input.
"""

from __future__ import annotations

from itertools import accumulate, islice
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from . import kernels, mixers
from .interface import FeedForward, Linear, MaybeTensor, Norm
from .kernels import Call
from .maps import Scratch, empty, empty_strips, from_group, groups_of, some_groups
from .mixers import Mixer


class Block(NamedTuple):
    """A call's arguments, or their gradients. Any layer scale is already in the layer before it."""

    x: Tensor  # in either layout
    gate: MaybeTensor  # the previous block's, (images, groups, width)
    masks: tuple[MaybeTensor, MaybeTensor]  # each branch's drop-path factors, (images,)
    norm: Norm
    mixers: Sequence[Mixer]  # which share the groups out, in order
    ffn: FeedForward


def each_mixer(block: Block) -> Iterator[tuple[Mixer, slice]]:
    """With its groups."""
    for mixer, end in zip(block.mixers, accumulate(mixer.form.groups for mixer in block.mixers)):
        yield mixer, slice(end - mixer.form.groups, end)


def forward(call: Call, block: Block, keeps: bool) -> list[Tensor]:
    """The output in strips and each image's mean of it; then, if it `keeps`, what `backward` needs."""
    groups, width = groups_of(block.x), block.x.shape[2]
    out, mean = empty_strips(call.extent, groups, width), empty(call.extent.images, groups, width)
    y = empty_strips(call.extent, groups, width) if keeps else None
    kept, scratch = ([], Scratch(call.extent)) if y is None else ([y], None)
    for mixer, own in each_mixer(block):
        x, gate = some_groups(block.x, own), some_groups(block.gate, own)
        results = mixers.forward(call, x, gate, from_group(block.norm, own.start, groups), mixer, scratch)
        kernels.projection_ffn(
            call,
            x=x,
            gate=gate,
            mixed=results[0],
            projection=mixer.projection,
            mask1=block.masks[0],
            y=some_groups(y, own),
            ffn=from_group(block.ffn, own.start, groups),
            mask2=block.masks[1],
            out=out[own],
            mean=mean[:, own],
        )
        kept += results if keeps else []
    return [out, mean, *kept]


def _joined(parts: Sequence[Any]) -> MaybeTensor:
    return None if parts[0] is None else torch.cat(list(parts))


def backward(call: Call, block: Block, dout: Tensor, dmean: MaybeTensor, kept: Sequence[Tensor]) -> Block:
    """`kept` is what `forward` returned after the mean."""
    extent, groups, remaining = call.extent, groups_of(block.x), iter(kept)
    y = next(remaining)
    dy, shift = (
        empty_strips(extent, groups, y.shape[2]),
        None if dmean is None else dmean / (extent.height * extent.width),
    )
    dffn = kernels.ffn_backward(call, grad=dout, shift=shift, y=y, ffn=block.ffn, mask=block.masks[1], dy=dy)
    dx = dy if block.x.dim() == 4 else empty(*block.x.shape)
    dgate = None if block.gate is None else empty(*block.gate.shape)
    dnorms, dmixers = [], []
    for mixer, own in each_mixer(block):
        results = list(islice(remaining, len(mixers.kept_shapes(extent, mixer, y.shape[2]))))
        dmixed = empty(*results[0].shape)
        _, dprojection = kernels.norm_linear_backward(
            call, dout=dy[own], x=results[0], linear=mixer.projection, mask=block.masks[0], dx=dmixed
        )
        inner = mixers.backward(call, dmixed, results, mixer)
        dnorm, dfirst = kernels.norm_linear_backward(
            call,
            dshortcut=dy[own],
            dnormed=inner.dnormed,
            dout=inner.dout,
            x=some_groups(block.x, own),
            gate=some_groups(block.gate, own),
            norm=from_group(block.norm, own.start, groups),
            linear=mixer.first,
            dx=some_groups(dx, own),
            dgate=some_groups(dgate, own),
        )
        if inner.dpadding is not None and dfirst.bias is not None:
            dfirst = Linear(dfirst.weight, dfirst.bias + inner.dpadding)
        dnorms.append(dnorm)
        dmixers.append(Mixer(mixer.form, dfirst, inner.dsecond, dprojection))
    dnorm = Norm(_joined([each.weight for each in dnorms]), _joined([each.bias for each in dnorms]))
    return Block(dx, dgate, (None, None), dnorm, dmixers, dffn)
