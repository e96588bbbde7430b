"""Preparing one split of a data folder for a model that was trained on other data, or on another export of it."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from ...errors import InputError
from ..index import DatasetIndex
from ..io.images import COLOUR
from ..io.names import TEST, TRAIN, VAL, match_classes

ALL = 'all'
CHOICES = (TRAIN, VAL, TEST, ALL)
_NAMES_SHOWN = 8
_HIGHEST_VALUE = (1 << 16) - 2


def split_for_model(index: DatasetIndex, split: str, classes: Sequence[str]) -> DatasetIndex:
    """The images of `split` as both the training and the validation split, with the model's `classes` by name."""
    records = [record for name, own in index.splits.items() if split in (name, ALL) for record in own]
    if not records:
        raise InputError(f'{index.root} has no {split} split. It has {" and ".join(index.splits)}.')
    if split in (TEST, ALL) and index.is_test_damaged:
        raise InputError('The test split has problems, listed above, so its score would be wrong.')
    matched = match_classes(index.classes, classes)
    places = [matched.get(name, -1) for name in index.classes]
    used = sorted({label for record in records for label in record.usable_labels()})
    if unknown := [index.classes[label] for label in used if places[label] < 0]:
        remedy = ' If that is the void, give it with --ignore-label.' if index.labels else ''
        raise InputError(
            f'The {split} split has classes that the model lacks: {unknown[:_NAMES_SHOWN]}. '
            f'It knows {list(classes[:_NAMES_SHOWN])}{" and more" * (len(classes) > _NAMES_SHOWN)}.{remedy}'
        )
    relabelled = [record.relabelled(places) for record in records]
    own_ids = index.category_ids.get(split) or index.category_ids.get(TRAIN, {})
    renamed = {classes[place]: own_ids.get(name) for name, place in zip(index.classes, places) if place >= 0}
    return replace(
        index,
        classes=list(classes),
        splits={TRAIN: relabelled, VAL: relabelled},
        labels=_values(index, places, len(classes)),
        category_ids={TRAIN: renamed},
    )


def _values(index: DatasetIndex, places: Sequence[int], count: int) -> list[int]:
    """Each of the model's classes' value in these masks. A class that they lack gets one that they do not use."""
    if not index.labels:
        return []
    values = dict(zip(places, index.labels))
    used = {label % COLOUR for label in index.labels}
    spare = (value for value in range(_HIGHEST_VALUE, 0, -1) if value not in used)
    return [values[place] if place in values else next(spare) for place in range(count)]
