"""The halves around any mixer by the Triton kernels, forward and backward.

It serves what `triton_blocks` cannot: the other base blocks, edited blocks, and groups so wide that cuBLAS should
multiply their matrices. Each slot takes a kernel if there is one for it, and else its own module.
"""

from __future__ import annotations

from typing import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..blocks import DropPathMasks
from ..layers import add_branch, split_groups
from ..ops import backends
from ..ops.mode import Mode
from ..ops.triton import operators
from ..ops.triton.probes import ATTENTION, NORM, Probe, probes_for
from ..ops.triton.shapes import WIDEST_NORM
from .base import Fusion
from .parts import Block, Gate, Mixer, MixerHalf, Norm, Opaque, WindowMixer
from .triton_blocks import FusedRun, block_probes, ffn_refusal, local_attention_of
from .triton_packing import bias_of, table_of


def _still_fits(x: Tensor, norm: Norm | Opaque) -> bool:
    """An opaque slot may have changed the map since the block was described."""
    return isinstance(norm, Norm) and backends.is_plain_weight(norm.weight, x.shape[3:], x)


def _normed(norm: Norm | Opaque, x: Tensor, groups: int, mode: Mode) -> Tensor:
    if isinstance(norm, Norm) and _still_fits(x, norm) and x.shape[3] // groups <= WIDEST_NORM:
        return split_groups(
            operators.grouped_norm(x, norm.weight, bias_of(norm), groups, norm.eps, mode.compute_dtype), groups
        )
    return norm.plain(split_groups(x, groups))


def window_attention(mixer: WindowMixer, x: Tensor) -> Tensor:
    """Swin's mixer on (B, H, W, groups, width), with its attention by the kernels and its linear layers by torch."""
    images, height, width, groups, _ = x.shape
    attention, shift = local_attention_of(mixer, groups)
    tokens, padding = x.flatten(0, 2), images * attention.padding(height, width)
    if padding:
        tokens = F.pad(tokens, (0, 0, 0, 0, 0, padding))
    qkv = ops.grouped_linear(tokens, *mixer.qkv, groups, backend='torch').flatten(1)
    mixed = operators.local_attention(qkv, table_of(mixer), (images, height, width), attention, shift)
    return ops.grouped_linear(mixed.view(x.shape), *mixer.proj, groups, backend='torch')


def _mixed(mixer: Mixer, x: Tensor) -> Tensor:
    """On (B, H, W, groups, width). Neighbourhood attention finds its kernel by itself, as a leaf operator."""
    if isinstance(mixer, WindowMixer) and not local_attention_of(mixer, x.shape[3])[0].refusal():
        return window_attention(mixer, x)
    return mixer.plain(x)


def _mixer_half(half: MixerHalf, x: Tensor, mask: Tensor | None, mode: Mode) -> Tensor:
    if half.position is not None:
        x = x + half.position.plain(x)
    normed = _normed(half.norm, x, half.groups, mode)
    mixers = [mixer for mixer in (half.local_mixer, half.global_mixer) if mixer is not None]
    if len(mixers) == 1:
        branch = _mixed(mixers[0], normed).flatten(3)
    else:
        parts = normed.split([half.groups - half.global_groups, half.global_groups], 3)
        branch = torch.cat([_mixed(mixer, part).flatten(3) for mixer, part in zip(mixers, parts)], 3)
    return add_branch(x, branch, half.shortcut_scale, half.layer_scale, mask)


def _norm_probes(norm: Norm | Opaque, groups: int, mode: Mode) -> list[Probe]:
    if not isinstance(norm, Norm) or len(norm.weight) // groups > WIDEST_NORM:
        return []
    return probes_for(NORM, (groups, len(norm.weight) // groups), mode.compute_dtype, mode.dtype, mode.gradients)


def half_probes(block: Block, mode: Mode) -> list[Probe]:
    """The probes that cover every kernel variant which `TritonHalves` itself may launch for this block."""
    half, dtype = block.mixer, mode.compute_dtype
    probes = _norm_probes(half.norm, half.groups, mode)
    for mixer, groups in (half.local_mixer, half.groups - half.global_groups), (half.global_mixer, half.global_groups):
        if isinstance(mixer, WindowMixer):
            attention, shift = local_attention_of(mixer, groups)
            probes += (
                [] if attention.refusal() else probes_for(ATTENTION, attention, dtype, dtype, mode.gradients, shift)
            )
    if ffn_refusal(block.ffn):
        return probes + _norm_probes(block.ffn.norm, block.ffn.groups, mode)
    return probes + block_probes(block, mode, with_mixer=False)


class TritonHalves(Fusion):
    """Serves training and inference in half precision."""

    name = 'triton fused halves'

    def mode_refusal(self, mode: Mode) -> str | None:
        """It needs the Triton kernels and half precision."""
        return backends.triton_layer_refusal(mode)

    def block_refusal(self, block: Block, mode: Mode) -> str | None:
        """It takes any block that has been described, once the kernels for it have passed their self-test."""
        return backends.self_test_refusal(mode, half_probes(block, mode))

    def run(self, blocks: Sequence[Block], masks: Sequence[DropPathMasks], x: Tensor, mode: Mode) -> Tensor:
        """The block's own `forward`, slot by slot."""
        for block, mask in zip(blocks, masks):
            x, half, gate = _mixer_half(block.mixer, x, mask.mixer, mode), block.ffn, block.gate
            if ffn_refusal(half) is None and _still_fits(x, half.norm):
                x = FusedRun([block], mode, with_mixer=False).run([mask], x)
                gate = None if isinstance(gate, Gate) else gate
            else:
                branch = half.ffn.plain(_normed(half.norm, x, half.groups, mode)).flatten(3)
                x = add_branch(x, branch, half.shortcut_scale, half.layer_scale, mask.ffn)
            if gate is not None:
                x = gate.plain(x)
        return x
