"""Saving a file for each tested image."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import Callable, Sequence, Sized

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from ....utils import files

Naming = Callable[[Sequence[Path]], Sequence[Path]]
Writer = Callable[[BaseDataElement, dict, Path], None]


def label_map_names(images: Sequence[Path]) -> list[Path]:
    """Returns `city/1.png` for `city/1.jpg`. Images that differ only in their suffix keep it."""
    paths = files.relative_to_common_folder(images)
    uses = Counter(path.with_suffix('') for path in paths)
    return [path.with_suffix('.png') if uses[path.with_suffix('')] == 1 else Path(f'{path}.png') for path in paths]


def unpadded_length(runner: Runner, dataset: Sized) -> int:
    """Returns this rank's number of samples, without those that a sampler repeats to give all ranks equally many."""
    return len(range(runner.rank, len(dataset), runner.world_size))


class SavePerImageHook(Hook):
    """Writes one file below `folder` for each tested image, for the --out and --show-dir of `mmgvt test`."""

    def __init__(self, folder: Path, naming: Naming, write: Writer) -> None:
        self.folder, self.naming, self.write = folder, naming, write
        self._targets: dict[Path, Path] = {}
        self._remaining = 0

    def before_test(self, runner: Runner) -> None:
        """Names every file, and refuses the test if one of them would replace a file of the user's."""
        dataset = runner.test_dataloader.dataset
        listed = (dataset.get_data_info(index)['img_path'] for index in range(len(dataset)))
        images = list(dict.fromkeys(Path(os.path.abspath(image)) for image in listed))
        self._targets = {image: self.folder / name for image, name in zip(images, self.naming(images))}
        files.require_writable(self._targets.values())
        self._remaining = unpadded_length(runner, dataset)  # only one rank may write each

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: Sequence[BaseDataElement] = ()
    ) -> None:
        for sample in outputs[: self._remaining]:
            with files.output(self._targets[Path(os.path.abspath(sample.img_path))]) as partial:
                self.write(sample, runner.test_dataloader.dataset.metainfo, partial)
            self._remaining -= 1
