"""Builds a config's model, and loads a whole checkpoint into it."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from mmengine.config import Config
from mmengine.model import BaseModel, BaseTTAModel, is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import MODELS, init_default_scope

from ..network import GVT, stamp
from ..weights.layouts import convert_keys, rename
from ..weights.load import require_match, unit_layer_scales
from ..weights.read import Checkpoint, StateDict, dataset_meta_of, read_checkpoint, state_dict_of
from .widths import check_widths

WRAPPER_PREFIX = ((r'^module\.', ''),)  # removes what a distributed wrapper adds to each key


def unwrap(model: BaseModel) -> BaseModel:
    """Returns the model inside any distributed and TTA wrappers."""
    return unwrap(model.module) if is_model_wrapper(model) or isinstance(model, BaseTTAModel) else model


def model_state(checkpoint: Checkpoint, revise_keys: Sequence[tuple[str, str]] = WRAPPER_PREFIX) -> StateDict:
    """Returns the checkpoint's tensors and metadata, with each (pattern, replacement) applied to their keys."""
    saved = state_dict_of(checkpoint)
    state = StateDict((rename(key, revise_keys), tensor) for key, tensor in saved.items())
    state._metadata = {rename(f'{name}.', revise_keys)[:-1]: entry for name, entry in saved._metadata.items()}
    return state


def require_complete(model: BaseModel, state: StateDict, source: str) -> None:
    """Raises unless `state` has exactly the tensors of the model, as testing, predicting and resuming need."""
    found = dict(state)
    for name, module in model.named_modules():
        if isinstance(module, GVT):
            stamp.compare(module.architecture, state._metadata.get(name, {}), source)
            backbone = {key[len(name) + 1 :]: found.pop(key) for key in list(found) if key.startswith(f'{name}.')}
            backbone = {**unit_layer_scales(module, state._metadata.get(name, {})), **convert_keys(backbone)[0]}
            found.update({f'{name}.{key}': tensor for key, tensor in backbone.items()})
    require_match(model.state_dict(), found, source)


def build_model(cfg: Config, source: str | Path | None = None) -> BaseModel:
    """Builds the config's model on the CPU, in evaluation mode. `source` gives it its weights and `dataset_meta`."""
    init_default_scope(cfg.default_scope)
    settings = dict(cfg.model)
    if cfg.get('data_preprocessor'):
        settings.setdefault('data_preprocessor', cfg.data_preprocessor)
    model = revert_sync_batchnorm(MODELS.build(Config(dict(model=settings)).model))
    check_widths(cfg.model, model)
    if source is not None:
        checkpoint = read_checkpoint(source)
        state = model_state(checkpoint)
        require_complete(model, state, str(source))
        model.load_state_dict(state, strict=False)
        model.dataset_meta = dataset_meta_of(checkpoint)
    return model.eval()
