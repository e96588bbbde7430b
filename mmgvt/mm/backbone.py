"""GVT as a registered OpenMMLab backbone."""

from __future__ import annotations

import logging
from typing import Any, Mapping, NamedTuple

from mmengine.logging import print_log
from mmengine.model import BaseModule, PretrainedInit
from mmengine.registry import MODELS

from ..errors import CheckpointError, InputError
from ..network import GVT, stamp
from ..utils import arguments
from ..weights.load import adapt_state_dict, load_weights
from . import compat

RANDOM_START = 'The GVT backbone starts from RANDOM weights. Accuracy will be far below that of a pretrained one.'


class Inheritance(NamedTuple):
    """The settings of `init_cfg=dict(type='Inherit')`. None means a default that suits the run."""

    donor: str | None = None
    steps: int | None = None  # of distillation
    size: int | None = None  # of the crops


def _parse_inherit(init_cfg: object) -> Inheritance | None:
    if not isinstance(init_cfg, Mapping) or init_cfg.get('type') != 'Inherit':
        return None
    if set(init_cfg) - {'type', *Inheritance._fields}:
        raise ValueError(f"An init_cfg of type 'Inherit' may have {Inheritance._fields}, got {init_cfg!r}")
    for name, minimum in ('steps', 0), ('size', 1):
        if init_cfg.get(name) is not None:
            arguments.integer(f'init_cfg.{name}', init_cfg[name], minimum)
    return Inheritance(*map(init_cfg.get, Inheritance._fields))


def _parse_pretrained(init_cfg: object) -> Mapping[str, str] | None:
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
    """Registers `GVT` with OpenMMLab, and adds `init_cfg=dict(type='Pretrained', checkpoint=...)`.

    Mismatched weights are an error, in `init_cfg` and in `load_from`. With `init_cfg=dict(type='Inherit')`, `GVTRunner`
    makes the weights from the run's own images before step 1.
    """

    is_init: bool
    has_inherit_hook = False  # whether a runner will make the inherited weights
    is_loaded = False  # whether a checkpoint was loaded, so that inheriting is not needed
    _mismatch: str | None = None  # why the state dict that is being loaded does not fit

    def __init__(self, *args: Any, init_cfg: object = None, pretrained: str | None = None, **kwargs: Any) -> None:
        if pretrained is not None:
            raise ValueError(
                f'GVTBackbone was given pretrained={pretrained!r}, probably by an inherited mmseg config. Set '
                "model.pretrained=None, and give GVT weights as init_cfg=dict(type='Pretrained', checkpoint=...)."
            )
        if not _parse_inherit(init_cfg):
            _parse_pretrained(init_cfg)
        super().__init__(*args, **kwargs)
        self.init_cfg = init_cfg
        self.register_load_state_dict_post_hook(_raise_mismatch)

    @property
    def inheritance(self) -> Inheritance | None:
        """Returns the settings of an `init_cfg` of type 'Inherit', or None for any other."""
        return _parse_inherit(self.init_cfg)

    def init_weights(self) -> None:
        """Loads the weights of `init_cfg`. Without one, the random weights of the constructor stay."""
        if self.is_init or (self.inheritance and (self.has_inherit_hook or self.is_loaded)):
            return
        if self.inheritance:
            raise InputError(
                "init_cfg=dict(type='Inherit') needs the run's images, and so runner_type='GVTRunner' with its "
                'default_hooks.inherit on. mmengine.registry.RUNNERS.build(cfg) obeys runner_type, and '
                'Runner.from_cfg(cfg) does not. Without that hook, '
                "give init_cfg=None or weights from `mmgvt inherit` as dict(type='Pretrained', checkpoint=...)."
            )
        entry = _parse_pretrained(self.init_cfg)
        if entry is None:
            level = logging.WARNING if self.frozen_stages >= 0 else logging.INFO
            print_log(
                'GVT has no init_cfg: it keeps random weights, unless load_from or resume follows', 'current', level
            )
        else:
            print_log(load_weights(self, entry['checkpoint'], entry.get('prefix')), 'current')
        self.is_init = True

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: stamp.Metadata, *rest: Any) -> None:
        """Adapts a whole model's checkpoint as `load_weights` would. A mismatch is left for `_raise_mismatch`."""
        state = {key[len(prefix) :]: tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
        if not state:
            self._mismatch = (
                f'The checkpoint has no tensor under {prefix!r}. If it holds a backbone alone, give it as '
                "the backbone's init_cfg, or with --pretrained."
            )
            return
        stamp.compare(self.architecture, metadata, 'the checkpoint')  # torch's own checks could not notice this
        try:
            adapted, summary = adapt_state_dict(self, state, metadata, 'the checkpoint')
        except CheckpointError as error:
            self._mismatch = str(error)
        else:
            for key in state:
                del state_dict[prefix + key]
            state_dict.update({prefix + key: tensor for key, tensor in adapted.items()})
            self.is_loaded = True
            if prefix:  # without one, the caller is `load_weights`, which knows the source
                print_log(summary, 'current')
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


def _raise_mismatch(backbone: GVTBackbone, incompatible_keys: object) -> None:
    """Raises for mismatched weights if mmengine is loading them, since mmengine would only warn.

    torch's `load_state_dict` keeps its usual contract: it raises or returns the keys, as `strict` says.
    """
    mismatch, backbone._mismatch = backbone._mismatch, None
    if mismatch and compat.is_from_mmengines_loader(incompatible_keys):
        raise CheckpointError(mismatch)
