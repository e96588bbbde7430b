"""`check`: reads a data folder and reports its problems."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

from ..data import DatasetIndex, check_dataset
from ..viz.preview import draw_labels


def check(
    folder: str | Path,
    task: str | None = None,
    channels: int | None = None,
    ignore_label: int | str | None = None,
    crowds: str = 'auto',
    show_dir: str | Path | None = None,
    format: str | None = None,
    images: str | Sequence[str] | None = None,
    labels: str | Sequence[str] | None = None,
) -> DatasetIndex[Any]:
    """Reads every file of a data folder, and returns its classes, splits, problems and notes.

    Args:
        folder: The data folder.
        task: 'detection', 'segmentation', 'classification' or 'distillation'; by default, inferred from the format.
        channels: The channels that the model is to take; by default, those of the images.
        ignore_label: The masks' void: a value, a class's name, a colour as #rrggbb, or 'none'. By default, 255.
        crowds: Whether COCO's objects with iscrowd=1 are to be learned: 'train', 'ignore' or 'auto'.
        show_dir: A folder in which to draw the labels of some images, as training will see them.
        format: The format's name, such as 'coco' or 'masks'; by default, recognised from the files.
        images: Where the images are: one or several paths within the folder, in which `*` stands for any text.
        labels: Where the labels are, in the same way.
    """
    index = check_dataset(folder, task, channels, ignore_label, crowds, format, images, labels)
    if show_dir is not None:
        draw_labels(index, Path(show_dir))
    return index
