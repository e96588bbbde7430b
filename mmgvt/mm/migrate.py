"""What earlier formats of work folders need."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Sequence

from mmengine.config import Config
from mmengine.registry import FUNCTIONS

from .config_nodes import dicts_in, type_name


@FUNCTIONS.register_module()
def format_1_holdout(images: Sequence[Path]) -> set[Path]:
    """Returns the tenth of the images that a distillation of format 1 held out. Its folder keeps no list of them."""
    ranked = sorted(images, key=lambda image: zlib.crc32(image.name.encode(errors='replace')))
    return set(ranked[: max(1, len(images) // 10)])


def migrate(cfg: Config) -> None:
    """Rewrites a saved config of an earlier format."""
    for node in dicts_in(cfg._cfg_dict):
        if type_name(node) == 'UnlabelledImages' and 'recipe_rules' not in cfg and node.get('format_1', True):
            node['holdout'] = 'format_1_holdout'
        node.pop('format_1', None)
