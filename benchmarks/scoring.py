"""Times the scoring of a detector's validation: python benchmarks/scoring.py COCO_FOLDER [--images 5000]

mmdet's CocoMetric and GVTCocoMetric score the same boxes and masks, and must agree. Our time also includes all that the
report needs: its accumulator, the best F1 threshold, the gallery and the page.

The folder is COCO or a sample of it. Its first 100 validation images that have objects are repeated. Each gets 100
detections, which are shifted copies of its objects with random scores, and half of them have a random class. Masks are
full-size tensors, as a model gives them. Making them, importing and reading the annotation file are not timed.
"""

import argparse
import json
import os
import platform
import re
import time
from collections import defaultdict
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import torch
from mmdet.datasets import CocoDataset
from mmdet.evaluation import CocoMetric
from mmdet.structures import DetDataSample
from mmengine.logging import MMLogger
from mmengine.structures import InstanceData
from pycocotools import mask as rle

from mmgvt.mm.coco_evaluation import fast_evaluator
from mmgvt.mm.coco_metric import coco_metric
from mmgvt.mm.engine.hooks.validation_details import RankDetails, merged_details
from mmgvt.mm.tasks.detection import Detection
from mmgvt.viz.report.history import History, Validation
from mmgvt.viz.report.page import render

SOURCES = DETECTIONS = 100


def write_dataset(coco: Path, out: Path, count: int) -> None:
    """Writes `labels.json`, and links to the images. The copies of an image follow each other."""
    document, objects = json.loads((coco / 'annotations/instances_val2017.json').read_text()), defaultdict(list)
    for entry in document['annotations']:
        objects[entry['image_id']].append(entry)
    sources = [image for image in document['images'] if any(not each['iscrowd'] for each in objects[image['id']])]
    sources, images, annotations = sources[:SOURCES], [], []
    for number in range(count):
        image = sources[number * len(sources) // count]
        (out / f'{number}.jpg').symlink_to(coco / 'val2017' / image['file_name'])
        images.append(dict(image, id=number, file_name=f'{number}.jpg'))
        annotations += [dict(entry, image_id=number) for entry in objects[image['id']]]
    annotations = [dict(entry, id=number) for number, entry in enumerate(annotations, 1)]
    (out / 'labels.json').write_text(json.dumps(dict(document, images=images, annotations=annotations)))


def shifted_objects(record: dict, rng: np.random.Generator) -> InstanceData:
    objects = ([each for each in record['instances'] if not each['ignore_flag']] * DETECTIONS)[:DETECTIONS]
    size = record['height'], record['width']
    encoded = [
        rle.merge(rle.frPyObjects([np.add(part, shift).tolist() for part in each['mask']], *size))
        for each, shift in zip(objects, rng.normal(0, 4, DETECTIONS))
    ]
    boxes = torch.tensor(rle.toBbox(encoded), dtype=torch.float32)
    boxes[:, 2:] += boxes[:, :2]
    masks = torch.from_numpy(np.array([rle.decode(each) for each in encoded], bool, order='C'))
    return InstanceData(bboxes=boxes, masks=masks, labels=torch.tensor([each['bbox_label'] for each in objects]))


def predictions(dataset: CocoDataset):
    rng, source, classes = np.random.default_rng(0), None, len(dataset.metainfo['classes'])
    for record in map(dataset.get_data_info, range(len(dataset))):
        if source != (source := Path(record['img_path']).resolve()):
            objects = shifted_objects(record, rng)
        labels = np.where(rng.random(DETECTIONS) < 0.5, objects.labels, rng.integers(classes, size=DETECTIONS))
        found = InstanceData(bboxes=objects.bboxes, masks=objects.masks, labels=torch.tensor(labels))
        found.scores = torch.tensor(rng.random(DETECTIONS, np.float32))
        meta = dict(img_id=record['img_id'], img_path=record['img_path'], ori_shape=(record['height'], record['width']))
        yield DetDataSample(pred_instances=found, metainfo=meta)


def measure(folder: Path) -> dict[tuple[str, str], np.ndarray]:
    """Returns the processor time and the wall time of each metric's steps."""
    seconds = defaultdict(lambda: np.zeros(2))

    @contextmanager
    def timed(*step: str):
        start = np.array([time.process_time(), time.perf_counter()])
        yield
        seconds[step] += np.array([time.process_time(), time.perf_counter()]) - start

    settings = dict(ann_file=str(folder / 'labels.json'))
    dataset = CocoDataset(**settings, data_prefix=dict(img=str(folder)), test_mode=True)
    builders, task, scores = dict(mmgvt=coco_metric, mmdet=CocoMetric), Detection(), {}
    metrics = {name: build(**settings, metric=['bbox', 'segm']) for name, build in builders.items()}
    runner = SimpleNamespace(
        val_dataloader=SimpleNamespace(dataset=dataset), model=torch.nn.Module(), rank=0, world_size=1
    )
    with timed('mmgvt', 'report'):
        details = RankDetails(runner, task)
    for number, sample in enumerate(predictions(dataset)):
        for name in sorted(metrics, reverse=number % 2):  # each finds the masks in the cache equally often
            with timed(name, 'process'):
                metrics[name].process({}, [sample.to_dict()])
        with timed('mmgvt', 'report'):
            details.add([sample])
    for name, metric in metrics.items():
        metric.dataset_meta = dataset.metainfo
        with timed(name, 'compute_metrics'):
            scores[name] = metric.evaluate(len(dataset))
    with timed('mmgvt', 'report'):
        history = History(validations=[Validation(1, scores['mmgvt'])])
        shares = [(details.accumulator, details.gallery)]
        history.details = merged_details(shares, dataset.metainfo['classes'], scores['mmgvt'])
        history.write(folder / 'history.json')
        (folder / 'report.html').write_text(render('', '', {}, task.scores, history))
    if scores['mmgvt'] != scores['mmdet']:
        raise SystemExit(f'The scores differ: {scores}')
    return seconds


def processor() -> str:
    cpuinfo = Path('/proc/cpuinfo')
    name = re.search(r'model name\s*: (.*)', cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count()
    return f'{cores} core(s) of {name[1] if name else platform.processor()}'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('coco', type=lambda name: Path(name).absolute())
    parser.add_argument('--images', type=int, default=5000)
    args = parser.parse_args()
    MMLogger.get_instance('scoring', log_level='WARNING')
    evaluator = f'hotcoco {fast_evaluator().__version__}' if fast_evaluator() else 'pycocotools'
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        write_dataset(args.coco, Path(folder), args.images)
        seconds = measure(Path(folder))
    print(f'{args.images:,} images, {evaluator}, {processor()}. The scores agree.')
    print(f'{"seconds":24}{"processor":>10}{"wall":>10}')
    totals = {name: sum(each for (owner, _), each in seconds.items() if owner == name) for name in ('mmdet', 'mmgvt')}
    rows = {' '.join(step): seconds[step] for step in sorted(seconds)}
    for title, (cpu, wall) in {**rows, **totals, 'ratio': totals['mmdet'] / totals['mmgvt']}.items():
        print(f'{title:24}{cpu:10.2f}{wall:10.2f}')


if __name__ == '__main__':
    main()
