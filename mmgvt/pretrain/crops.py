"""The datasets of pretraining: a folder's images, and windows of another dataset's."""

from __future__ import annotations

import json
from itertools import count, islice
from pathlib import Path
from typing import Any, Iterator

import torch
from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS, FUNCTIONS, TRANSFORMS
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..data.unlabelled import list_images, scored_part
from .images import centre_crop, random_crop, random_window, read_colour
from .top1 import imagenet_labels
from .unlabelled_view import without_masks

NO_LABEL = -1
_MOST_WINDOWS = 4  # from each image that is loaded
_CROPS_AHEAD = 32  # that the workers keep ready: several steps' worth, since images differ in the time that they take


@DATASETS.register_module()
class UnlabelledImages(BaseDataset):
    """The training images below `data_root`, or with `test_mode` the held-out ones and any ImageNet labels.

    `ann_file` lists them, if `--data` has made one. `holdout` names a registered function that chooses the
    validation images of a folder that has none, in place of the usual rule.
    """

    def __init__(self, holdout: str | None = None, **settings: Any) -> None:
        self.holdout = FUNCTIONS.get(holdout) if holdout else None
        super().__init__(**settings)

    def load_data_list(self) -> list[dict[str, object]]:
        """Reads the list, or makes one."""
        if self.ann_file:
            images = [Path(self.data_root, name) for name in json.loads(Path(self.ann_file).read_bytes())['images']]
        else:
            splits = list_images(self.data_root, self.holdout)
            images = scored_part(splits['val']) if self.test_mode else splits['train']
        labels = imagenet_labels(images) if self.test_mode else {}
        return [dict(img_path=str(image), label=labels.get(image, NO_LABEL)) for image in images]


@TRANSFORMS.register_module()
class LoadSquareCrop:
    """RGB bytes: a random part of the image, flipped at random, or without `augment` its centre."""

    def __init__(self, size: int, augment: bool) -> None:
        self.size, self.crop = size, random_crop if augment else centre_crop

    def __call__(self, results: dict[str, Any]) -> dict[str, object]:
        pixels = self.crop(read_colour(Path(results['img_path'])), self.size)
        return dict(inputs=pixels, labels=results.get('label', NO_LABEL))


class _Windows(IterableDataset):
    def __init__(self, dataset: BaseDataset, size: int, reverse_channels: bool) -> None:
        self.dataset, self.size, self.reverse_channels = dataset, size, reverse_channels

    def __iter__(self) -> Iterator[Tensor]:
        for _ in count():
            image = self.dataset[int(torch.randint(len(self.dataset), ()))]['inputs']
            for _ in range(max(1, min(_MOST_WINDOWS, image.shape[1:].numel() // (2 * self.size) ** 2))):
                window = random_window(image, self.size, self.size)
                yield window.flip(0) if self.reverse_channels else window


class DatasetCrops:
    """Draws batches of windows of a training dataset's images, at the scale that its own pipeline gives them."""

    def __init__(self, loader: DataLoader, size: int, reverse_channels: bool) -> None:
        windows, workers = _Windows(without_masks(loader.dataset), size, reverse_channels), loader.num_workers
        ahead = max(2, -(-_CROPS_AHEAD // workers)) if workers else None
        self._windows = iter(DataLoader(windows, batch_size=None, num_workers=workers, prefetch_factor=ahead))

    def __call__(self, number: int) -> Tensor:
        """(number, channels, size, size) pixels."""
        return torch.stack(list(islice(self._windows, number)))
