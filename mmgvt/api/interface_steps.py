"""The steps by which `mmgvt benchmark` times what users call, on generated images and a Mask R-CNN of random weights.

Each function takes a temporary folder, a number of images and their size, and returns mmgvt's step and its peer's.
"""

from __future__ import annotations

import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Callable, Dict

import numpy as np
from mmengine.config import Config
from PIL import Image

from ..analysis.peers import Size
from ..analysis.speed import Step
from ..analysis.whole_models import config_of, save_confident_model
from ..data import synthetic
from ..mm.predictor import Predictor
from ..viz.video import Frame, writing_video
from .check import check
from .convert import convert
from .predict import predict
from .test import test

Steps = Dict[str, Step]
OURS, PEER = 'gvt', 'mmdet-swin'
_FRAME_RATE, _SMALL_SIDE = 25, 128
_THRESHOLD = 0.3


def _model(folder: Path, backbone: str, size: Size) -> tuple[Config, Path]:
    cfg = config_of('mask-rcnn', backbone, size)
    return cfg, save_confident_model(cfg, folder / f'{backbone}.pth')


def _photos(folder: Path, count: int, size: Size) -> list[Path]:
    paths = sorted(synthetic.generate(folder, 0, count, _SMALL_SIDE)[0].glob('val2017/*'))
    for path in paths:
        Image.open(path).resize(size[::-1]).save(path)
    return paths


def _quiet(function: Callable[..., object], *arguments: object, output: str | None = None, **options: Any) -> object:
    """Calls the function without its printing. Its argument named `output` gets a new folder."""
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        return function(*arguments, **options, **({output: folder} if output else {}))


def _predictor(folder: Path, count: int, size: Size) -> Steps:
    from mmdet.apis import inference_detector, init_detector

    paths, ours = _photos(folder, count, size), Predictor(*_model(folder, OURS, size))
    cfg, checkpoint = _model(folder, PEER, size)
    peer = init_detector(cfg, str(checkpoint), palette='random', device=ours.device)
    return {OURS: lambda: ours(paths), PEER: lambda: inference_detector(peer, list(map(str, paths)))}


def _inferencer(cfg: Config, checkpoint: Path, images: Path, out_dir: str) -> object:
    from mmdet.apis import DetInferencer

    inferencer = DetInferencer(cfg, str(checkpoint), palette='random', show_progress=False)
    return inferencer(str(images), out_dir=out_dir, no_save_pred=False, pred_score_thr=_THRESHOLD)


def _folder(folder: Path, count: int, size: Size) -> Steps:
    images = _photos(folder, count, size)[0].parent
    return {
        OURS: partial(_quiet, predict, *_model(folder, OURS, size), images, output='out'),
        PEER: partial(_quiet, _inferencer, *_model(folder, PEER, size), images, output='out_dir'),
    }


def _video(folder: Path, count: int, size: Size) -> Steps:
    with writing_video(folder / 'clip.mp4', _FRAME_RATE) as add_frame:
        for index, path in enumerate(_photos(folder, count, size)):
            add_frame(Frame(index / _FRAME_RATE, np.asarray(Image.open(path))))
    return {OURS: partial(_quiet, predict, *_model(folder, OURS, size), folder / 'clip.mp4', output='out')}


def _on_shapes(folder: Path, backbone: str, size: Size, coco: Path) -> tuple[Config, Path]:
    """Returns a detector of the generated classes, whose config reads them as it would read COCO."""
    cfg = config_of('mask-rcnn', backbone, size)
    cfg.model.roi_head.bbox_head.num_classes = cfg.model.roi_head.mask_head.num_classes = len(synthetic.CLASSES)
    for loader in cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader:
        loader.dataset.update(data_root=str(coco), metainfo=dict(classes=synthetic.CLASSES))
        loader.update(num_workers=0, persistent_workers=False)
    for metric in cfg.val_evaluator, cfg.test_evaluator:
        metric.ann_file = str(coco / cfg.val_dataloader.dataset.ann_file)
    return cfg, save_confident_model(cfg, folder / f'{backbone}.pth', synthetic.CLASSES)


def _validation(folder: Path, count: int, size: Size) -> Steps:
    coco, steps = synthetic.generate(folder, 0, count, min(size))[0], {}
    for name in OURS, PEER:
        cfg, checkpoint = _on_shapes(folder, name, size, coco)
        cfg.substitutions = dict(coco_metric=name == OURS)
        steps[name] = partial(_quiet, test, cfg, checkpoint, output='work_dir')
    return dict(steps)


def _check(folder: Path, count: int, size: Size) -> Steps:
    return {OURS: partial(_quiet, check, synthetic.generate(folder, count, 1, min(size))[0])}


def _convert(folder: Path, count: int, size: Size) -> Steps:
    cfg, checkpoint = _on_shapes(folder, 'swin-tiny', size, synthetic.generate(folder, count, 1, min(size))[0])
    cfg.train_dataloader.dataset.pipeline = [
        *cfg.train_dataloader.dataset.pipeline[:2],  # which load the image and its labels
        cfg.train_dataloader.dataset.pipeline[-1],
    ]
    return {OURS: partial(_quiet, convert, cfg, checkpoint, student='nano', iters=0, output='work_dir')}


def _start_up(folder: Path, count: int, size: Size) -> Steps:
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    commands = {OURS: ['-m', 'mmgvt', '--help'], 'import torch': ['-c', 'import torch']}
    return {name: partial(run, [sys.executable, *command]) for name, command in commands.items()}


STEPS_OF: dict[str, Callable[[Path, int, Size], Steps]] = {
    'predictor': _predictor,
    'folder': _folder,
    'video': _video,
    'validation': _validation,
    'check': _check,
    'convert': _convert,
    'start-up': _start_up,
}
