"""Times `mmgvt check` on 120,000 images: python benchmarks/large_check.py COCO_SAMPLE OUT

It repeats the sample's training images, as links, and their annotations. The files are therefore read from memory.
"""

import json
import subprocess
import sys
import time
from collections import defaultdict
from itertools import cycle
from pathlib import Path

COUNT = 120_000


def enlarge(sample: Path, out: Path) -> int:
    document = json.loads((sample / 'annotations/instances_train2017.json').read_text())
    objects, images, annotations = defaultdict(list), [], []
    for entry in document['annotations']:
        objects[entry['image_id']].append(entry)
    (out / 'train').mkdir(parents=True)
    for number, image in zip(range(COUNT), cycle(document['images'])):
        (out / f'train/{number}.jpg').symlink_to(sample / 'train2017' / image['file_name'])
        images.append(dict(image, id=number, file_name=f'{number}.jpg'))
        annotations += [dict(entry, image_id=number) for entry in objects[image['id']]]
    (out / 'train.json').write_text(json.dumps(dict(document, images=images, annotations=annotations)))
    return len(annotations)


if __name__ == '__main__':
    objects = enlarge(Path(sys.argv[1]).absolute(), Path(sys.argv[2]))
    start = time.perf_counter()
    subprocess.run([sys.executable, '-m', 'mmgvt', 'check', sys.argv[2]], check=True)
    print(f'{COUNT} images and {objects} annotations in {time.perf_counter() - start:.0f} s')
