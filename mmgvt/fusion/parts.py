"""What a fusion may know of a block: each slot's parameters and settings, or that the slot is opaque.

A typed part is a promise. Its module computes exactly the formula named here, and its tensors are dense, of the stated
shapes, and of the input's type and device.
"""

from __future__ import annotations

from typing import Callable, NamedTuple, Union

from torch import Tensor

from ..blocks import DropPathMasks

Layer = Callable[[Tensor], Tensor]


class Opaque(NamedTuple):
    """A slot that only its own module can compute."""

    plain: Layer
    reason: str


class Linear(NamedTuple):
    """One linear layer per group."""

    weight: Tensor  # (groups * out, in)
    bias: Tensor | None


class Norm(NamedTuple):
    """A LayerNorm over each group's own channels."""

    weight: Tensor  # (groups * width,)
    bias: Tensor | None
    eps: float
    plain: Layer


class NeighborhoodMixer(NamedTuple):
    """Neighbourhood attention with a position bias."""

    qkv: Linear
    table: Tensor  # (groups * heads, 2 * kernel_size - 1, 2 * kernel_size - 1)
    proj: Linear
    heads: int
    kernel_size: int
    dilation: int
    plain: Layer
    pads_small_maps: bool  # which makes no difference to the map that was described


class WindowMixer(NamedTuple):
    """Swin's attention in shifted windows."""

    qkv: Linear
    table: Tensor  # ((2 * window - 1) ** 2, groups * heads)
    proj: Linear
    heads: int
    window: int
    shift: int
    plain: Layer
    pads_small_maps: bool  # which makes no difference to the map that was described


class DenseMixer(NamedTuple):
    """ViT attention to keys that are pooled to at most `grid` x `grid`."""

    q: Linear
    kv: Linear
    proj: Linear
    heads: int
    head_size: int
    grid: int | None
    plain: Layer


Mixer = Union[NeighborhoodMixer, WindowMixer, DenseMixer, Opaque]


class StarReLU(NamedTuple):
    """scale * relu(x) ** 2 + bias, with one pair of scalars per group."""

    scale: Tensor
    bias: Tensor


class FeedForward(NamedTuple):
    """fc2(act(fc1(x))), where the activation is the exact GELU unless there is a `star_relu`."""

    fc1: Linear
    fc2: Linear
    star_relu: StarReLU | None
    plain: Layer


class Gate(NamedTuple):
    """x * sigmoid(weight @ mean(x) + bias + GATE_OFFSET)."""

    weight: Tensor
    bias: Tensor
    plain: Layer


class MixerHalf(NamedTuple):
    """x += position(x); then shortcut_scale * x + layer_scale * mask * mixers(norm(x))."""

    groups: int
    global_groups: int  # the last ones
    position: Opaque | None
    norm: Norm | Opaque
    local_mixer: Mixer | None
    global_mixer: Mixer | None
    layer_scale: Tensor | None
    shortcut_scale: Tensor | None
    plain: Callable[[Tensor, Tensor | None], Tensor]  # the whole half by its modules, from x and the mask


class FFNHalf(NamedTuple):
    """shortcut_scale * x + layer_scale * mask * ffn(norm(x))."""

    groups: int
    norm: Norm | Opaque
    ffn: FeedForward | Opaque
    layer_scale: Tensor | None
    shortcut_scale: Tensor | None
    plain_branch: Layer  # ffn(norm(x)) by its modules
    # How many rows up and down the branch looks, if it is wholly made of layers known to look no further.
    reach: int | None
    hidden_channels: int  # of all groups; 0 if `reach` is None


class Block(NamedTuple):
    """The two halves, then the gate."""

    mixer: MixerHalf
    ffn: FFNHalf
    gate: Gate | Opaque | None
    drop_path: float  # 0 unless the block is training
    draw_masks: Callable[[Tensor], DropPathMasks]


class Convolution(NamedTuple):
    """A dense 3x3 convolution of stride 2, with one pixel of zero padding."""

    weight: Tensor
    bias: Tensor


class ConvStem(NamedTuple):
    """norm(second(first(images))), with the norm on channels-last maps."""

    first: Convolution
    second: Convolution
    norm: Layer


def opaque_reason(*parts: object) -> str | None:
    """The reason of the first of `parts` that is opaque, if any is."""
    for part in parts:
        if isinstance(part, Opaque):
            return part.reason
    return None


def first_opaque_reason(block: Block) -> str | None:
    """`opaque_reason` of all the slots of a block."""
    mixer, ffn = block.mixer, block.ffn
    slots = mixer.position, mixer.norm, mixer.local_mixer, mixer.global_mixer, ffn.norm, ffn.ffn, block.gate
    return opaque_reason(*slots)
