"""Quick checks that a config's classes fit its data, for configs that were edited by hand."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import InputError
from .config import dicts_in, type_name

_REMEDY = '`mmgvt train CONFIG --data DIR` sets all of this from the data.'
_MASKS_SAMPLED = 100


def check_coco_classes(dataset_cfg: dict) -> None:
    """mmdet numbers classes in the order of the file, but names them in the order of the config."""
    from mmdet.datasets import CocoDataset

    for node in dicts_in(dataset_cfg):
        path = Path(node.get('data_root') or '', node.get('ann_file') or '')
        if type_name(node) != 'CocoDataset':
            continue
        if not path.is_file():
            if '://' in f'{node.get("data_root")}{node.get("ann_file")}' or node.get('backend_args'):
                continue
            raise InputError(f'There is no annotation file at {path}. {_REMEDY}')
        wanted = list((node.get('metainfo') or {}).get('classes') or CocoDataset.METAINFO['classes'])
        listed = [category['name'] for category in json.loads(path.read_bytes()).get('categories', [])]
        if [name for name in listed if name in wanted] != wanted:
            raise InputError(
                f'The config has {len(wanted)} classes, {wanted[:8]}, but {path} lists {len(listed)}, {listed[:8]}. '
                f'Their names and order must agree. {_REMEDY}'
            )


def check_heads(model_cfg: dict, dataset: Any) -> None:
    classes = dataset.metainfo.get('classes')
    heads = {node['num_classes'] for node in dicts_in(model_cfg) if type_name(node) in _CLASS_HEADS}
    if classes and heads - {len(classes)}:
        raise InputError(
            f'The data has {len(classes)} classes, but the heads have num_classes={sorted(heads)}. {_REMEDY}'
        )


_CLASS_HEADS = ('Shared2FCBBoxHead', 'ConvFCBBoxHead', 'FCNMaskHead', 'UPerHead', 'FCNHead', 'LinearClsHead')


def check_label_maps(dataset: Any) -> None:
    """Looks at a sample of the masks as mmseg will read them."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, _MASKS_SAMPLED).astype(int)).tolist()
    records = [dataset.get_data_info(index) for index in indices]
    classes, seen = len(dataset.metainfo['classes']), set()
    for record in records:
        path = Path(record.get('seg_map_path') or '')
        if 'reduce_zero_label' not in record or record.get('label_map') or not path.is_file():
            return  # not a local mask that mmseg reads as it stands
        with Image.open(path) as image:
            labels = set(np.unique(np.asarray(image)).tolist()) - {255}
        if record['reduce_zero_label']:
            labels = {label - 1 for label in labels if label}
        if labels and max(labels) >= classes:
            raise InputError(f'{path} has a label beyond the {classes} classes of the config. {_REMEDY}')
        seen |= labels
    if len(seen) < 2 <= classes:
        erased = '0 and 255 are' if records[0]['reduce_zero_label'] else '255 is'
        raise InputError(
            f'Only {len(seen)} class is left in {len(records)} masks such as {path}, since {erased} ignored. {_REMEDY}'
        )
