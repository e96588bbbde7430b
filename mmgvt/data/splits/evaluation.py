"""Preparing one split of a data folder for a model that was trained on other data, or on another export of it."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from ...errors import InputError
from ..index import DatasetIndex
from ..io.images import COLOUR
from ..io.names import TEST, TRAIN, VAL, match_classes

ALL = 'all'
SPLIT_CHOICES = (TRAIN, VAL, TEST, ALL)
_NAMES_SHOWN = 8
_HIGHEST_VALUE = (1 << 16) - 2


def split_for_model(index: DatasetIndex, split: str, classes: Sequence[str]) -> DatasetIndex:
    """Returns an index whose training and validation splits are both `split`, relabelled to a model's `classes`."""
    records = [record for name in index.splits if split in (name, ALL) for record in index.splits[name]]
    if not records:
        raise InputError(f'{index.root} has no {split} split. It has {" and ".join(index.splits)}.')
    if split in (TEST, ALL) and index.is_test_damaged:
        raise InputError('The test split has problems, listed above, so its score would be wrong.')
    matched = match_classes(index.classes, classes)
    class_ids = [matched.get(name, -1) for name in index.classes]
    used = sorted({label for record in records for label in record.usable_labels()})
    if unknown := [index.classes[label] for label in used if class_ids[label] < 0]:
        remedy = ' If that is the void, give it with --ignore-label.' if index.labels else ''
        raise InputError(
            f'The {split} split has classes that the model lacks: {unknown[:_NAMES_SHOWN]}. '
            f'It knows {list(classes[:_NAMES_SHOWN])}{" and more" * (len(classes) > _NAMES_SHOWN)}.{remedy}'
        )
    relabelled = [record.relabelled(class_ids) for record in records]
    category_ids = index.category_ids.get(split) or index.category_ids.get(TRAIN) or index.category_ids.get(VAL, {})
    renamed = {classes[class_id]: category_ids.get(name) for name, class_id in matched.items()}
    return replace(
        index,
        classes=list(classes),
        splits={TRAIN: relabelled, VAL: relabelled},
        labels=_mask_values(index, class_ids, len(classes)),
        category_ids={TRAIN: renamed},
    )


def _mask_values(index: DatasetIndex, class_ids: Sequence[int], count: int) -> list[int]:
    """Returns the mask value of each of the model's classes. A class that the masks lack gets an unused value."""
    if not index.labels:
        return []
    values = dict(zip(class_ids, index.labels))
    used = {label % COLOUR for label in index.labels}
    spare = (value for value in range(_HIGHEST_VALUE, 0, -1) if value not in used)
    return [values[class_id] if class_id in values else next(spare) for class_id in range(count)]
