"""Gives a student the teacher's neck and heads, with the map between the two backbones folded into their weights."""

from __future__ import annotations

from typing import Iterable, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...mm.config_nodes import type_name
from ..regression import ridge

_TOKENS_PER_CHANNEL, _MIN_TOKENS = 8, 8192  # on which each map is fitted
_TOKENS_PER_BATCH = 1024
_PENALTY = 0.01  # of the ridge regression, as a share of the student's variance


class Reader(NamedTuple):
    """A layer whose first input channels are one of the backbone's maps."""

    name: str
    map_index: int


def readers_of(model: dict) -> list[Reader]:
    """Returns every layer that reads the backbone's maps, from a model's settings."""
    neck = model.get('neck') or {}
    if type_name(neck) in ('FPN', 'PAFPN') and neck.get('add_extra_convs') not in (True, 'on_input'):
        levels = range(neck.get('start_level', 0), len(neck['in_channels']))
        return [Reader(f'neck.lateral_convs.{position}.conv', level) for position, level in enumerate(levels)]
    if type_name(neck) == 'GlobalAveragePooling' and type_name(model.get('head')) == 'LinearClsHead':
        return [Reader('head.fc', -1)]
    if neck or type_name(model.get('decode_head')) != 'UPerHead':
        raise InputError('Only a model with an FPN, a UPerHead or a linear classifier can be converted')
    *lower, last = model['decode_head']['in_index']
    scales = range(len(model['decode_head'].get('pool_scales', (1, 2, 3, 6))))
    readers = [Reader(f'decode_head.lateral_convs.{position}.conv', level) for position, level in enumerate(lower)]
    readers += [Reader(f'decode_head.psp_modules.{scale}.1.conv', last) for scale in scales]
    readers.append(Reader('decode_head.bottleneck.conv', last))
    if auxiliary := model.get('auxiliary_head'):
        if type_name(auxiliary) != 'FCNHead' or not auxiliary.get('num_convs', 2) or auxiliary.get('input_transform'):
            raise InputError('Only an auxiliary head that is one FCNHead on one map can be converted')
        names = ['convs.0', *['conv_cat'] * auxiliary.get('concat_input', True)]
        readers += [Reader(f'auxiliary_head.{name}.conv', auxiliary.get('in_index', -1)) for name in names]
    return readers


def _paired_tokens(student: nn.Module, teacher: nn.Module, batches: Iterable[Tensor]) -> list[tuple[Tensor, ...]]:
    """Returns, for each map, tokens of the student's backbone and the teacher's at the same positions."""
    kept: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for images in batches:
        is_enough = True
        for index, maps in enumerate(zip(student(images), teacher(images))):
            student_tokens, teacher_tokens = (x.permute(0, 2, 3, 1).flatten(0, 2).float() for x in maps)
            pairs, wanted = kept.setdefault(index, []), max(_MIN_TOKENS, _TOKENS_PER_CHANNEL * maps[0].shape[1])
            if sum(len(pair[0]) for pair in pairs) < 4 * wanted:
                chosen = torch.randperm(len(student_tokens))[:_TOKENS_PER_BATCH]
                pairs.append((student_tokens[chosen], teacher_tokens[chosen]))
            is_enough &= sum(len(pair[0]) for pair in pairs) >= wanted
        if is_enough:
            break
    return [tuple(map(torch.cat, zip(*pairs))) for pairs in kept.values()]


@torch.no_grad()
def take_heads(student: nn.Module, teacher: nn.Module, readers: list[Reader], batches: Iterable[Tensor]) -> None:
    """Copies all but the backbone from `teacher` to `student`, so that the student computes what the teacher would.

    Each of the teacher's maps is regressed on the student's, over normalised `batches` of images, and that linear map
    is multiplied into each layer that reads it.
    """
    tokens = _paired_tokens(student.get_submodule('backbone'), teacher.get_submodule('backbone'), batches)
    state = {key: tensor.clone() for key, tensor in teacher.state_dict().items() if not key.startswith('backbone.')}
    for name, map_index in readers:
        weight, parent = state[f'{name}.weight'], name.rpartition('.')[0]
        offsets = [key for key in (f'{name}.bias', f'{parent}.bn.running_mean') if key in state]
        # A constant cannot pass into a layer that pads with zeros, or that has no bias to take it.
        has_intercept = bool(offsets) and weight.shape[2:].numel() == 1
        to_teacher = ridge(*tokens[map_index], intercept=has_intercept, penalty=_PENALTY)
        reading, rest = weight.tensor_split([len(to_teacher.weight)], 1)
        state[f'{name}.weight'] = torch.cat([torch.einsum('ot...,ts->os...', reading, to_teacher.weight), rest], 1)
        if has_intercept:
            state[offsets[0]] += reading.flatten(1) @ to_teacher.bias * (1 if offsets[0].endswith('bias') else -1)
    wanted = {key: tensor for key, tensor in student.state_dict().items() if not key.startswith('backbone.')}
    for key, tensor in wanted.items():
        if key not in state or state[key].shape != tensor.shape:
            raise InputError(f"The trained model has no {key} of this run's shape. Convert it on data like its own.")
        tensor.copy_(state[key])
