"""Unpacks CIFAR-10 into files and lists that mmpretrain reads."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from mmgvt.utils.files import write_text


def unpack(archive: Path, folder: Path) -> None:
    """Writes the images of each split to a folder, and lists them with their labels in train.txt and test.txt."""
    if (folder / 'test.txt').exists():
        return
    packed = np.load(archive)
    for split in 'train', 'test':
        jpegs, offsets, labels = (packed[f'{split}_{part}'] for part in ('jpeg', 'offsets', 'y'))
        (folder / split).mkdir(parents=True, exist_ok=True)
        for index, jpeg in enumerate(np.split(jpegs, offsets[1:-1])):
            (folder / split / f'{index}.jpg').write_bytes(jpeg.tobytes())
        lines = (f'{split}/{index}.jpg {label}\n' for index, label in enumerate(labels))
        write_text(folder / f'{split}.txt', ''.join(lines))
