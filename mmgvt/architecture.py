"""Turns `GVT`'s arguments into one checked description of the network."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import Any, Mapping

from . import archs, arguments
from .blocks import BLOCKS
from .layers.stems import STEMS

STAGES = 4
_REQUIRED, _OPTIONAL = ('embed_dims', 'depths', 'num_heads'), ('mlp_ratio', 'layer_scale', 'stem')


@dataclass(frozen=True)
class Architecture:
    embed_dims: int
    depths: tuple[int, ...]
    num_heads: tuple[int, ...]
    mlp_ratio: float
    layer_scale: tuple[float | None, ...]
    stem: str
    block: str
    groups: int
    global_groups: int
    global_grid: int | None
    rescale: bool
    group_attention: bool
    group_ffn: bool
    ffn_output_act: bool
    options: Any

    def to_dict(self) -> dict[str, Any]:
        settings = asdict(self)
        options = settings.pop('options')
        return {**settings, **options}


def _structure(arch: str | Mapping, block: str | None) -> Mapping[str, Any]:
    if isinstance(arch, Mapping):
        if not set(_REQUIRED) <= set(arch) <= {*_REQUIRED, *_OPTIONAL}:
            raise ValueError(f'arch needs the keys {_REQUIRED} and may have {_OPTIONAL}; got {tuple(arch)}')
        return arch
    known = archs.presets(block or 'nat')
    name = arch.lower() if isinstance(arch, str) else arch
    return known[arguments.one_of(f'arch (for block={block or "nat"!r})', name, known)]


def _options(block: str, given: dict[str, Any], depths: tuple[int, ...]) -> Any:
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


def resolve(
    arch: str | Mapping,
    block: str | None,
    groups: int | None,
    global_groups: int | None,
    global_grid: int | None,
    rescale: bool | None,
    group_attention: bool,
    group_ffn: bool,
    ffn_output_act: bool,
    options: dict[str, Any],
) -> Architecture:
    if block is not None:
        arguments.one_of('block', block, BLOCKS)
    structure = _structure(arch, block)

    def settle(name: str, given: Any, default: Any) -> Any:
        if given is not None and structure.get(name, given) != given:
            raise ValueError(f'arch={arch!r} has {name}={structure[name]!r}, but {name}={given!r} was given')
        return structure.get(name, default) if given is None else given

    block = settle('block', block, 'nat')
    groups = arguments.integer('groups', settle('groups', groups, 4))
    width = arguments.integer('embed_dims', structure['embed_dims'], 2)
    depths = arguments.integers('depths', structure['depths'], STAGES)
    heads = arguments.integers('num_heads', structure['num_heads'], STAGES)
    if width % groups:
        raise ValueError(f'groups={groups} must divide embed_dims={width}')
    for stage, count in enumerate(heads):
        if (width // groups << stage) % count:
            raise ValueError(
                f'num_heads[{stage}]={count} must divide the width of a group, {width // groups << stage} with '
                f'groups={groups}: heads are counted per group'
            )
    ratio, scales = structure.get('mlp_ratio'), structure.get('layer_scale')
    scales = tuple(scales) if isinstance(scales, (list, tuple)) else (scales,) * STAGES
    if len(scales) != STAGES:
        raise ValueError(f'layer_scale must be None, a number, or one of those per stage; got {scales!r}')
    far = settle('global_groups', global_groups, int(groups > 1))
    return Architecture(
        embed_dims=width,
        depths=depths,
        num_heads=heads,
        mlp_ratio=BLOCKS[block].default_mlp_ratio if ratio is None else arguments.number('mlp_ratio', ratio, 0.125),
        layer_scale=tuple(scale if scale is None else arguments.number('layer_scale', scale, 0) for scale in scales),
        stem=arguments.one_of('stem', structure.get('stem', 'conv'), STEMS),
        block=block,
        groups=groups,
        global_groups=arguments.integer('global_groups', far, 0, groups),
        global_grid=None if global_grid is None else arguments.integer('global_grid', global_grid),
        rescale=arguments.flag('rescale', settle('rescale', rescale, True)),
        group_attention=arguments.flag('group_attention', group_attention),
        group_ffn=arguments.flag('group_ffn', group_ffn),
        ffn_output_act=arguments.flag('ffn_output_act', ffn_output_act),
        options=_options(block, options, depths),
    )
