"""Building a config's model, and loading a whole checkpoint into it."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from mmengine.config import Config
from mmengine.model import BaseModel, BaseTTAModel, is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import MODELS, init_default_scope

from ..network import GVT, stamp
from ..weights.layouts import to_our_layout
from ..weights.layouts.base import rename
from ..weights.load import require_match, unit_layer_scales
from ..weights.read import Checkpoint, StateDict, dataset_meta_of, read_checkpoint, state_dict_of
from .widths import check_widths

WRAPPER_PREFIX = ((r'^module\.', ''),)  # removes what a distributed wrapper adds to each key


def unwrap(model: BaseModel) -> BaseModel:
    """The model inside any distributed and TTA wrappers."""
    return unwrap(model.module) if is_model_wrapper(model) or isinstance(model, BaseTTAModel) else model


def model_state(checkpoint: Checkpoint, revise_keys: Sequence[tuple[str, str]] = WRAPPER_PREFIX) -> StateDict:
    """The checkpoint's tensors and stamps, with each (pattern, replacement) applied to their keys."""
    saved = state_dict_of(checkpoint)
    state = StateDict((rename(key, revise_keys), tensor) for key, tensor in saved.items())
    state._metadata = {rename(f'{name}.', revise_keys)[:-1]: entry for name, entry in saved._metadata.items()}
    return state


def require_whole(model: BaseModel, state: StateDict, source: str) -> None:
    """For testing, predicting and resuming, where a tensor left out would give a wrong result."""
    found = dict(state)
    for name, module in model.named_modules():
        if isinstance(module, GVT):
            stamp.compare(module.architecture, state._metadata.get(name, {}), source)
            own = {key[len(name) + 1 :]: found.pop(key) for key in list(found) if key.startswith(f'{name}.')}
            own = {**unit_layer_scales(module, state._metadata.get(name, {})), **to_our_layout(own)[0]}
            found.update({f'{name}.{key}': tensor for key, tensor in own.items()})
    require_match(model.state_dict(), found, source)


def build_model(cfg: Config, source: str | Path | None = None) -> BaseModel:
    """The config's model in evaluation mode on the CPU. `dataset_meta` holds the checkpoint's class names."""
    init_default_scope(cfg.default_scope)
    settings = dict(cfg.model)
    if cfg.get('data_preprocessor'):
        settings.setdefault('data_preprocessor', cfg.data_preprocessor)
    model = revert_sync_batchnorm(MODELS.build(Config(dict(model=settings)).model))
    check_widths(cfg.model, model)
    if source is not None:
        checkpoint = read_checkpoint(source)
        state = model_state(checkpoint)
        require_whole(model, state, str(source))
        model.load_state_dict(state, strict=False)
        model.dataset_meta = dataset_meta_of(checkpoint)
    return model.eval()
