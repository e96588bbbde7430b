"""Checks that a neck or a head expects the channels that the backbone gives."""

from __future__ import annotations

from typing import Iterator, Sequence

from torch import nn

from ..errors import InputError
from ..network import GVT
from .config_nodes import type_name

_HEADS = ('decode_head', 'auxiliary_head', 'panoptic_head', 'head')
_MULTI_LEVEL_NECKS = ('FPN', 'PAFPN', 'ChannelMapper', 'MultiLevelNeck')


def _as_list(value: object) -> list:
    return list(value) if isinstance(value, (list, tuple)) else [] if value is None else [value]


def width_settings(model: dict, widths: list[int]) -> Iterator[tuple[str, object, object]]:
    """Yields (name, given value, needed value) for each setting that depends on the backbone's widths."""
    neck: dict = next(iter(_as_list(model.get('neck'))), {})
    if neck and type_name(neck) != 'GlobalAveragePooling':
        given, unused = _as_list(neck.get('in_channels')), neck.get('start_level', 0)
        if type_name(neck) in _MULTI_LEVEL_NECKS and given[unused:] != widths[unused:]:
            yield 'neck.in_channels', given, widths
        return
    heads = [(name, head) for name in _HEADS for head in _as_list(model.get(name))]
    for name, head in heads:
        given, index = head.get('in_channels'), head.get('in_index')
        if any(not -len(widths) <= each < len(widths) for each in _as_list(index)):
            yield f'{name}.in_index', index, f'at most {len(widths) - 1}'
        elif isinstance(given, int) and not isinstance(index, (list, tuple)):
            yield f'{name}.in_channels', given, widths[-1 if index is None else index]
        elif isinstance(given, Sequence):
            taken = [widths[each] for each in index] if isinstance(index, (list, tuple)) else widths
            yield f'{name}.in_channels', list(given), taken
        if head.get('c1_in_channels'):  # DeepLabV3+
            yield f'{name}.c1_in_channels', head['c1_in_channels'], widths[0]


def check_widths(settings: dict, model: nn.Module) -> None:
    """Raises if the config `settings`, from which `model` was built, gives a neck or a head the wrong `in_channels`."""
    backbone = getattr(model, 'backbone', None)
    if isinstance(backbone, GVT):
        found = width_settings(settings, list(backbone.out_channels))
        if wrong := [f'model.{name} must be {needed}, not {given}' for name, given, needed in found if given != needed]:
            raise InputError(f'The backbone gives maps of {backbone.out_channels} channels, so {"; ".join(wrong)}.')
