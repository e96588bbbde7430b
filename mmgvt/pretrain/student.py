"""The network that is to be pretrained, as a preset or a config describes it. A preset needs only torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Sequence

import torch

from ..errors import InputError
from ..network import GVT, presets
from ..network.architecture import Architecture
from .normalizer import IMAGENET_MEAN, IMAGENET_STD

if TYPE_CHECKING:
    from mmengine.config import Config

# Arguments that say how a task uses the backbone, and not what its weights mean.
_TASK_ARGUMENTS = ('type', '_scope_', 'init_cfg', 'out_indices', 'frozen_stages', 'norm_eval', 'drop_path_rate')


class Student(NamedTuple):
    """The arguments of a `GVT`, and how the model that will use it normalises pixels."""

    backbone: dict[str, Any]
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    bgr: bool = False

    @staticmethod
    def from_name(name: str, settings: Mapping[str, object] | None) -> Student:
        """Returns the preset `name` with the arguments `settings`, or the config `name` with those overrides."""
        if presets.is_preset(name):
            return Student({'arch': name, **(settings or {})})
        from ..mm.config import load_config
        from ..mm.config_nodes import backbones_in

        cfg = load_config(name, settings)
        backbones = backbones_in(cfg.get('model'))
        if len(backbones) != 1:
            raise InputError(
                f'--student needs a preset or a config with one GVTBackbone, and {name} has {len(backbones)}'
            )
        return Student.from_config(cfg, backbones[0])

    @staticmethod
    def from_config(cfg: Config, backbone: Mapping[str, Any]) -> Student:
        """Returns the student for one of a config's backbones."""
        from ..mm.config_nodes import preprocessor_of, takes_rgb

        preprocessor = preprocessor_of(cfg)
        undilated = dict(output_stride=32) if 'output_stride' in backbone else {}  # as the donor's maps are
        return Student(
            backbone={key: value for key, value in {**backbone, **undilated}.items() if key not in _TASK_ARGUMENTS},
            mean=preprocessor.get('mean') or [0.0],
            std=preprocessor.get('std') or [1.0],
            bgr=not takes_rgb(preprocessor),
        )

    def build(self) -> GVT:
        """Builds the network, with random weights and all four outputs."""
        try:
            return GVT(**{**self.backbone, 'drop_path_rate': 0.0, 'out_indices': (0, 1, 2, 3)})
        except (TypeError, ValueError) as error:
            raise InputError(error) from error

    def architecture(self) -> Architecture:
        """Checks the arguments and returns the architecture, without allocating weights."""
        with torch.device('meta'):
            return self.build().architecture
