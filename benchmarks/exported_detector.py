"""Scores a run's exported detector beside torch's: python benchmarks/exported_detector.py RUN

The validation images are scored as they are, and stretched to two other shapes. A blank image follows.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import io
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmgvt import Predictor, api
from mmgvt.mm.config import load_config

STRETCHES = ((1, 1), (1.5, 1.2), (0.9, 1.1))  # of the width and of the height


def entries(image: dict, category_ids: list[int], stretch: tuple[float, float], *found: np.ndarray) -> list[dict]:
    """In the unstretched image's pixels."""
    results = []
    for box, score, label, mask in zip(*found):
        (left, top), (right, bottom) = box.reshape(2, 2) / stretch
        pixels = Image.fromarray(mask).resize((image['width'], image['height']), Image.NEAREST)
        shape = dict(
            bbox=[left, top, right - left, bottom - top], segmentation=rle.encode(np.asfortranarray(pixels, 'u1'))
        )
        results.append(dict(image_id=image['id'], category_id=category_ids[label], score=float(score), **shape))
    return results


def average_precision(truth: COCO, results: list[dict], kind: str) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('run', type=Path)
    run = parser.parse_args().run
    dataset, predictor = load_config(run).test_dataloader.dataset, Predictor(run, score_thr=0)
    session, truth = onnxruntime.InferenceSession(api.export(run).path), COCO(dataset.ann_file)
    ids = truth.getCatIds()
    for stretch in STRETCHES:
        results: dict[str, list[dict]] = dict(torch=[], onnxruntime=[])
        for image in truth.imgs.values():
            size = round(image['width'] * stretch[0]), round(image['height'] * stretch[1])
            pixels = np.asarray(Image.open(Path(dataset.data_root, image['file_name'])).convert('RGB').resize(size))
            own = predictor(pixels)
            results['torch'] += entries(image, ids, stretch, own.boxes, own.scores, own.class_ids, own.masks)
            results['onnxruntime'] += entries(image, ids, stretch, *session.run(None, dict(image=pixels)))
        for name, found in results.items():
            boxes, masks = (average_precision(truth, found, kind) for kind in ('bbox', 'segm'))
            print(f'stretched by {stretch}, {name}: box AP {boxes:.2f}, mask AP {masks:.2f}')
    blank = np.full((90, 150, 3), 128, np.uint8)
    shapes = [array.shape for array in session.run(None, dict(image=blank))]
    print(f'a blank image: torch finds {len(predictor(blank))} objects, and onnxruntime gives {shapes}')


if __name__ == '__main__':
    main()
