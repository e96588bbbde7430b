"""Building a config's model, and loading a whole checkpoint into it."""

from __future__ import annotations

import re
from collections import OrderedDict
from typing import Any, Mapping

from mmengine.config import Config
from mmengine.model import BaseTTAModel, is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import MODELS, init_default_scope

from ..network import GVT
from ..weights import read_checkpoint, stamp, state_dict_of
from ..weights.load import require_match


def unwrap(model: Any) -> Any:
    return unwrap(model.module) if is_model_wrapper(model) or isinstance(model, BaseTTAModel) else model


def model_state(checkpoint: Mapping[str, Any]) -> Any:
    """The checkpoint's tensors and stamps, without the `module.` of a distributed wrapper."""
    saved = state_dict_of(checkpoint)
    state: Any = OrderedDict((re.sub(r'^module\.', '', key), tensor) for key, tensor in saved.items())
    state._metadata = {re.sub(r'^module\.', '', key): entry for key, entry in saved._metadata.items()}
    return state


def load_whole(model: Any, state: Any, source: str) -> None:
    """For testing, predicting and resuming, where a tensor left out would give a wrong result."""
    for name, module in model.named_modules():
        if isinstance(module, GVT):
            stamp.compare(module, state._metadata.get(name, {}), source)
    require_match(model.state_dict(), state, source)
    model.load_state_dict(state, strict=False)


def build_model(cfg: Config, source: str | None = None) -> Any:
    """The config's model in evaluation mode on the CPU. `dataset_meta` holds the checkpoint's class names."""
    init_default_scope(cfg.default_scope)
    settings = dict(cfg.model)
    if cfg.get('data_preprocessor'):
        settings.setdefault('data_preprocessor', cfg.data_preprocessor)
    model = revert_sync_batchnorm(MODELS.build(Config(dict(model=settings)).model))
    if source is not None:
        checkpoint = read_checkpoint(source)
        load_whole(model, model_state(checkpoint), source)
        model.dataset_meta = checkpoint.get('meta', {}).get('dataset_meta') or {}
    return model.eval()
