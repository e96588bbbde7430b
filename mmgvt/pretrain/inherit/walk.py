"""Walks the student and the donor side by side, a stage at a time, on a fixed number of crops."""

from __future__ import annotations

from typing import Callable, List, Sequence, cast

import torch
from torch import Tensor, nn

from ...blocks import GroupedBlock
from ...errors import InputError
from ...network import GVT
from ...network.architecture import Architecture
from ...network.stage import Stage
from ...ops.triton import self_test
from ...utils.progress import track
from ..donor import Donor
from ..normalizer import Normaliser
from ..read_out import ReadOut
from ..regression import covariance, size_of
from .basis import NARROWEST_GROUP, Basis
from .halves import Goal, fit_ffn_half, fit_mixer_half, make_plain
from .layers import in_batches, standardised
from .sources import Choices, attention_source, ffn_source, sample_of
from .stems import fit_downsampler, fit_tokenizer

TOKENS = (32768, 49152, 24576, 12288)  # that each stage of GVT-Tiny is fitted on. Narrower students need fewer.
_TINY_WIDTH = 128
_FEWEST_CROPS = 32  # up to 224 pixels. Wide attention gives each crop nearly one value, so its tokens count as one.
_TOKENS_FOR_BASIS = 8192
_PIXELS_AT_ONCE = 1 << 18
_CROPS_FOR_READING = 8
_MOST_SOURCES = 3  # of the donor's blocks, that one block of a shallower student chooses from

Crops = Callable[[int], Tensor]  # draws that many new crops, as (B, channels, size, size) pixels


def crops_needed(student: Architecture, size: int, effort: float = 1.0) -> list[int]:
    """For each stage, how many crops of this side it is fitted on."""
    share = effort * min(1.0, student.embed_dims / _TINY_WIDTH)
    counts = [round(share * tokens / (size / (4 << stage)) ** 2) for stage, tokens in enumerate(TOKENS)]
    fewest = max(2, min(_FEWEST_CROPS, _FEWEST_CROPS * 224**2 // size**2))
    return [max(fewest, *counts[: stage + 1]) for stage in range(len(counts))]


@torch.no_grad()
def fit_to_donor(
    student: GVT, normalise: Normaliser, donor: Donor, crops: Crops, counts: Sequence[int]
) -> list[ReadOut]:
    """Sets the weights of a new `student`, whose images `normalise` prepares. `counts` is from `crops_needed`.

    Returns a read-out of the donor's map for each of the student's.
    """
    groups, read_outs = student.architecture.grouping.groups, []
    if student.architecture.embed_dims < NARROWEST_GROUP * groups:
        raise InputError(f'To inherit, each group needs {NARROWEST_GROUP} channels or more')
    student.eval().donor = donor.credit
    self_test.expect_float32(next(student.parameters()).device)
    pixels = crops(counts[0])
    images, donor_images = normalise(pixels), donor.normalise(pixels)
    at_once = max(1, _PIXELS_AT_ONCE // pixels.shape[2:].numel())
    if _is_its_like(student, donor.network):
        student.load_state_dict(donor.network.state_dict())
        return read_outs_of(student, normalise, donor, crops, counts[-1])
    ours, theirs = images, in_batches(donor.network.tokenize, donor_images)
    for index, (stage, donor_stage) in enumerate(zip(_stages(student), _stages(donor.network))):
        own_parts, their_parts = [ours], [in_batches(donor_stage.downsample, theirs)]
        for start in track(
            range(len(ours), counts[index], at_once), f'Stage {index + 1}: reading {counts[index]} crops'
        ):
            pixels = crops(min(at_once, counts[index] - start))
            own_parts.append(_through(student, normalise(pixels), index))
            their_parts.append(donor_stage.downsample(_through(donor.network, donor.normalise(pixels), index)))
        ours, theirs = torch.cat(own_parts), torch.cat(their_parts)
        del own_parts, their_parts

        width = student.architecture.channels(index) // groups
        basis = _basis(donor_stage, sample_of(theirs, _TOKENS_FOR_BASIS), groups, width)
        if index:
            fit_downsampler(stage.downsample, ours, basis.target(theirs), donor_stage.downsample)
        else:
            fit_tokenizer(student.stem, images, donor.network.stem, donor_images, basis.target(theirs))
        ours = in_batches(stage.downsample if index else student.tokenize, ours)
        ours, theirs = _fit_blocks(stage, donor_stage, ours, theirs, basis, f'Stage {index + 1}: fitting')
        if index in student.out_indices:
            own_norm, their_norm = (getattr(network, f'norm{index}') for network in (student, donor.network))
            read_outs.append(ReadOut.fit(standardised(own_norm, ours), nn.LayerNorm.forward(their_norm, theirs)))
    return read_outs


@torch.no_grad()
def read_outs_of(student: GVT, normalise: Normaliser, teacher: nn.Module, crops: Crops, count: int) -> list[ReadOut]:
    """For a student as it stands. Each stage keeps only the tokens that its regression needs."""
    kept: list[list[tuple[Tensor, Tensor]]] = [[] for _ in student.out_indices]
    for start in range(0, count, _CROPS_FOR_READING):
        pixels = crops(min(_CROPS_FOR_READING, count - start))
        for pairs, ours, theirs in zip(kept, student(normalise(pixels)), teacher(pixels)):
            if len(pairs) * _CROPS_FOR_READING * ours.shape[2:].numel() < TOKENS[-1]:
                pairs.append((ours.permute(0, 2, 3, 1), theirs.permute(0, 2, 3, 1)))
    return [ReadOut.fit(*map(torch.cat, zip(*pairs))) for pairs in kept]


def _stages(network: GVT) -> list[Stage]:
    return cast(List[Stage], list(network.stages))


def _blocks(stage: Stage) -> list[GroupedBlock]:
    return cast(List[GroupedBlock], list(stage.blocks))


def _is_its_like(student: GVT, donor: GVT) -> bool:
    """Whether the student can simply take the donor's weights."""
    shapes = [{key: tensor.shape for key, tensor in network.state_dict().items()} for network in (student, donor)]
    return shapes[0] == shapes[1] and student.architecture.block == donor.architecture.block


def _through(network: GVT, images: Tensor, stages: int) -> Tensor:
    x = network.tokenize(images)
    for stage in network.stages[:stages]:
        x = stage(x)
    return x


def _basis(donor_stage: Stage, state: Tensor, groups: int, width: int) -> Basis:
    states, readers = [], []
    for block in _blocks(donor_stage):
        middle = in_batches(block.mixer_half, state)
        states += [state, middle]
        for layer, norm in ('local_mixer.qkv', 'norm1'), ('ffn.fc1', 'norm2'):
            readers.append(block.get_parameter(f'{layer}.weight') * block.get_parameter(f'{norm}.weight'))
        state = in_batches(block.ffn_half, middle)
    # The stage's output counts for as much as one layer of each block. Its channels count alike.
    output = torch.diag((covariance(state / size_of(state)).diagonal() + 1e-4) ** -0.5)
    depth = len(donor_stage.blocks)
    return Basis(states + [state] * depth, readers + [output] * depth, groups, width)


def _shares(blocks: list[GroupedBlock], steps: int) -> list[list[GroupedBlock]]:
    """The blocks, cut into `steps` runs of about equal length."""
    return [blocks[step * len(blocks) // steps : (step + 1) * len(blocks) // steps] for step in range(steps)]


def _fit_blocks(
    stage: Stage, donor_stage: Stage, ours: Tensor, theirs: Tensor, basis: Basis, title: str
) -> tuple[Tensor, Tensor]:
    """Returns both stages' outputs. In each step, one block of the shallower stands for a few of the deeper."""
    steps = min(len(stage.blocks), len(donor_stage.blocks))
    pairs = list(zip(_shares(_blocks(stage), steps), _shares(_blocks(donor_stage), steps)))
    decay = 1.0  # the open gates shrink the stream a little, and the targets go along with that
    for own_blocks, their_blocks in track(pairs, title):
        attentions, ffns = [], []
        for place, block in enumerate(their_blocks):
            middle = in_batches(block.mixer_half, theirs)
            if place < _MOST_SOURCES:
                attentions.append(attention_source(block, theirs))
                ffns.append(ffn_source(block, middle))
            if place == 0:
                mixer_target, mixer_scales = basis.target(middle), 1 / size_of(middle)
            theirs = in_batches(block.ffn_half, middle)
        target, scales, heads, units = basis.target(theirs), 1 / size_of(theirs), Choices(), Choices()
        for block in own_blocks:
            make_plain(block)
            weight = decay * basis.weight
            ours = fit_mixer_half(block, ours, Goal(attentions, heads, weight, decay * mixer_target, mixer_scales))
            ours = fit_ffn_half(block, ours, Goal(ffns, units, weight, decay * target, scales))
            mixer_target, mixer_scales = target, scales  # a further block takes further heads and units
            if block.gate is not None:
                ours, decay = block.gate(ours), decay * float(block.gate.scale(ours[:1, 0, 0]).mean())
    return ours, theirs
