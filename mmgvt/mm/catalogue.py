"""Making the shipped configs known to mmengine's `mmgvt::` bases and to mmpretrain's list of models."""

from __future__ import annotations

from types import ModuleType

from mmengine.config import Config

from ..utils.packages import after_import
from .config import SHIPPED, find_config

_PREFIX = 'mmgvt::'


def allow_shipped_bases() -> None:
    """mmengine has a fixed list of packages for `_base_`, and would build each entry in a registry of that name."""
    own = Config._get_cfg_path

    def get_cfg_path(cfg_path: str, filename: str) -> tuple[str, str | None]:
        if not cfg_path.startswith(_PREFIX):
            return own(cfg_path, filename)
        base = SHIPPED / cfg_path[len(_PREFIX) :]
        return str(base if base.is_file() else find_config(cfg_path[len(_PREFIX) :])), None

    Config._get_cfg_path = staticmethod(get_cfg_path)


def list_in_mmpretrain() -> None:
    """Once something imports mmpretrain, which takes seconds."""

    def register(models: ModuleType) -> None:
        models.ModelHub.register_model_index(SHIPPED / 'imagenet' / 'metafile.yml', config_prefix=SHIPPED.parent)

    after_import('mmpretrain.apis.model', register)
