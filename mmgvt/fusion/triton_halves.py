"""The halves around any mixer by the Triton kernels, forward and backward.

This serves what `triton_blocks` cannot: the other base blocks, edited blocks, and groups so wide that cuBLAS should
multiply their matrices. Each slot takes a kernel if there is one for it, and else its module.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..blocks import DropPathMasks
from ..layers import split_groups
from ..ops import backends
from ..ops.mode import Mode
from ..ops.parameters import Norm
from ..ops.triton import operators
from ..ops.triton.probes import ATTENTION, NORM, Probe, probes_for
from ..ops.triton.shapes import WIDEST_NORM
from .parts import Block, FFNHalf, Mixer, MixerHalf, Opaque, WindowMixer
from .slotwise import SlotwiseFusion
from .triton_blocks import FusedRun, block_probes, ffn_unsupported_reason, local_attention_of
from .triton_packing import bias_of, table_of


def _still_fits(x: Tensor, norm: Norm | Opaque) -> bool:
    """Returns whether `norm` is known and fits `x`, which an opaque slot may have changed since the description."""
    return isinstance(norm, Norm) and backends.is_plain_weight(norm.weight, x.shape[3:], x)


def window_attention(mixer: WindowMixer, x: Tensor) -> Tensor:
    """Computes Swin's mixer on (B, H, W, groups, width): attention by the kernels, and the linear layers by torch."""
    images, height, width, groups, _ = x.shape
    attention, shift = local_attention_of(mixer, groups)
    tokens, padding = x.flatten(0, 2), images * attention.padding(height, width)
    if padding:
        tokens = F.pad(tokens, (0, 0, 0, 0, 0, padding))
    qkv = ops.grouped_linear(tokens, *mixer.qkv, groups, backend='torch').flatten(1)
    mixed = operators.local_attention(qkv, table_of(mixer), (images, height, width), attention, shift)
    return ops.grouped_linear(mixed.view(x.shape), *mixer.proj, groups, backend='torch')


def _norm_probes(norm: Norm | Opaque, groups: int, mode: Mode) -> list[Probe]:
    if not isinstance(norm, Norm) or len(norm.weight) // groups > WIDEST_NORM:
        return []
    return probes_for(NORM, (groups, len(norm.weight) // groups), mode.compute_dtype, mode.dtype, mode.gradients)


def half_probes(block: Block, mode: Mode) -> list[Probe]:
    """Returns the probes that cover every kernel variant which `TritonHalves` itself may launch for this block."""
    half, dtype = block.mixer, mode.compute_dtype
    probes = _norm_probes(half.norm, half.groups, mode)
    for mixer, groups in (half.local_mixer, half.groups - half.global_groups), (half.global_mixer, half.global_groups):
        if isinstance(mixer, WindowMixer):
            attention, shift = local_attention_of(mixer, groups)
            if not attention.unsupported_reason():
                probes += probes_for(ATTENTION, attention, dtype, dtype, mode.gradients, shift)
    if ffn_unsupported_reason(block.ffn):
        return probes + _norm_probes(block.ffn.norm, block.ffn.groups, mode)
    return probes + block_probes(block, mode, with_mixer=False)


class TritonHalves(SlotwiseFusion):
    """Serves training and inference in half precision."""

    name = 'triton fused halves'

    def mode_unsupported_reason(self, mode: Mode) -> str | None:
        return backends.triton_layer_unsupported_reason(mode)

    def block_unsupported_reason(self, block: Block, mode: Mode) -> str | None:
        return backends.self_test_failure(mode, half_probes(block, mode))

    def norm(self, half: MixerHalf | FFNHalf, x: Tensor, mode: Mode) -> Tensor:
        norm, groups = half.norm, half.groups
        if not (isinstance(norm, Norm) and _still_fits(x, norm) and x.shape[3] // groups <= WIDEST_NORM):
            return super().norm(half, x, mode)
        normed = operators.grouped_norm(x, norm.weight, bias_of(norm), groups, norm.eps, mode.compute_dtype)
        return split_groups(normed, groups)

    def mixer(self, mixer: Mixer, x: Tensor) -> Tensor:
        if isinstance(mixer, WindowMixer) and not local_attention_of(mixer, x.shape[3])[0].unsupported_reason():
            return window_attention(mixer, x)
        return mixer.module(x)  # neighbourhood attention finds its kernel by itself, as a leaf operator

    def ffn_half_and_gate(self, block: Block, x: Tensor, masks: DropPathMasks, mode: Mode) -> Tensor:
        if ffn_unsupported_reason(block.ffn) or not _still_fits(x, block.ffn.norm):
            return super().ffn_half_and_gate(block, x, masks, mode)
        x = FusedRun([block], mode, with_mixer=False).run([masks], x)  # which applies any gate but an opaque one
        return block.gate.module(x) if isinstance(block.gate, Opaque) else x
