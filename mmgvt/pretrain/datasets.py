"""The datasets of pretraining: a folder's images, and crops of another dataset's."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any, Iterator

import torch
from mmengine.dataset import BaseDataset, RepeatDataset
from mmengine.registry import DATASETS, FUNCTIONS, TRANSFORMS
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..data.unlabelled import list_images, validation_subset
from .crops import CropSource, center_crop, crop_source, random_crop, read_rgb
from .teacher import STRIDES
from .top1 import imagenet_labels

NO_LABEL = -1
_IMAGES_MEASURED = 8
_MIN_CROP_SIZE, _MAX_CROP_SIZE = 64, 224
_MAX_CROPS_PER_IMAGE = 4
_PREFETCHED_CROPS = 32  # enough for several steps, since some images take longer to load than others
_PACKAGES = ('mmengine.', 'mmcv.', 'mmdet.', 'mmseg.', 'mmgvt.')
_CONTAINERS = ('Compose', 'RandomChoice', 'RandomApply')
# Each of these works on a sample that has no masks. Any other step might read them.
_STEPS_WITHOUT_MASKS = {
    *('LoadImageFromFile', 'LoadColourWindow', 'LoadNormalizedImage', 'LoadAnnotations', 'LoadLabelMap'),
    *('Resize', 'RandomResize', 'RandomChoiceResize', 'RandomCrop', 'RandomTile', 'RandomFlip', 'Pad'),
    *('PhotoMetricDistortion', 'Normalize', 'PackDetInputs', 'PackSegInputs'),
}


@DATASETS.register_module()
class UnlabelledImages(BaseDataset):
    """Lists the training images below `data_root`, or with `test_mode` the held-out ones and any ImageNet labels.

    `ann_file` is a list of the images, as `--data` writes it. `holdout` names a registered function that chooses the
    validation images of a folder that has none, in place of the usual rule.
    """

    def __init__(self, holdout: str | None = None, **settings: Any) -> None:
        self.holdout = FUNCTIONS.get(holdout) if holdout else None
        super().__init__(**settings)

    def load_data_list(self) -> list[dict[str, object]]:
        if self.ann_file:
            images = [Path(self.data_root, name) for name in json.loads(Path(self.ann_file).read_bytes())['images']]
        else:
            splits = list_images(self.data_root, self.holdout)
            images = validation_subset(splits['val']) if self.test_mode else splits['train']
        labels = imagenet_labels(images) if self.test_mode else {}
        return [dict(img_path=str(image), label=labels.get(image, NO_LABEL)) for image in images]


@TRANSFORMS.register_module()
class LoadSquareCrop:
    """Loads a square crop of RGB bytes: a random one with `augment`, and otherwise the centre of the image."""

    def __init__(self, size: int, augment: bool) -> None:
        self.size, self.crop = size, random_crop if augment else center_crop

    def __call__(self, results: dict[str, Any]) -> dict[str, object]:
        pixels = self.crop(read_rgb(Path(results['img_path'])), self.size)
        return dict(inputs=pixels, labels=results.get('label', NO_LABEL))


def _steps_in(step: Any) -> Iterator[Any]:
    """Yields a pipeline's step, and every step inside it."""
    yield step
    if type(step).__name__ in _CONTAINERS:
        inner = step.transforms
        for each in inner if isinstance(inner, (list, tuple)) else [inner]:
            yield from _steps_in(each)


def _is_known(step: object) -> bool:
    return type(step).__module__.startswith(_PACKAGES) and type(step).__name__ in (*_STEPS_WITHOUT_MASKS, *_CONTAINERS)


def _loads_a_label_map(step: object) -> bool:
    package, name = type(step).__module__.partition('.')[0], type(step).__name__
    return (package, name) in (('mmseg', 'LoadAnnotations'), ('mmgvt', 'LoadLabelMap'))


def _drop_encoded_masks(results: dict[str, Any]) -> dict[str, Any]:
    """Removes the objects' masks, which `RandomTile` would decode to cut them."""
    for instance in results.get('instances', ()):
        instance.pop('mask', None)
    return results


def without_masks(dataset: Any) -> Any:
    """Returns a view of `dataset` that reads no label maps and draws no instance masks. `dataset` is left as it is.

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


class _CropDataset(IterableDataset):
    def __init__(self, dataset: BaseDataset, size: int, reverse_channels: bool) -> None:
        self.dataset, self.size, self.reverse_channels = dataset, size, reverse_channels

    def __iter__(self) -> Iterator[Tensor]:
        while True:
            image = self.dataset[int(torch.randint(len(self.dataset), ()))]['inputs']
            for _ in range(max(1, min(_MAX_CROPS_PER_IMAGE, image.shape[1:].numel() // (2 * self.size) ** 2))):
                crop = random_crop(image, self.size, side=self.size)
                yield crop.flip(0) if self.reverse_channels else crop


def first_images(dataset: Any) -> list[Tensor]:
    """Returns a few of a training dataset's images, as its pipeline gives them."""
    return [dataset[index]['inputs'] for index in range(min(_IMAGES_MEASURED, len(dataset)))]


def crop_size(images: list[Tensor]) -> int:
    """Returns the side of the crops that suit images like these, for inheriting."""
    median_side = sorted(min(image.shape[1:]) for image in images)[len(images) // 2]
    return min(_MAX_CROP_SIZE, max(_MIN_CROP_SIZE, round(median_side / STRIDES[-1]) * STRIDES[-1]))


def dataset_crops(loader: DataLoader, size: int, reverse_channels: bool) -> CropSource:
    """Returns a source of random crops of a training dataset's images, at the scale that its pipeline gives them."""
    crops, workers = _CropDataset(without_masks(loader.dataset), size, reverse_channels), loader.num_workers
    prefetch = max(2, -(-_PREFETCHED_CROPS // workers)) if workers else None
    return crop_source(iter(DataLoader(crops, batch_size=None, num_workers=workers, prefetch_factor=prefetch)))
