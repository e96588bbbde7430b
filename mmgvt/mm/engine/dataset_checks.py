"""Refusing a dataset that does not fit the model, where the toolboxes would fail obscurely or train wrongly."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Sequence

import numpy as np
from mmengine.dataset import BaseDataset
from PIL import Image

from ...data.io.names import folded
from ...data.validate.mask_values import IGNORE_INDEX
from ...errors import InputError
from ..config_nodes import dicts_in, is_standard, type_name

REMEDY = '`mmgvt train CONFIG --data DIR` sets all of this from the data.'
_CLASS_HEADS = ('Shared2FCBBoxHead', 'ConvFCBBoxHead', 'FCNMaskHead', 'UPerHead', 'FCNHead', 'LinearClsHead')
_CLASSES_SHOWN = 8
_MASKS_SAMPLED = 100


def check_dataset_config(dataset: dict) -> None:
    """Refuses a missing annotation file, and a CocoDataset whose file lists other classes or another order.

    mmdet numbers classes in the order of the file, but names them in the order of the config.
    """
    for node in dicts_in(dataset):
        is_listed = type_name(node) in ('ListedDataset', 'UnlabelledImages') and node.get('ann_file')
        if is_listed and not Path(node.get('data_root') or '', node['ann_file']).is_file():
            raise InputError(f'There is no annotation file at {node["ann_file"]}. --data DIR writes it.')
        if not is_standard(node, 'CocoDataset', ['mmdet']):
            continue
        from mmdet.datasets import CocoDataset

        path = Path(node.get('data_root') or '', node.get('ann_file') or '')
        if not path.is_file():
            if '://' in f'{node.get("data_root")}{node.get("ann_file")}' or node.get('backend_args'):
                continue
            raise InputError(f'There is no annotation file at {path}. {REMEDY}')
        wanted = list((node.get('metainfo') or {}).get('classes') or CocoDataset.METAINFO['classes'])
        listed = [category['name'] for category in json.loads(path.read_bytes()).get('categories', [])]
        if [name for name in listed if name in wanted] != wanted:
            raise InputError(
                f'The config has {len(wanted)} classes, {wanted[:_CLASSES_SHOWN]}, but {path} lists '
                f'{len(listed)}, {listed[:_CLASSES_SHOWN]}. Their names and order must agree. {REMEDY}'
            )


def check_class_count(model: dict, classes: Sequence[str]) -> None:
    """Refuses a model whose heads have another number of classes than the data."""
    heads = {
        node['num_classes'] for node in dicts_in(model) if type_name(node) in _CLASS_HEADS and 'num_classes' in node
    }
    if classes and heads - {len(classes)}:
        raise InputError(
            f'The data has {len(classes)} classes, but the heads have num_classes={sorted(heads)}. {REMEDY}'
        )


def check_class_order(saved: Sequence[str], listed: Sequence[str], source: str | None) -> None:
    """Refuses data in which a class of the checkpoint `source` has moved. A class may have been renamed."""
    before, now = ([folded(str(name)) for name in names] for names in (saved, listed))
    for index, (old, new) in enumerate(zip(before, now)):
        if old != new and (old in now or new in before):
            raise InputError(
                f'Class {index} is {saved[index]!r} in {source}, but {listed[index]!r} in the data. '
                '`mmgvt test --data DIR` matches classes by name. To resume, give the work folder as the config and '
                'leave out --data.'
            )


def check_label_maps(dataset: BaseDataset) -> None:
    """Refuses masks that, as mmseg reads them, hold labels beyond the classes or only one class. It reads a sample."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, _MASKS_SAMPLED).astype(int)).tolist()
    records = [dataset.get_data_info(index) for index in indices]
    classes, seen = len(dataset.metainfo['classes']), set()
    for record in records:
        path = Path(record.get('seg_map_path') or '')
        if 'reduce_zero_label' not in record or record.get('label_map') or not path.is_file():
            return  # not a local mask that mmseg reads as it stands
        with Image.open(path) as image:
            labels = set(np.unique(np.asarray(image)).tolist()) - {IGNORE_INDEX}
        if record['reduce_zero_label']:
            labels = {label - 1 for label in labels if label}
        if labels and max(labels) >= classes:
            raise InputError(f'{path} has a label beyond the {classes} classes of the config. {REMEDY}')
        seen |= labels
    if len(seen) < 2 <= classes:
        erased = '0 and 255 are' if records[0]['reduce_zero_label'] else '255 is'
        raise InputError(
            f'Only {len(seen)} class is left in {len(records)} masks such as {path}, since {erased} ignored. {REMEDY}'
        )
