"""Reading back the annotation files that --data wrote into a work folder."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Mapping

from mmengine.config import Config

from ..utils import files
from ..weights.work_dir import INDEX_FOLDER
from .config_nodes import dicts_in, inner_dataset


def listed_images(cfg: Config, loader: str) -> list[str]:
    """Returns the images that one loader of a saved config reads, as paths within its data folder.

    The list is empty if --data did not write the loader's annotation file, or if that file is gone.
    """
    path = Path(inner_dataset(cfg[loader].dataset).get('ann_file') or '') if cfg.get(loader) else Path()
    candidates = path, Path(cfg.filename or '').parent / INDEX_FOLDER / path.name  # the run may have moved
    if path.parent.name != INDEX_FOLDER or not (found := [each for each in candidates if each.is_file()]):
        return []
    content = json.loads(found[0].read_bytes())
    rows = content.get('data_list') or content.get('images') or []
    return [row if isinstance(row, str) else row.get('img_path') or row['file_name'] for row in rows]


def with_own_annotations(cfg: Config, annotations: Mapping[Path, str]) -> tuple[Config, dict[Path, str]]:
    """Returns a copy of `cfg` that reads no other run's annotation files, and `annotations` with the copies to write.

    So a run that began from another one, such as a conversion, still tests after that one is deleted.
    """
    cfg, to_write, folder = copy.deepcopy(cfg), dict(annotations), Path(cfg.work_dir, INDEX_FOLDER).absolute()
    for node in dicts_in(cfg):
        path = Path(str(node.get('ann_file')))
        if path.parent.name == INDEX_FOLDER and path.parent.resolve() != folder.resolve() and files.is_output(path):
            text = path.read_text('utf-8')
            own = files.free_path_for(folder / path.name, text)
            node['ann_file'], to_write[own] = str(own), text
    return cfg, to_write
