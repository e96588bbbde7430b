"""Unpacks CIFAR-10 into files and lists that mmpretrain reads."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from mmgvt.utils.files import write_text


def unpack(archive: Path, folder: Path) -> None:
    """Lists train, test, and the training set cut in two for tuning: tune_train and tune_test."""
    if (folder / 'test.txt').exists():
        return
    packed, lists = np.load(archive), {}
    for split in 'train', 'test':
        jpegs, offsets, labels = (packed[f'{split}_{part}'] for part in ('jpeg', 'offsets', 'y'))
        (folder / split).mkdir(parents=True, exist_ok=True)
        for index, jpeg in enumerate(np.split(jpegs, offsets[1:-1])):
            (folder / split / f'{index}.jpg').write_bytes(jpeg.tobytes())
        lists[split] = [f'{split}/{index}.jpg {label}\n' for index, label in enumerate(labels)]
    cut = len(lists['train']) * 9 // 10
    for name, lines in dict(tune_train=lists['train'][:cut], tune_test=lists['train'][cut:], **lists).items():
        write_text(folder / f'{name}.txt', ''.join(lines))
