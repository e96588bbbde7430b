"""Reading back the annotation files that --data wrote into a work folder."""

from __future__ import annotations

import json
from pathlib import Path

from mmengine.config import Config

from ..weights.work_dir import INDEX_FOLDER
from .config_nodes import inner_dataset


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
