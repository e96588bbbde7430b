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
MATCHED: dict[str, dict[str, Preset]] = {}

# The paper's own (millions of parameters with a 1000-class head, GMACs at 224 x 224): Tables 2, 8 and 9.
PAPER_COSTS = {
    'nat': {
        **{'mini-matched': (18.6, 2.8), 'mini-2x48': (19.5, 3.2), 'mini-8x24': (19.2, 3.5)},
        **{'tiny-matched': (28.1, 5.2), 'tiny-2x48': (29.2, 4.8), 'tiny-8x24': (28.5, 5.5)},
        **{'small-matched': (46.3, 7.5), 'small-2x48': (48.5, 8.0), 'small-8x24': (48.0, 8.2)},
        **{'base-matched': (85.9, 14.5), 'base-2x48': (87.2, 15.5), 'base-8x24': (88.0, 16.7)},
    },
    'swin': {
        **{'tiny-matched': (28.1, 4.3), 'tiny-2x48': (28.3, 4.6), 'tiny-8x24': (28.5, 4.8)},
        **{'small-matched': (49.8, 8.7), 'small-2x48': (50.4, 8.5), 'small-8x24': (50.1, 8.5)},
        **{'base-matched': (87.9, 15.0), 'base-2x48': (87.5, 14.6), 'base-8x24': (88.5, 15.5)},
    },
    'caformer': {
        **{'mini-matched': (27.3, 4.0), 'tiny-matched': (37.9, 7.5), 'small-matched': (56.3, 14.1)},
        **{'base-matched': (100.9, 24.0), 'small-8x24': (56.2, 13.9)},
    },
    'biformer': {'tiny-matched': (15.5, 3.1), 'small-matched': (27.1, 5.3), 'base-matched': (54.5, 10.9)},
    'stvit': {'tiny-matched': (27.1, 4.9), 'small-matched': (50.3, 10.5), 'base-matched': (96.9, 15.8)},
}


def presets(block: str) -> dict[str, Preset]:
    return {**STATED, **MATCHED.get(block, {}), **ORIGINALS}
