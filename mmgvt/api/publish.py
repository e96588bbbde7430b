"""The `publish` command, which strips a checkpoint to its weights, its architecture and its class names."""

from __future__ import annotations

from pathlib import Path

from ..errors import CheckpointError
from ..weights.layouts import require_known_layout
from ..weights.read import dataset_meta_of, read_checkpoint, state_dict_of
from ..weights.save import save_safetensors
from ..weights.work_dir import checkpoint_for

_PUBLISHED = 'a published model'  # a kind of output
_CLASS_KEYS = ('classes', 'palette', 'labels', 'reduce_zero_label', 'category_ids')


def publish(checkpoint: str | Path, out: str | Path | None = None) -> Path:
    """Writes a checkpoint's weights and class names as a safetensors file, and returns the file's path.

    `out` defaults to the checkpoint's name with .safetensors. The config, paths, logs and optimiser state are left out.
    """
    source = checkpoint_for(None, checkpoint)
    target = Path(out or Path(source).with_suffix('.safetensors'))
    if target.exists():  # even one of ours, which may be the only copy of other weights
        raise CheckpointError(f'{target} exists already')
    saved = read_checkpoint(source)
    state = state_dict_of(saved)
    require_known_layout(state, str(source))
    meta = {'dataset_meta': {key: value for key, value in dataset_meta_of(saved).items() if key in _CLASS_KEYS}}
    save_safetensors(state, meta, target, _PUBLISHED)
    return target
