"""What a check finds in a data folder."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SPLITS = ('train', 'val')


@dataclass
class Inventory:
    root: Path
    task: str = ''
    classes: list[str] = field(default_factory=list)
    splits: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # records, each with an img_path
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    channels: int = 3
    is_rgb: bool = True  # 8-bit colour, which the toolboxes' own loader and augmentations take
    has_masks: bool = False  # detection
    labels: list[int] = field(default_factory=list)  # segmentation: each class's value in the mask files

    def problem(self, file: Path | str, message: str) -> None:
        self.problems.append(f'{file}: {message}')

    def hold_out(self) -> None:
        """Without a validation split, a tenth of the images becomes one, chosen by their names alone."""
        train = self.splits.get('train', [])
        if self.splits.get('val') or not train:
            return
        if len(train) < 2:
            self.problem(self.root, 'one image cannot serve for both training and validation')
            return
        ranked = sorted(train, key=lambda record: zlib.crc32(Path(record['img_path']).name.encode(errors='replace')))
        chosen = {id(record) for record in ranked[: max(1, len(train) // 10)]}
        self.splits = {split: [r for r in train if (id(r) in chosen) == (split == 'val')] for split in SPLITS}
        self.notes.append(f'There is no validation split, so {len(chosen)} training images are held out as one.')

    def report(self) -> str:
        sizes = ', '.join(f'{len(self.splits.get(split, []))} {split}' for split in SPLITS)
        names = ', '.join(self.classes[:20]) + (', ...' if len(self.classes) > 20 else '')
        return '\n'.join(
            [
                *(f'PROBLEM {problem}' for problem in self.problems),
                f'{self.root}: {self.task} data; {sizes} images; {self.channels} channel(s)',
                *([f'{len(self.classes)} classes: {names}'] if self.classes else []),
                *self.notes,
                f'{len(self.problems)} problem(s) found.' if self.problems else 'No problems found.',
            ]
        )
