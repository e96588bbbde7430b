"""The format version and architecture that every state dict of a GVT carries in its `_metadata`.

torch and mmengine both save that attribute, so the stamp is there whichever trainer wrote the checkpoint.
"""

from __future__ import annotations

import json
from typing import Any, Mapping

from ..errors import CheckpointError
from .architecture import Architecture

FORMAT = 1
Metadata = Mapping[str, Any]  # one module's entry in a state dict's `_metadata`

# Settings that a new task may change without changing what the weights mean. A change is logged.
_TUNABLE = ('global_grid', 'kernel_size', 'dilations', 'window_size', 'regions', 'cell_sizes', 'layer_scale')


def _settings(architecture: Architecture) -> dict[str, object]:
    return json.loads(json.dumps(architecture.to_dict(), default=repr))


def write(architecture: Architecture, donor: str | None, small_maps: str, metadata: dict[str, object]) -> None:
    """Writes the stamp into a GVT's entry in a state dict's `_metadata`."""
    metadata['mmgvt'] = {
        'format': FORMAT,
        'architecture': _settings(architecture),
        'donor': donor,
        'small_maps': small_maps,
    }


def donor_of(metadata: Metadata) -> str | None:
    """Returns the name of the pretrained model that the weights were made from, or None."""
    return metadata.get('mmgvt', {}).get('donor')


def small_maps_of(metadata: Metadata) -> str | None:
    """Returns the `small_maps` that the weights were trained with, or None if they carry no stamp."""
    return metadata['mmgvt'].get('small_maps', 'fit') if 'mmgvt' in metadata else None


def lacks_layer_scale(metadata: Metadata, stage: int) -> bool:
    """Returns whether the weights are known to have had no layer scale in that stage."""
    return 'mmgvt' in metadata and metadata['mmgvt']['architecture']['layer_scale'][stage] is None


def compare(architecture: Architecture, metadata: Metadata, source: str) -> list[str]:
    """Returns the tunable settings that differ from the stamp's. Any other difference raises CheckpointError."""
    stamp = metadata.get('mmgvt')
    if stamp is None:
        return []
    if stamp['format'] > FORMAT:
        raise CheckpointError(f'{source} has format {stamp["format"]}, and this mmgvt reads up to {FORMAT}: upgrade it')
    saved = stamp['architecture']
    changes = {
        name: f'{name}={saved[name]!r} in the checkpoint, {value!r} here'
        for name, value in _settings(architecture).items()
        if saved.get(name, value) != value
    }
    if set(changes) - set(_TUNABLE):
        raise CheckpointError(f'{source} was saved from another architecture: {"; ".join(changes.values())}')
    return list(changes.values())
