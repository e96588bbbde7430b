"""Turns `GVT`'s arguments into one checked description of the network."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import Any, Mapping, Union

from ..blocks import BLOCKS, BlockSpec, GroupedBlock, Grouping
from ..layers.stems import STEMS
from ..utils import arguments
from . import presets

STAGES = 4
DEFAULT_BLOCK = 'nat'
Arch = Union[str, Mapping[str, object]]

_REQUIRED, _OPTIONAL = ('embed_dims', 'depths', 'num_heads'), ('mlp_ratio', 'layer_scale', 'stem')
_SMALLEST_MLP_RATIO = 0.125
MAX_WIDTH, MAX_DEPTH, MAX_MLP_RATIO, MAX_PARAMETERS = 1024, 256, 64, 3_000_000_000
_NONE_IS_THE_DEFAULT = ('block', 'groups', 'global_groups', 'rescale')  # those that a preset may fix


@dataclass(frozen=True)
class Architecture:
    """Everything that decides what a GVT's weights mean."""

    embed_dims: int
    depths: tuple[int, ...]
    num_heads: tuple[int, ...]
    mlp_ratio: float
    layer_scale: tuple[float | None, ...]
    stem: str
    block: str
    grouping: Grouping
    options: GroupedBlock.Options

    @staticmethod
    def resolve(arch: Arch, block: str | None, settings: Mapping[str, object]) -> Architecture:
        """Combines a preset or a structure with the other arguments. An error names the argument at fault."""
        if block is not None:
            arguments.one_of('block', block, BLOCKS)
        structure = _structure(arch, block or DEFAULT_BLOCK)
        given = _merge_preset_settings(arch, structure, {'block': block, **settings})
        block = given.pop('block', DEFAULT_BLOCK)
        grouping, layer_scale = _take_grouping(given), given.pop('layer_scale', structure.get('layer_scale'))
        width = arguments.integer('embed_dims', structure['embed_dims'], 2, MAX_WIDTH)
        depths = arguments.integers('depths', structure['depths'], STAGES, MAX_DEPTH)
        heads = arguments.integers('num_heads', structure['num_heads'], STAGES)
        _check_division(width, heads, grouping.groups)
        ratio = structure.get('mlp_ratio')
        ratio = BLOCKS[block].default_mlp_ratio if ratio is None else ratio
        architecture = Architecture(
            embed_dims=width,
            depths=depths,
            num_heads=heads,
            mlp_ratio=arguments.number('mlp_ratio', ratio, _SMALLEST_MLP_RATIO, MAX_MLP_RATIO),
            layer_scale=_layer_scales(layer_scale),
            stem=arguments.one_of('stem', structure.get('stem', 'conv'), STEMS),
            block=block,
            grouping=grouping,
            options=_options(block, given, depths),
        )
        if architecture.rough_parameters() > MAX_PARAMETERS:
            raise ValueError(
                f'embed_dims={width} and depths={depths} give about {architecture.rough_parameters():,} parameters, '
                f'and the limit is {MAX_PARAMETERS:,}'
            )
        return architecture

    def rough_parameters(self) -> int:
        """Counts the parameters in the blocks' matrices, which are nearly all of the network's."""
        grouping = self.grouping
        attention = 4 / (grouping.groups if grouping.group_attention else 1)
        ffn = 2 * self.mlp_ratio / (grouping.groups if grouping.group_ffn else 1)
        squares = sum(depth * self.channels(stage) ** 2 for stage, depth in enumerate(self.depths))
        return int((attention + ffn + grouping.rescale) * squares)

    def channels(self, stage: int) -> int:
        """Returns the width of a stage, counting stages from 0."""
        return self.embed_dims * 2**stage

    def block_specs(self, stage: int, drop_path_rate: float) -> list[BlockSpec]:
        """Returns the settings of each block of a stage. Drop path rises evenly over the whole network."""
        before, last = sum(self.depths[:stage]), sum(self.depths) - 1
        return [
            BlockSpec(
                channels=self.channels(stage),
                heads=self.num_heads[stage],
                stage=stage,
                index=index,
                mlp_ratio=self.mlp_ratio,
                layer_scale=self.layer_scale[stage],
                drop_path=drop_path_rate * (before + index) / last,
                grouping=self.grouping,
            )
            for index in range(self.depths[stage])
        ]

    def to_dict(self) -> dict[str, object]:
        """Returns every setting under its argument's name."""
        settings = asdict(self)
        nested = {**settings.pop('grouping'), **settings.pop('options')}
        return {**settings, **nested}


def _structure(arch: Arch, block: str) -> Mapping[str, object]:
    if isinstance(arch, Mapping):
        if not set(_REQUIRED) <= set(arch) <= {*_REQUIRED, *_OPTIONAL}:
            raise ValueError(f'arch needs the keys {_REQUIRED} and may have {_OPTIONAL}; got {tuple(arch)}')
        return arch
    known = presets.for_block(block)
    name = arch.lower() if isinstance(arch, str) else arch
    return known[arguments.one_of(f'arch (for block={block!r})', name, known)]


def _merge_preset_settings(arch: Arch, structure: Mapping[str, object], given: Mapping[str, object]) -> dict[str, Any]:
    """Returns the given settings with those that the preset fixes, and raises if they disagree."""
    settings = {name: value for name, value in given.items() if value is not None or name not in _NONE_IS_THE_DEFAULT}
    for name in _NONE_IS_THE_DEFAULT:
        if name in structure and settings.setdefault(name, structure[name]) != structure[name]:
            raise ValueError(f'arch={arch!r} has {name}={structure[name]!r}, but {name}={given[name]!r} was given')
    return settings


def _take_grouping(settings: dict[str, Any]) -> Grouping:
    grouping = {field.name: settings.pop(field.name) for field in fields(Grouping) if field.name in settings}
    if grouping.get('groups') == 1:
        grouping.setdefault('global_groups', 0)
    return Grouping(**grouping)


def _check_division(width: int, heads: tuple[int, ...], groups: int) -> None:
    if width % groups:
        raise ValueError(f'groups={groups} must divide embed_dims={width}')
    for stage, count in enumerate(heads):
        group_width = width // groups * 2**stage
        if group_width % count:
            raise ValueError(
                f'num_heads[{stage}]={count} must divide the width of a group, {group_width} with groups={groups}: '
                'heads are counted per group'
            )


def _layer_scales(given: object) -> tuple[float | None, ...]:
    scales = tuple(given) if isinstance(given, (list, tuple)) else (given,) * STAGES
    if len(scales) != STAGES:
        raise ValueError(f'layer_scale must be None, a number, or one of those per stage; got {scales!r}')
    return tuple(None if scale is None else arguments.number('layer_scale', scale, 0) for scale in scales)


def _options(block: str, given: Mapping[str, object], depths: tuple[int, ...]) -> GroupedBlock.Options:
    kind = BLOCKS[block].Options
    known = [field.name for field in fields(kind)]
    unknown = [name for name in given if name not in known]
    if unknown:
        raise TypeError(
            f'GVT has no argument {", ".join(unknown)} (the options of block={block!r} are {known}). '
            'If it comes from an inherited config, add _delete_=True to the backbone.'
        )
    options = kind(**given)
    options.check(depths)
    return options
