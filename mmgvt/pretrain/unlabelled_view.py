"""A training dataset that gives the same kind of images without decoding their masks."""

from __future__ import annotations

import copy
from typing import Any, Iterator

from mmengine.dataset import BaseDataset, RepeatDataset

_PACKAGES = ('mmengine.', 'mmcv.', 'mmdet.', 'mmseg.', 'mmgvt.')
_CONTAINERS = ('Compose', 'RandomChoice', 'RandomApply')
# Each of these works on a sample that has no masks. Any other step might read them.
_STEPS = {
    *('LoadImageFromFile', 'LoadColourWindow', 'LoadNormalizedImage', 'LoadAnnotations', 'LoadLabelMap'),
    *('Resize', 'RandomResize', 'RandomChoiceResize', 'RandomCrop', 'RandomTile', 'RandomFlip', 'Pad'),
    *('PhotoMetricDistortion', 'Normalize', 'PackDetInputs', 'PackSegInputs'),
}


def _steps_in(step: Any) -> Iterator[Any]:
    """The step, and every step inside it."""
    yield step
    if type(step).__name__ in _CONTAINERS:
        inner = step.transforms
        for each in inner if isinstance(inner, (list, tuple)) else [inner]:
            yield from _steps_in(each)


def _is_known(step: object) -> bool:
    return type(step).__module__.startswith(_PACKAGES) and type(step).__name__ in (*_STEPS, *_CONTAINERS)


def _loads_a_label_map(step: object) -> bool:
    package, name = type(step).__module__.partition('.')[0], type(step).__name__
    return (package, name) in (('mmseg', 'LoadAnnotations'), ('mmgvt', 'LoadLabelMap'))


def _drop_encoded_masks(results: dict[str, Any]) -> dict[str, Any]:
    """`RandomTile` would decode each object's mask to cut it."""
    for instance in results.get('instances', ()):
        instance.pop('mask', None)
    return results


def without_masks(dataset: Any) -> Any:
    """A view of `dataset` that reads no label maps and draws no instance masks. `dataset` is left as it is.

    Boxes cost little and steer the crops, so they stay. mmseg's `RandomCrop` no longer avoids crops of one class.
    If the dataset or a step of its pipeline might need the masks, the result is `dataset` itself.
    """
    inner = dataset.dataset if type(dataset) is RepeatDataset else dataset
    is_plain = all(
        getattr(type(inner), name, None) is vars(BaseDataset)[name] for name in ('__getitem__', 'prepare_data')
    )
    if not is_plain or not all(map(_is_known, _steps_in(inner.pipeline))):
        return dataset
    view = copy.copy(inner)
    view.pipeline = copy.deepcopy(inner.pipeline)
    for step in _steps_in(view.pipeline):
        if isinstance(getattr(step, 'transforms', None), list):
            step.transforms = [each for each in step.transforms if not _loads_a_label_map(each)]
        elif type(step).__name__ == 'LoadAnnotations':
            step.with_mask = step.with_seg = False
        elif hasattr(step, 'cat_max_ratio'):
            step.cat_max_ratio = 1.0
    view.pipeline.transforms.insert(0, _drop_encoded_masks)
    return view
