"""Fits the student to the donor, one stage after another, on a fixed number of crops."""

from __future__ import annotations

from typing import List, Sequence, cast

import torch
from torch import Tensor, nn

from ...blocks import GroupedBlock
from ...errors import InputError
from ...network import GVT
from ...network.architecture import STAGES, Architecture
from ...network.stage import Stage
from ...ops.triton import self_test
from ...utils.progress import track
from ..crops import CropSource
from ..donor import Donor
from ..normalizer import Normalizer
from ..regression import Readout, covariance, token_rms
from .basis import MIN_GROUP_WIDTH, Basis
from .donor_layers import Selector, donor_attention, donor_ffn, subsample
from .layers import in_batches, standardize_norm
from .stems import fit_downsampler, fit_tokenizer
from .sublayers import FitTarget, fit_ffn, fit_mixer, neutralize_extras

TOKENS_PER_STAGE = (32768, 49152, 24576, 12288)  # to fit GVT-Tiny on. Narrower students need fewer.
_TINY_WIDTH = 128
_MIN_CROPS = 32  # up to 224 pixels. Wide attention gives each crop nearly one value, so its tokens count as one.
_TOKENS_FOR_BASIS = 8192
_PIXELS_AT_ONCE = 1 << 18
_READOUT_BATCH_SIZE = 8
_MAX_DONOR_BLOCKS = 3  # that one block of a shallower student chooses from


def crops_needed(student: Architecture, size: int, effort: float = 1.0) -> list[int]:
    """Returns how many crops of `size` x `size` pixels each stage is fitted on."""
    share = effort * min(1.0, student.embed_dims / _TINY_WIDTH)
    counts = [round(share * tokens / (size / (4 << stage)) ** 2) for stage, tokens in enumerate(TOKENS_PER_STAGE)]
    min_crops = max(2, min(_MIN_CROPS, _MIN_CROPS * 224**2 // size**2))
    return [max(min_crops, *counts[: stage + 1]) for stage in range(len(counts))]


@torch.no_grad()
def fit_to_donor(
    student: GVT,
    normalize: Normalizer,
    donor: Donor,
    crops: CropSource,
    counts: Sequence[int],
    sensitivity: Sequence[Tensor | None] = (None,) * STAGES,
) -> list[Readout]:
    """Sets the weights of a new `student`, whose images `normalize` prepares. `counts` is from `crops_needed`.

    `sensitivity` tells `Basis` what a task needs of each stage. Returns a readout of the donor's map for each of the
    student's.
    """
    groups, readouts = student.architecture.grouping.groups, []
    if student.architecture.embed_dims < MIN_GROUP_WIDTH * groups:
        raise InputError(f'To inherit, each group needs {MIN_GROUP_WIDTH} channels or more')
    student.eval().donor = donor.credit
    self_test.expect_float32(next(student.parameters()).device)
    pixels = crops(counts[0])
    images, donor_images = normalize(pixels), donor.normalize(pixels)
    batch_size = max(1, _PIXELS_AT_ONCE // pixels.shape[2:].numel())
    if _has_same_structure(student, donor.network):
        student.load_state_dict(donor.network.state_dict())
        return fit_readouts(student, normalize, donor, crops, counts[-1])
    x, donor_x = images, in_batches(donor.network.tokenize, donor_images)  # the input of each network's next stage
    for index in range(STAGES):
        stage, donor_stage = cast(Stage, student.stages[index]), cast(Stage, donor.network.stages[index])
        parts, donor_parts = [x], [in_batches(donor_stage.downsample, donor_x)]
        title = f'Stage {index + 1}'
        for start in track(range(len(x), counts[index], batch_size), f'{title}: reading {counts[index]} crops'):
            pixels = crops(min(batch_size, counts[index] - start))
            parts.append(_run_stages(student, normalize(pixels), index))
            donor_parts.append(donor_stage.downsample(_run_stages(donor.network, donor.normalize(pixels), index)))
        x, donor_x = torch.cat(parts), torch.cat(donor_parts)
        del parts, donor_parts

        width = student.architecture.channels(index) // groups
        basis = _choose_basis(donor_stage, subsample(donor_x, _TOKENS_FOR_BASIS), groups, width, sensitivity[index])
        if index:
            fit_downsampler(stage.downsample, x, basis.target(donor_x), donor_stage.downsample)
        else:
            fit_tokenizer(student.stem, images, donor.network.stem, donor_images, basis.target(donor_x))
        x = in_batches(stage.downsample if index else student.tokenize, x)
        x, donor_x = _fit_blocks(stage, donor_stage, x, donor_x, basis, f'{title}: fitting')
        if index in student.out_indices:
            norm, donor_norm = (getattr(network, f'norm{index}') for network in (student, donor.network))
            readouts.append(Readout.fit(standardize_norm(norm, x), nn.LayerNorm.forward(donor_norm, donor_x)))
    return readouts


@torch.no_grad()
def fit_readouts(student: GVT, normalize: Normalizer, donor: Donor, crops: CropSource, count: int) -> list[Readout]:
    """Fits a readout to each output of a student, and leaves the student as it is."""
    kept: list[list[tuple[Tensor, Tensor]]] = [[] for _ in student.out_indices]
    for start in range(0, count, _READOUT_BATCH_SIZE):
        pixels = crops(min(_READOUT_BATCH_SIZE, count - start))
        for pairs, student_map, donor_map in zip(kept, student(normalize(pixels)), donor(pixels)):
            tokens = len(pairs) * _READOUT_BATCH_SIZE * student_map.shape[2:].numel()
            if tokens < TOKENS_PER_STAGE[-1]:  # to save memory
                pairs.append((student_map.permute(0, 2, 3, 1), donor_map.permute(0, 2, 3, 1)))
    return [Readout.fit(*map(torch.cat, zip(*pairs))) for pairs in kept]


def _blocks(stage: Stage) -> list[GroupedBlock]:
    return cast(List[GroupedBlock], list(stage.blocks))


def _has_same_structure(student: GVT, donor: GVT) -> bool:
    """Returns whether the student can simply take the donor's weights."""
    shapes = [{key: tensor.shape for key, tensor in network.state_dict().items()} for network in (student, donor)]
    return shapes[0] == shapes[1] and student.architecture.block == donor.architecture.block


def _run_stages(network: GVT, images: Tensor, stages: int) -> Tensor:
    x = network.tokenize(images)
    for stage in network.stages[:stages]:
        x = stage(x)
    return x


def _choose_basis(donor_stage: Stage, state: Tensor, groups: int, width: int, sensitivity: Tensor | None) -> Basis:
    states, readers = [], []
    for block in _blocks(donor_stage):
        middle = in_batches(block.mixer_half, state)
        states += [state, middle]
        for layer, norm in ('local_mixer.qkv', 'norm1'), ('ffn.fc1', 'norm2'):
            readers.append(block.get_parameter(f'{layer}.weight') * block.get_parameter(f'{norm}.weight'))
        state = in_batches(block.ffn_half, middle)
    # The stage's output counts for as much as one layer of each block. Its channels count alike.
    output = torch.diag((covariance(state / token_rms(state)).diagonal() + 1e-4) ** -0.5)
    depth = len(donor_stage.blocks)
    return Basis(states + [state] * depth, readers + [output] * depth, groups, width, sensitivity)


def _split_evenly(blocks: list[GroupedBlock], steps: int) -> list[list[GroupedBlock]]:
    """Cuts the blocks into `steps` lists of about equal length."""
    return [blocks[step * len(blocks) // steps : (step + 1) * len(blocks) // steps] for step in range(steps)]


def _fit_blocks(
    stage: Stage, donor_stage: Stage, x: Tensor, donor_x: Tensor, basis: Basis, title: str
) -> tuple[Tensor, Tensor]:
    """Fits a stage's blocks, and returns both stages' outputs. A block of the shallower may stand for several."""
    steps = min(len(stage.blocks), len(donor_stage.blocks))
    pairs = list(zip(_split_evenly(_blocks(stage), steps), _split_evenly(_blocks(donor_stage), steps)))
    decay = 1.0  # the open gates shrink the stream a little, and the targets go along with that
    for student_blocks, donor_blocks in track(pairs, title):
        attentions, ffns = [], []
        for index, block in enumerate(donor_blocks):
            middle = in_batches(block.mixer_half, donor_x)
            if index < _MAX_DONOR_BLOCKS:
                attentions.append(donor_attention(block, donor_x))
                ffns.append(donor_ffn(block, middle))
            if index == 0:
                mixer_target, mixer_scales = basis.target(middle), 1 / token_rms(middle)
            donor_x = in_batches(block.ffn_half, middle)
        target, scales, heads, units = basis.target(donor_x), 1 / token_rms(donor_x), Selector(), Selector()
        for block in student_blocks:
            neutralize_extras(block)
            weight = decay * basis.weight
            x = fit_mixer(block, x, FitTarget(attentions, heads, weight, decay * mixer_target, mixer_scales))
            x = fit_ffn(block, x, FitTarget(ffns, units, weight, decay * target, scales))
            mixer_target, mixer_scales = target, scales  # a further block takes further heads and units
            if block.gate is not None:
                x, decay = block.gate(x), decay * float(block.gate.scale(x[:1, 0, 0]).mean())
    return x, donor_x
