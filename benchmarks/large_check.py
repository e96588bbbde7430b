"""Times `mmgvt check` on large sets: python benchmarks/large_check.py COCO_SAMPLE OUT [--annotations]

It repeats the sample's training images, as links, and their annotations, up to 120,000 images. The files are therefore
read from memory. One image has a gap in its middle, and must be found.

With --annotations it repeats only the annotations, up to 1, 3 and 10 times as many as COCO's training file has. Each
keeps every fourth corner of its polygons, so that the largest file fits the memory of a small machine.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

IMAGES = 120_000
COCO_ANNOTATIONS = 860_001


def many_images(sample: Path, document: dict, out: Path) -> str:
    objects, images, annotations = defaultdict(list), [], []
    for entry in document['annotations']:
        objects[entry['image_id']].append(entry)
    (out / 'train').mkdir(parents=True)
    for number, image in zip(range(IMAGES), cycle(document['images'])):
        (out / f'train/{number}.jpg').symlink_to(sample / 'train2017' / image['file_name'])
        images.append(dict(image, id=number, file_name=f'{number}.jpg'))
        annotations += [dict(entry, image_id=number) for entry in objects[image['id']]]
    (out / 'train.json').write_text(json.dumps(dict(document, images=images, annotations=annotations)))
    return f'{IMAGES} images and {len(annotations)} annotations'


def many_annotations(sample: Path, document: dict, out: Path, count: int) -> str:
    entries = []
    for entry in (entry for entry in document['annotations'] if not entry['iscrowd']):
        corners = list(zip(entry['segmentation'][0][::2], entry['segmentation'][0][1::2]))
        kept = corners[::4] if len(corners) >= 16 else corners
        entries.append(json.dumps(dict(entry, bbox=[], segmentation=[[value for corner in kept for value in corner]])))
    out.mkdir(parents=True)
    (out / 'train').symlink_to(sample / 'train2017')
    with open(out / 'train.json', 'w') as file:
        file.write(json.dumps(dict(document, annotations=None)).replace('"annotations": null', '"unused": 0')[:-1])
        file.write(f', "annotations": [{entries[0]}')
        file.writelines(f',{entry}' for entry in islice(cycle(entries), count - 1))
        file.write(']}')
    return f'{count} annotations'


def check(folder: Path, title: str) -> list[str]:
    """Prints the time and the peak memory, and returns the problems."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, '-m', 'mmgvt', 'check', folder, '--json'], stdout=subprocess.PIPE)
    report, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
    print(f'{title}: {time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 2**20:.1f} GB; {report["problems"]}')
    return report['problems']


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('sample', type=lambda name: Path(name).absolute())
    parser.add_argument('out', type=Path)
    parser.add_argument('--annotations', action='store_true')
    args = parser.parse_args()
    document = json.loads((args.sample / 'annotations/instances_train2017.json').read_text())
    if args.annotations:
        for times in 1, 3, 10:
            folder = args.out / str(times)
            check(folder, many_annotations(args.sample, document, folder, times * COCO_ANNOTATIONS))
        return
    title, victim = many_images(args.sample, document, args.out), args.out / f'train/{IMAGES // 2}.jpg'
    content = victim.read_bytes()
    victim.unlink()
    victim.write_bytes(content[: len(content) // 2] + content[len(content) // 2 + 4096 :])
    if victim.name not in ''.join(check(args.out, title)):
        sys.exit('The damaged image was not found')


if __name__ == '__main__':
    main()
