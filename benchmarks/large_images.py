"""Small objects in large images: python benchmarks/large_images.py OUT

It draws 16-pixel shapes on 4000 x 3000 pictures, trains the demo's detector on them with no setting changed, and gives
its AP and the peak memory of `predict`. It then does the same for the memory of a segmentor with 150 classes.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIZE, SIDE, OBJECTS = (4000, 3000), 16, 20
IMAGES = dict(train=8, val=2)
SHAPES = dict(box=[0, 0, 1, 0, 1, 1, 0, 1], triangle=[0.5, 0, 1, 1, 0, 1])
COLOURS = dict(box=(70, 190, 80), triangle=(70, 100, 220))
CLASSES = 150


def draw(out: Path) -> None:
    random = np.random.default_rng(0)
    for split, count in IMAGES.items():
        for folder in f'objects/{split}', f'regions/images/{split}', f'regions/masks/{split}':
            (out / folder).mkdir(parents=True)
        images, annotations = [], []
        for number in range(count):
            picture = Image.fromarray(random.integers(70, 170, (60, 80, 3), np.uint8)).resize(SIZE, Image.BICUBIC)
            for corner in random.integers(0, np.subtract(SIZE, SIDE), (OBJECTS, 2)):
                name = random.choice(list(SHAPES))
                polygon = (np.reshape(SHAPES[name], (-1, 2)) * SIDE + corner).ravel().tolist()
                colour = tuple((COLOURS[name] + random.integers(-35, 35, 3)).tolist())
                ImageDraw.Draw(picture).polygon([value - 0.5 for value in polygon], colour)
                annotations.append(dict(image_id=number, category_id=list(SHAPES).index(name), segmentation=[polygon]))
            for folder in f'objects/{split}', f'regions/images/{split}':
                picture.save(out / folder / f'{number}.jpg', quality=90)
            regions = Image.fromarray(random.permutation(CLASSES).reshape(10, -1).astype(np.uint8))
            regions.resize(SIZE, Image.NEAREST).save(out / f'regions/masks/{split}/{number}.png')
            images.append(dict(id=number, file_name=f'{number}.jpg'))
        categories = [dict(id=number, name=name) for number, name in enumerate(SHAPES)]
        document = dict(images=images, annotations=annotations, categories=categories)
        (out / f'objects/{split}.json').write_text(json.dumps(document))


def mmgvt(*arguments: object) -> str:
    """Runs a command, and gives its time and its peak memory."""
    start, process = time.perf_counter(), subprocess.Popen([sys.executable, '-m', 'mmgvt', *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f'mmgvt {arguments[0]} failed')
    return f'{time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 2**20:.2f} GB'


def main(out: Path) -> None:
    if not (out / 'objects/val.json').exists():
        draw(out)
    detector, segmentor = 'mask-rcnn_gvt-nat-pico_shapes', 'upernet_gvt-nat-pico_shapes'
    figures = {}
    for name, data, length, last in (
        (detector, 'objects', (), 'epoch_12'),
        (segmentor, 'regions', ('--iters', 2), 'iter_2'),
    ):
        figures[f'train {data}'] = mmgvt(
            'train', name, '--data', out / data, *length, '--work-dir', out / name, '--resume'
        )
        model = out / name / f'{name}.py', out / name / f'{last}.pth'
        figures[f'predict {data}'] = mmgvt('predict', *model, out / 'objects/val/0.jpg', '--out', out / f'{data}_seen')
    rows = [json.loads(row) for log in sorted((out / detector).glob('*/vis_data/scalars.json')) for row in log.open()]
    scores = next(row for row in reversed(rows) if 'coco/bbox_mAP_50' in row)
    print(json.dumps({**figures, **{key: scores[key] for key in ('coco/bbox_mAP_50', 'coco/segm_mAP_50')}}, indent=1))


if __name__ == '__main__':
    main(Path(sys.argv[1]).absolute())
