"""GVT as a registered OpenMMLab backbone."""

from __future__ import annotations

import logging
from typing import Any, Mapping, NamedTuple

from mmengine.logging import print_log
from mmengine.model import BaseModule, PretrainedInit
from mmengine.registry import MODELS
from torch import Tensor

from ..errors import CheckpointError, InputError
from ..network import GVT
from ..network.stamp import Metadata
from ..utils import arguments
from ..weights.load import fit, load_weights

RANDOM_START = 'The GVT backbone starts from RANDOM weights. Accuracy will be far below that of a pretrained one.'


class Inheritance(NamedTuple):
    """The settings of `init_cfg=dict(type='Inherit')`. Those that are None follow the backbone and the run."""

    donor: str | None = None
    steps: int | None = None  # of distillation
    size: int | None = None  # of the crops


def _inheritance(init_cfg: object) -> Inheritance | None:
    if not isinstance(init_cfg, Mapping) or init_cfg.get('type') != 'Inherit':
        return None
    if set(init_cfg) - {'type', *Inheritance._fields}:
        raise ValueError(f"An init_cfg of type 'Inherit' may have {Inheritance._fields}, got {init_cfg!r}")
    for name, least in ('steps', 0), ('size', 1):
        if init_cfg.get(name) is not None:
            arguments.integer(f'init_cfg.{name}', init_cfg[name], least)
    return Inheritance(*map(init_cfg.get, Inheritance._fields))


def _pretrained(init_cfg: object) -> Mapping[str, str] | None:
    entries = init_cfg if isinstance(init_cfg, (list, tuple)) else [init_cfg] if init_cfg else []
    if not entries:
        return None
    entry = entries[0]
    if len(entries) > 1 or not isinstance(entry, Mapping) or entry.get('type') not in ('Pretrained', PretrainedInit):
        raise ValueError(
            f"init_cfg must be None, dict(type='Inherit') or dict(type='Pretrained', checkpoint=...), got {init_cfg!r}"
        )
    if not entry.get('checkpoint') or set(entry) - {'type', 'checkpoint', 'prefix', 'map_location'}:
        raise ValueError(f'init_cfg needs `checkpoint` and may have `prefix`, got {init_cfg!r}')
    return entry


@MODELS.register_module()
class GVTBackbone(GVT, BaseModule):
    """`GVT`, with `init_cfg=dict(type='Pretrained', checkpoint=...)`. Weights that do not fit are an error.

    With `init_cfg=dict(type='Inherit')`, `GVTRunner` makes the weights from the run's own images before step 1.
    """

    _is_init: bool
    has_runner = False  # one that will make inherited weights
    is_loaded = False  # and so has no need to inherit

    def __init__(self, *args: Any, init_cfg: object = None, pretrained: str | None = None, **kwargs: Any) -> None:
        if pretrained is not None:
            raise ValueError(
                f'GVTBackbone was given pretrained={pretrained!r}, probably by an inherited mmseg config. Set '
                "model.pretrained=None, and give GVT weights as init_cfg=dict(type='Pretrained', checkpoint=...)."
            )
        if not _inheritance(init_cfg):
            _pretrained(init_cfg)
        super().__init__(*args, **kwargs)
        self.init_cfg = init_cfg

    @property
    def inheritance(self) -> Inheritance | None:
        """None unless the weights are to be inherited."""
        return _inheritance(self.init_cfg)

    def init_weights(self) -> None:
        """Loads the weights of `init_cfg`. Without one, the random weights of the constructor stay."""
        if self._is_init or (self.inheritance and (self.has_runner or self.is_loaded)):
            return
        if self.inheritance:
            raise InputError(
                "init_cfg=dict(type='Inherit') needs the run's images, and so runner_type='GVTRunner', which "
                'mmengine.registry.RUNNERS.build(cfg) obeys and Runner.from_cfg(cfg) does not. Without that runner, '
                "give init_cfg=None or weights from `mmgvt inherit` as dict(type='Pretrained', checkpoint=...)."
            )
        entry = _pretrained(self.init_cfg)
        if entry is None:
            level = logging.WARNING if self.frozen_stages >= 0 else logging.INFO
            print_log(
                'GVT has no init_cfg: it keeps random weights, unless load_from or resume follows', 'current', level
            )
        else:
            print_log(load_weights(self, entry['checkpoint'], entry.get('prefix')), 'current')
        self._is_init = True

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, metadata: Metadata, *rest: Any) -> None:  # type: ignore[override]
        """mmengine loads `load_from` and test checkpoints through here, and would only warn of a misfit."""
        own = {key[len(prefix) :]: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        if not own:
            raise CheckpointError(
                f'The checkpoint has no tensor under {prefix!r}. If it holds a backbone alone, give it as '
                "the backbone's init_cfg, or with --pretrained."
            )
        fitted, summary = fit(self, own, metadata, 'the checkpoint')
        state_dict.update({prefix + key: tensor for key, tensor in fitted.items()})
        if prefix:  # without one, the caller is `load_weights`, which knows the source
            print_log(summary, 'current')
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        self.is_loaded = True
