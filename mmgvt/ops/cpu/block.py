"""A grouped block by the CPU kernels, forward and backward, up to the mean that its gate needs.

It makes three passes over memory: norm and qkv; attention; then projection, norm, FFN, both shortcuts and the mean. The
gate is left for the next block to apply as it reads its input.
"""

from __future__ import annotations

from itertools import accumulate, islice
from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from ..parameters import FeedForward, Linear, MaybeTensor, Norm
from . import kernels, mixers
from .interface import NormedFFN
from .kernels import Call
from .maps import Scratch, empty, empty_strips, from_group, groups_of, slice_groups
from .mixers import MixerInputs


class BlockInputs(NamedTuple):
    """The arguments of one call, or their gradients. Any layer scale is already in the layer before it."""

    x: Tensor  # in either layout
    gate: MaybeTensor  # the previous block's, (images, groups, width)
    masks: tuple[MaybeTensor, MaybeTensor]  # each branch's drop-path factors, (images,)
    norm1: Norm
    mixers: Sequence[MixerInputs]  # which share the groups out, in order
    norm2: Norm
    ffn: FeedForward


def each_mixer(block: BlockInputs) -> Iterator[tuple[MixerInputs, slice]]:
    """Yields each of the block's mixers with the slice of its groups."""
    for mixer, end in zip(block.mixers, accumulate(mixer.form.groups for mixer in block.mixers)):
        yield mixer, slice(end - mixer.form.groups, end)


def forward(call: Call, block: BlockInputs, saves: bool) -> list[Tensor]:
    """Returns the output in strips and each image's mean of it; then, if it `saves`, what `backward` needs."""
    groups, width = groups_of(block.x), block.x.shape[2]
    out, mean = empty_strips(call.extent, groups, width), empty(call.extent.images, groups, width)
    y = empty_strips(call.extent, groups, width) if saves else None
    saved, scratch = ([], Scratch(call.extent)) if y is None else ([y], None)
    for mixer, span in each_mixer(block):
        x, gate = slice_groups(block.x, span), slice_groups(block.gate, span)
        results = mixers.forward(call, x, gate, from_group(block.norm1, span.start, groups), mixer, scratch)
        kernels.projection_ffn(
            call,
            x=x,
            gate=gate,
            mixed=results[0],
            projection=mixer.projection,
            mask1=block.masks[0],
            y=slice_groups(y, span),
            norm=from_group(block.norm2, span.start, groups),
            ffn=from_group(block.ffn, span.start, groups),
            mask2=block.masks[1],
            out=out[span],
            mean=mean[:, span],
        )
        saved += results if saves else []
    return [out, mean, *saved]


def backward(call: Call, block: BlockInputs, dout: Tensor, dmean: MaybeTensor, saved: Sequence[Tensor]) -> BlockInputs:
    """Returns the gradients of the block's inputs. `saved` is what `forward` returned after the mean."""
    extent, groups, remaining = call.extent, groups_of(block.x), iter(saved)
    y = next(remaining)
    dy, layers = empty_strips(extent, groups, y.shape[2]), NormedFFN(block.norm2, block.ffn)
    shift = None if dmean is None else dmean / (extent.height * extent.width)
    dnorm2, dffn = kernels.ffn_backward(call, grad=dout, shift=shift, y=y, layers=layers, mask=block.masks[1], dy=dy)
    dx = dy if block.x.dim() == 4 else empty(*block.x.shape)
    dgate = None if block.gate is None else empty(*block.gate.shape)
    dnorms, dmixers = [], []
    for mixer, span in each_mixer(block):
        results = list(islice(remaining, len(mixers.saved_shapes(extent, mixer, y.shape[2]))))
        dmixed = empty(*results[0].shape)
        _, dprojection = kernels.norm_linear_backward(
            call, dout=dy[span], x=results[0], linear=mixer.projection, mask=block.masks[0], dx=dmixed
        )
        inner = mixers.backward(call, dmixed, results, mixer)
        dnorm, dfirst = kernels.norm_linear_backward(
            call,
            dshortcut=dy[span],
            dnormed=inner.dnormed,
            dout=inner.dout,
            x=slice_groups(block.x, span),
            gate=slice_groups(block.gate, span),
            norm=from_group(block.norm1, span.start, groups),
            linear=mixer.first,
            dx=slice_groups(dx, span),
            dgate=slice_groups(dgate, span),
        )
        if inner.dpadding is not None and dfirst.bias is not None:
            dfirst = Linear(dfirst.weight, dfirst.bias + inner.dpadding)
        dnorms.append(dnorm)
        dmixers.append(MixerInputs(mixer.form, dfirst, inner.dsecond, dprojection))
    dweights, dbiases, *_ = zip(*dnorms)
    dnorm1 = Norm(torch.cat(dweights), None if block.norm1.bias is None else torch.cat(dbiases))
    return BlockInputs(dx, dgate, (None, None), dnorm1, dmixers, dnorm2, dffn)
