"""The `publish` command, which writes a trained model as one file that is safe to share and to load."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, InputError
from ..utils.sharing import public_metadata
from ..weights.layouts import require_known_layout
from ..weights.read import Checkpoint, dataset_meta_of, read_checkpoint, state_dict_of
from ..weights.save import save_safetensors
from ..weights.work_dir import checkpoint_for, is_run

_PUBLISHED = 'a published model'  # a kind of output
_DATASET_KEYS = ('classes', 'palette', 'labels', 'reduce_zero_label', 'category_ids', 'score_thr')


def publish(checkpoint: str | Path, out: str | Path | None = None, *, config: str | Path | None = None) -> Path:
    """Writes a model's weights, classes and config as a safetensors file, and returns the file's path.

    Args:
        checkpoint: A run's work folder, or a checkpoint.
        out: By default, the checkpoint's name with .safetensors.
        config: By default, the run's config, or the one that the checkpoint records. If there is no such config, or
            it cannot be stored, the file holds only the weights and classes, and a message says why.
    """
    source = checkpoint_for(None, checkpoint)
    target = Path(out or Path(source).with_suffix('.safetensors')).expanduser()
    if target.suffix.lower() != '.safetensors':
        raise InputError(f'The published file must end in .safetensors, got {target}')
    if target.exists():  # even one of ours, which may be the only copy of other weights
        raise CheckpointError(f'{target} exists already')
    saved = read_checkpoint(source)
    state = state_dict_of(saved)
    require_known_layout(state, str(source))
    meta = dict(dataset_meta=dataset_meta_of(saved))
    try:
        meta = _whole_model_meta(config or (checkpoint if is_run(checkpoint) else None), source, saved)
    except InputError as error:
        if config:
            raise InputError(f'{config} cannot be published with {source}: {error}') from error
        print(f'The file will hold weights and no config, so it cannot predict alone: {error}.', file=sys.stderr)
    kept = {key: value for key, value in meta['dataset_meta'].items() if key in _DATASET_KEYS}
    save_safetensors(state, dict(meta, dataset_meta=public_metadata(kept)), target, _PUBLISHED)
    return target


def _whole_model_meta(config: str | Path | None, source: str | Path, saved: Checkpoint) -> dict[str, Any]:
    """Returns the stored config and the classes, once the model has been built from that config and the weights."""
    recorded = saved.get('meta') or {}
    if not (config or {'cfg', 'config'} & set(recorded)):
        raise InputError('the checkpoint records no config, which --config can give')
    # Weights alone are published without OpenMMLab.
    from ..mm.config.load import load_config, recorded_config
    from ..mm.config.published import CONFIG_KEY, config_from, stored_config
    from ..mm.model import build_model
    from ..mm.tasks import metainfo_from_config

    cfg = load_config(config or (source if CONFIG_KEY in recorded else recorded_config(saved)))
    stored, classes = stored_config(cfg), dataset_meta_of(saved)
    build_model(config_from(stored, 'model.py'), source)
    classes = classes if classes.get('classes') else metainfo_from_config(cfg)
    if not classes.get('classes'):
        raise InputError('neither the checkpoint nor the config names the classes')
    return {'dataset_meta': classes, CONFIG_KEY: stored}
