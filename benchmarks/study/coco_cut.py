"""The COCO sample, cut down to its commonest classes."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path

from mmgvt.utils.files import atomic

CLASSES = 3


def cut(sample: Path, folder: Path) -> None:
    """Writes the cut dataset. Training keeps the images that show one of the classes, and validation keeps all."""
    if (folder / 'val.json').exists():
        return
    documents = {x: json.loads((sample / f'annotations/instances_{x}2017.json').read_text()) for x in ('train', 'val')}
    counts = Counter(entry['category_id'] for entry in documents['train']['annotations'])
    kept = {category for category, _ in counts.most_common(CLASSES)}
    folder.mkdir(parents=True, exist_ok=True)
    for split, document in documents.items():
        objects = [entry for entry in document['annotations'] if entry['category_id'] in kept]
        shown = {entry['image_id'] for entry in objects}
        images = [image for image in document['images'] if split == 'val' or image['id'] in shown]
        categories = [category for category in document['categories'] if category['id'] in kept]
        if not (folder / split).exists():
            (folder / split).symlink_to(sample / f'{split}2017')
        with atomic(folder / f'{split}.json') as partial:  # and not as an output, which is never read as data
            partial.write_text(json.dumps(dict(images=images, annotations=objects, categories=categories)))
