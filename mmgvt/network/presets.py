"""Presets, as plain data. `num_heads` counts heads per group."""

from __future__ import annotations

from typing import Any, Dict

Preset = Dict[str, Any]


def _structure(width: int, depths: tuple[int, ...], heads: int, mlp_ratio: float | None = None, **more: Any) -> Preset:
    num_heads = tuple(heads << stage for stage in range(4))
    return dict(embed_dims=width, depths=depths, num_heads=num_heads, mlp_ratio=mlp_ratio, **more)


# The structures of the paper's Table 1, for any base block.
STATED = {
    'mini': _structure(128, (3, 4, 6, 5), 2),
    'tiny': _structure(128, (3, 4, 12, 5), 2),
    'small': _structure(128, (3, 4, 18, 5), 2),
    'base': _structure(128, (3, 4, 36, 3), 2),
}

# Our own, and not the paper's. `mmgvt convert` makes its weights, and docs/study.md says how its shape was chosen.
NANO = {'nano': _structure(64, (2, 2, 4, 2), 1, 2, groups=2, global_groups=0)}

# The ungrouped originals. A preset's block, groups, global_groups and rescale cannot be overridden.
_SWIN = dict(block='swin', stem='patch', groups=1, global_groups=0, rescale=False)
_NAT = dict(block='nat', groups=1, global_groups=0, rescale=False)
ORIGINALS = {
    'swin-tiny': _structure(96, (2, 2, 6, 2), 3, 4, **_SWIN),
    'swin-small': _structure(96, (2, 2, 18, 2), 3, 4, **_SWIN),
    'swin-base': _structure(128, (2, 2, 18, 2), 4, 4, **_SWIN),
    'nat-mini': _structure(64, (3, 4, 6, 5), 2, 3, **_NAT),
    'nat-tiny': _structure(64, (3, 4, 18, 5), 2, 3, **_NAT),
    'nat-small': _structure(96, (3, 4, 18, 5), 3, 2, layer_scale=1e-5, **_NAT),
    'nat-base': _structure(128, (3, 4, 18, 5), 4, 2, layer_scale=1e-5, **_NAT),
}

# Per base block, structures of the sizes that the paper lists, found by benchmarks/match_presets.py.
# `paper` is its (millions of parameters with a 1000-class head, GMACs at 224 x 224), from Tables 2, 8 and 9.
MATCHED: dict[str, dict[str, Preset]] = {
    'nat': {
        'mini-matched': _structure(128, (3, 4, 5, 2), 2, 2, groups=4, paper=(18.6, 2.8)),
        'mini-2x48': _structure(96, (4, 4, 4, 3), 3, 3, groups=2, paper=(19.5, 3.2)),
        'mini-8x24': _structure(192, (2, 2, 4, 1), 1, 1, groups=8, paper=(19.2, 3.5)),
        'tiny-matched': _structure(128, (3, 8, 10, 2), 2, 4, groups=4, paper=(28.1, 5.2)),
        'tiny-2x48': _structure(96, (3, 5, 11, 3), 3, 4, groups=2, paper=(29.2, 4.8)),
        'tiny-8x24': _structure(192, (4, 12, 4, 1), 1, 2, groups=8, paper=(28.5, 5.5)),
        'small-matched': _structure(128, (3, 5, 17, 3), 2, 6, groups=4, paper=(46.3, 7.5)),
        'small-2x48': _structure(96, (3, 5, 26, 4), 3, 4, groups=2, paper=(48.5, 8.0)),
        'small-8x24': _structure(192, (3, 9, 16, 1), 1, 4, groups=8, paper=(48.0, 8.2)),
        'base-matched': _structure(128, (4, 4, 48, 3), 2, 6, groups=4, paper=(85.9, 14.5)),
        'base-2x48': _structure(96, (3, 4, 57, 3), 3, 5, groups=2, paper=(87.2, 15.5)),
        'base-8x24': _structure(192, (4, 12, 34, 1), 1, 6, groups=8, paper=(88.0, 16.7)),
    },
    'swin': {
        'tiny-matched': _structure(128, (3, 4, 10, 2), 2, 4, groups=4, paper=(28.1, 4.3)),
        'tiny-2x48': _structure(96, (3, 5, 10, 3), 3, 4, groups=2, paper=(28.3, 4.6)),
        'tiny-8x24': _structure(192, (4, 3, 4, 1), 1, 4, groups=8, paper=(28.5, 4.8)),
        'small-matched': _structure(128, (3, 10, 18, 3), 2, 6, groups=4, paper=(49.8, 8.7)),
        'small-2x48': _structure(96, (4, 4, 28, 4), 3, 4, groups=2, paper=(50.4, 8.5)),
        'small-8x24': _structure(192, (4, 11, 13, 2), 1, 4, groups=8, paper=(50.1, 8.5)),
        'base-matched': _structure(128, (3, 6, 49, 3), 2, 6, groups=4, paper=(87.9, 15.0)),
        'base-2x48': _structure(96, (3, 4, 62, 4), 3, 4, groups=2, paper=(87.5, 14.6)),
        'base-8x24': _structure(192, (3, 12, 35, 1), 1, 6, groups=8, paper=(88.5, 15.5)),
    },
    'caformer': {
        'mini-matched': _structure(128, (3, 4, 6, 3), 2, 4, groups=4, paper=(27.3, 4.0)),
        'tiny-matched': _structure(160, (3, 6, 11, 1), 2, 4, groups=4, paper=(37.9, 7.5)),
        'small-matched': _structure(192, (4, 12, 10, 1), 3, 4, groups=4, paper=(56.3, 14.1)),
        'base-matched': _structure(192, (4, 11, 30, 1), 3, 4, groups=4, paper=(100.9, 24.0)),
        'small-8x24': _structure(192, (4, 11, 21, 1), 1, 4, groups=8, paper=(56.2, 13.9)),
    },
    'biformer': {
        'tiny-matched': _structure(96, (3, 10, 11, 2), 1, 3, groups=4, paper=(15.5, 3.1)),
        'small-matched': _structure(128, (4, 5, 16, 1), 2, 3, groups=4, paper=(27.1, 5.3)),
        'base-matched': _structure(160, (3, 12, 23, 1), 2, 3, groups=4, paper=(54.5, 10.9)),
    },
    'stvit': {
        'tiny-matched': _structure(128, (3, 4, 13, 1), 2, 4, groups=4, paper=(27.1, 4.9)),
        'small-matched': _structure(192, (4, 12, 7, 1), 3, 4, groups=4, paper=(50.3, 10.5)),
        'base-matched': _structure(160, (3, 5, 39, 3), 2, 4, groups=4, paper=(96.9, 15.8)),
    },
}
PAPER_COSTS = {block: {name: preset['paper'] for name, preset in MATCHED[block].items()} for block in MATCHED}


def for_block(block: str) -> dict[str, Preset]:
    """Returns every preset that a base block can be built with, by name."""
    return {**STATED, **NANO, **MATCHED.get(block, {}), **ORIGINALS}


def is_preset(name: str) -> bool:
    """Returns whether any base block has a preset of this name."""
    return any(name.lower() in for_block(block) for block in MATCHED)
