"""Whole NAT and Swin blocks by the Triton kernels, forward and backward."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from ..blocks import DropPathMasks
from ..layers.gate import GATE_OFFSET
from ..ops import backends
from ..ops.mode import Mode
from ..ops.parameters import FeedForward, Norm
from ..ops.triton.operators import Settings
from ..ops.triton.packing import fused_blocks
from ..ops.triton.probes import BLOCKS, Probe, probes_for
from ..ops.triton.shapes import WIDEST_GROUP, Attention, Geometry
from .base import Fusion, PreparedBlocks, equal_runs
from .parts import (
    Block,
    DenseMixer,
    FFNHalf,
    Gate,
    MixerHalf,
    NeighborhoodMixer,
    WindowMixer,
    first_opaque_reason,
    opaque_reason,
)
from .triton_packing import Pieces


class _Form(NamedTuple):
    """The settings that consecutive blocks must share in order to run in one call."""

    geometry: Geometry
    mixer_eps: float
    ffn_eps: float
    scaled: bool
    gated: bool
    training: bool  # drop path takes training's kernels, even with no gradients


def local_attention_of(mixer: NeighborhoodMixer | WindowMixer, groups: int) -> tuple[Attention, int]:
    """Returns the mixer's sizes as the kernels take them, and its dilation or shift."""
    head_size = mixer.proj.weight.shape[1] // mixer.heads
    if isinstance(mixer, WindowMixer):
        return Attention(groups, 0, mixer.heads, head_size, mixer.window, windows=1, grid=0), mixer.shift
    return Attention(groups, 0, mixer.heads, head_size, mixer.kernel_size, windows=0, grid=0), mixer.dilation


def _attention_of(half: MixerHalf) -> tuple[Attention, int]:
    local, global_ = half.local_mixer, half.global_mixer
    attention, step = Attention(0, 0, 0, 0, 0, 0, 0), 1
    if isinstance(local, (NeighborhoodMixer, WindowMixer)):
        attention, step = local_attention_of(local, half.groups - half.global_groups)
    if isinstance(global_, DenseMixer):
        sizes = (attention.local_groups, half.global_groups, global_.heads, global_.head_size)
        attention = Attention(*sizes, attention.size, attention.windows, global_.grid or 0)
    return attention, step


def _mixer_unsupported_reason(half: MixerHalf) -> str | None:
    local, global_ = half.local_mixer, half.global_mixer
    if isinstance(local, DenseMixer):
        return 'the local mixer is ViT attention'
    if global_ is not None:
        if not isinstance(global_, DenseMixer) or global_.heads * global_.head_size != global_.q.weight.shape[1]:
            return "the global mixer is not ViT attention at the groups' width"
        if isinstance(local, (NeighborhoodMixer, WindowMixer)) and local.heads != global_.heads:
            return 'the two mixers differ in heads'
    if half.shortcut_scale is not None:
        return 'the mixer scales its shortcut'
    return _attention_of(half)[0].unsupported_reason()


def ffn_unsupported_reason(half: FFNHalf) -> str | None:
    """Returns why the Triton kernels cannot take this FFN half, or None."""
    if not (isinstance(half.norm, Norm) and isinstance(half.ffn, FeedForward)):
        return opaque_reason(half.norm, half.ffn)
    return f'its groups are wider than {WIDEST_GROUP}' if half.ffn.fc1.weight.shape[1] > WIDEST_GROUP else None


def _form(block: Block, mode: Mode, with_mixer: bool) -> _Form:
    half, norm, ffn, mixer_norm = block.ffn, block.ffn.norm, block.ffn.ffn, block.mixer.norm
    assert isinstance(norm, Norm) and isinstance(ffn, FeedForward)
    width, hidden = ffn.fc1.weight.shape[1], ffn.fc2.weight.shape[1]
    attention = _attention_of(block.mixer)[0] if with_mixer else None
    geometry = Geometry(
        half.groups, width, hidden, not ffn.activation.is_gelu, half.shortcut_scale is not None, attention
    )
    mixer_eps = mixer_norm.eps if with_mixer and isinstance(mixer_norm, Norm) else 0.0
    scaled = half.layer_scale is not None or (with_mixer and block.mixer.layer_scale is not None)
    training = mode.gradients or block.drop_path > 0
    return _Form(geometry, mixer_eps, norm.eps, scaled, isinstance(block.gate, Gate), training)


def _step(block: Block, with_mixer: bool) -> int:
    return _attention_of(block.mixer)[1] if with_mixer else 0


def block_probes(block: Block, mode: Mode, with_mixer: bool) -> list[Probe]:
    """Returns the probes that cover every kernel variant which `FusedRun` may launch for this block."""
    form, step = _form(block, mode, with_mixer), _step(block, with_mixer)
    sizes = form.geometry.to_ints()
    return probes_for(BLOCKS, sizes, mode.compute_dtype, mode.dtype, form.training, step, form.scaled, form.gated)


def structure_unsupported_reason(block: Block) -> str | None:
    """Returns why the kernels cannot take the whole block. They need NAT or Swin, no opaque slot, and narrow groups."""
    reason = first_opaque_reason(block) or ffn_unsupported_reason(block.ffn) or _mixer_unsupported_reason(block.mixer)
    return reason or ('the two halves differ in groups' if block.mixer.groups != block.ffn.groups else None)


def _stacked(masks: Sequence[Tensor | None]) -> Tensor | None:
    """Stacks the masks as rows, with ones for those that are None. Returns None if all are."""
    present = [mask for mask in masks if mask is not None]
    if not present:
        return None
    ones = None if len(present) == len(masks) else torch.ones_like(present[0])
    return torch.cat([ones if mask is None else mask for mask in masks]).view(len(masks), -1)  # type: ignore[misc]


class FusedRun:
    """Consecutive blocks of one form as one operator, or without `with_mixer` their FFN halves.

    A gate that is opaque is left to the caller.
    """

    def __init__(self, blocks: Sequence[Block], mode: Mode, with_mixer: bool) -> None:
        form, steps = _form(blocks[0], mode, with_mixer), [_step(block, with_mixer) for block in blocks]
        constants = form.mixer_eps, form.ffn_eps, GATE_OFFSET
        self._settings = Settings(steps, form.geometry.to_ints(), *constants, mode.compute_dtype)
        self._pieces, self._with_mixer = Pieces(blocks, with_mixer), with_mixer
        self._keep_rates = [1 - block.drop_path for block in blocks]
        self._keep_rates_on_device: Tensor | None = None

    def run(self, masks: Sequence[DropPathMasks], x: Tensor) -> Tensor:
        """Computes the blocks with the given drop-path masks."""
        stacked = _stacked([each for mask in masks for each in (mask.mixer if self._with_mixer else None, mask.ffn)])
        return fused_blocks(x, *self._pieces.tensors(), stacked, self._settings)

    def draw_and_run(self, x: Tensor) -> Tensor:
        """Computes the blocks with the masks that their `draw_masks` would give, in fewer launches."""
        masks = None
        if min(self._keep_rates) < 1:
            if self._keep_rates_on_device is None:
                self._keep_rates_on_device = x.new_tensor(self._keep_rates)[:, None, None]
            masks = x.new_ones(len(self._keep_rates), 2, len(x))
            for pair, keep_rate in zip(masks.unbind(), self._keep_rates):
                if keep_rate < 1:
                    pair.bernoulli_(keep_rate)
            masks = masks.div_(self._keep_rates_on_device).flatten(0, 1)
        return fused_blocks(x, *self._pieces.tensors(), masks, self._settings)


def _runs(blocks: Sequence[Block], mode: Mode) -> list[tuple[slice, FusedRun]]:
    spans = [slice(*span) for span in equal_runs([_form(block, mode, with_mixer=True) for block in blocks])]
    return [(span, FusedRun(blocks[span], mode, with_mixer=True)) for span in spans]


class TritonBlocks(Fusion):
    """Serves training and inference in half precision. Consecutive blocks of one form are one operator."""

    name = 'triton fused blocks'

    def mode_unsupported_reason(self, mode: Mode) -> str | None:
        return backends.triton_layer_unsupported_reason(mode)

    def block_unsupported_reason(self, block: Block, mode: Mode) -> str | None:
        reason = structure_unsupported_reason(block)
        return reason or backends.self_test_failure(mode, block_probes(block, mode, with_mixer=True))

    def run(self, blocks: Sequence[Block], masks: Sequence[DropPathMasks], x: Tensor, mode: Mode) -> Tensor:
        for span, run in _runs(blocks, mode):
            x = run.run(masks[span], x)
        return x

    def prepare(self, blocks: Sequence[Block], mode: Mode) -> PreparedBlocks:
        """Works out the order of the parameters. They are packed anew in each call, so no copy of them goes stale."""
        if mode.compiling:
            return super().prepare(blocks, mode)
        runs = [run for _, run in _runs(blocks, mode)]
        return lambda x: reduce(lambda x, run: run.draw_and_run(x), runs, x)
