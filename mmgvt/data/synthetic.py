"""Generated images of coloured shapes, in COCO's format and in ADE20K's."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ('disc', 'box', 'triangle')
_CORNERS = (20, 4, 3)
_COLOURS = ((215, 70, 60), (70, 190, 80), (70, 100, 220))


def _scene(random: np.random.Generator, side: int) -> tuple[Image.Image, Image.Image, list[dict[str, object]]]:
    """Draws one to three shapes, each in a quarter. In the label map, 0 is void, 1 background and 2 a disc."""
    backdrop = Image.fromarray(random.integers(70, 170, (4, 4, 3), np.uint8)).resize((side, side))
    labels, objects = Image.new('L', (side, side), 1), []
    for quarter in random.permutation(4)[: random.integers(1, 4)].tolist():
        kind, radius = int(random.integers(3)), random.uniform(0.14, 0.23) * side
        centre = np.array(divmod(quarter, 2)) * side / 2 + random.uniform(radius, side / 2 - radius, 2)
        angles = random.uniform(0, 2 * np.pi) + np.arange(_CORNERS[kind]) * 2 * np.pi / _CORNERS[kind]
        points = (centre + radius * np.stack([np.cos(angles), np.sin(angles)], 1)).round()
        polygon = points.ravel().tolist()
        ImageDraw.Draw(backdrop).polygon(polygon, tuple((_COLOURS[kind] + random.integers(-35, 35, 3)).tolist()))
        ImageDraw.Draw(labels).polygon(polygon, kind + 2, outline=0)
        box = [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]
        objects.append(dict(category_id=kind + 1, bbox=box, area=box[2] * box[3], segmentation=[polygon], iscrowd=0))
    noisy = np.asarray(backdrop) + random.normal(0, 8, (side, side, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), labels, objects


def generate(root: Path, train: int, val: int, side: int = 128) -> tuple[Path, Path]:
    """Writes `train` and `val` images in both formats, and returns the COCO folder and the ADE20K folder."""
    coco, ade = root / 'coco', root / 'ade'
    random = np.random.default_rng(0)
    for coco_split, ade_split, count in ('train2017', 'training', train), ('val2017', 'validation', val):
        folders = coco / coco_split, ade / 'images' / ade_split, ade / 'annotations' / ade_split, coco / 'annotations'
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        images: list[dict] = []
        annotations: list[dict] = []
        for number in range(1, count + 1):
            image, labels, objects = _scene(random, side)
            name = f'{ade_split}_{number:04}'
            for folder in folders[:2]:
                image.save(folder / f'{name}.jpg', quality=95)
            labels.save(folders[2] / f'{name}.png')
            images.append(dict(id=number, file_name=f'{name}.jpg', width=side, height=side))
            annotations += [dict(entry, id=10 * number + i, image_id=number) for i, entry in enumerate(objects)]
        categories = [dict(id=number, name=name) for number, name in enumerate(CLASSES, 1)]
        document = dict(info={}, images=images, annotations=annotations, categories=categories)
        (folders[3] / f'instances_{coco_split}.json').write_text(json.dumps(document))
    (ade / 'classes.txt').write_text('\n'.join(('void', 'background', *CLASSES)) + '\n')
    return coco, ade
