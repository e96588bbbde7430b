"""What a fusion may know of a block: each slot's parameters and settings, or that the slot is opaque.

A typed part is a promise. Its module computes exactly the formula named here, and its tensors are dense, of the stated
shapes, and of the input's type and device.
"""

from __future__ import annotations

from typing import Callable, NamedTuple, Union

from torch import Tensor

from ..blocks import DropPathMasks
from ..ops.parameters import Activation, FeedForward, Linear, Norm

Layer = Callable[[Tensor], Tensor]


class Opaque(NamedTuple):
    """A slot that a plain transformer does not have. Only its module can compute it, unless its `layers` are known."""

    module: Layer
    reason: str
    layers: Depthwise | FixedNorm | SeparableMixer | ConvFeedForward | None = None


class NeighborhoodMixer(NamedTuple):
    """Neighbourhood attention with a position bias."""

    qkv: Linear
    table: Tensor  # (groups * heads, 2 * kernel_size - 1, 2 * kernel_size - 1)
    proj: Linear
    heads: int
    kernel_size: int
    dilation: int
    module: Layer
    pads_small_maps: bool  # the map that was described is too large for it to matter


class WindowMixer(NamedTuple):
    """Swin's attention in shifted windows."""

    qkv: Linear
    table: Tensor  # ((2 * window - 1) ** 2, groups * heads)
    proj: Linear
    heads: int
    window: int
    shift: int
    module: Layer
    pads_small_maps: bool  # the map that was described is too large for it to matter


class DenseMixer(NamedTuple):
    """ViT attention to keys that are pooled to at most `grid` x `grid`."""

    q: Linear
    kv: Linear
    proj: Linear
    heads: int
    head_size: int
    grid: int | None
    module: Layer


Mixer = Union[NeighborhoodMixer, WindowMixer, DenseMixer, Opaque]


class Depthwise(NamedTuple):
    """A depthwise convolution of stride 1 with an odd side, padded with zeros to keep the map's size."""

    weight: Tensor  # (channels, 1, side, side)
    bias: Tensor | None


class FixedNorm(NamedTuple):
    """A batch norm in evaluation mode."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    eps: float


class SeparableMixer(NamedTuple):
    """CAFormer's mixer, which computes proj(conv(star_relu(expand(x))))."""

    expand: Linear
    star_relu: Activation
    conv: Depthwise
    proj: Linear


class ConvFeedForward(NamedTuple):
    """STViT's FFN, which computes h = GELU(fc1(x)), and then fc2(h + conv(h))."""

    fc1: Linear
    conv: Depthwise
    fc2: Linear


class Gate(NamedTuple):
    """The gate, which computes x * sigmoid(weight @ mean(x) + bias + GATE_OFFSET)."""

    weight: Tensor
    bias: Tensor
    module: Layer


class MixerHalf(NamedTuple):
    """A block's first half: x += position(x), and then shortcut_scale * x + layer_scale * mask * mixers(norm(x))."""

    groups: int
    global_groups: int  # the last ones
    position: Opaque | None
    norm: Norm | Opaque
    local_mixer: Mixer | None
    global_mixer: Mixer | None
    layer_scale: Tensor | None
    shortcut_scale: Tensor | None
    norm_module: Layer


class FFNHalf(NamedTuple):
    """A block's second half: shortcut_scale * x + layer_scale * mask * ffn(norm(x))."""

    groups: int
    norm: Norm | Opaque
    ffn: FeedForward | Opaque
    layer_scale: Tensor | None
    shortcut_scale: Tensor | None
    norm_module: Layer
    ffn_module: Layer
    reach: int | None  # how many rows up and down an output depends on, or None if that is not known
    hidden_channels: int  # of all groups; 0 if `reach` is None


class Block(NamedTuple):
    """A `GroupedBlock`: the two halves, and then the gate."""

    mixer: MixerHalf
    ffn: FFNHalf
    gate: Gate | Opaque | None
    drop_path: float  # 0 unless the block is training
    draw_masks: Callable[[Tensor], DropPathMasks]


class Convolution(NamedTuple):
    """A dense convolution with a square kernel, padded with zeros."""

    weight: Tensor
    bias: Tensor | None
    stride: int
    padding: int


class Resampler(NamedTuple):
    """A tokenizer or a downsampler: one convolution or two in a row, then a norm over all the channels."""

    convolutions: tuple[Convolution, ...]
    norm: Norm | Opaque
    norm_module: Layer
    multiple: int = 1  # the input is first padded to one, at the bottom and right


def opaque_reason(*parts: object) -> str | None:
    """Returns the reason of the first of `parts` that is opaque, or None."""
    for part in parts:
        if isinstance(part, Opaque):
            return part.reason
    return None


def _slots(block: Block) -> tuple[object, ...]:
    mixer, ffn = block.mixer, block.ffn
    return mixer.position, mixer.norm, mixer.local_mixer, mixer.global_mixer, ffn.norm, ffn.ffn, block.gate


def first_opaque_reason(block: Block) -> str | None:
    """Returns the reason of the block's first opaque slot, or None."""
    return opaque_reason(*_slots(block))


def unknown_reason(*parts: object) -> str | None:
    """Returns the reason of the first of `parts` that is opaque and whose layers are not known, or None."""
    return opaque_reason(*[part for part in parts if isinstance(part, Opaque) and part.layers is None])


def runs_unknown_code(block: Block) -> bool:
    """Returns whether the block has a slot whose module could have any side effect."""
    return unknown_reason(*_slots(block)) is not None
