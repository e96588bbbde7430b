"""`mmgvt test` and tools/test.py."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from mmengine.config import Config
from mmengine.dist import is_main_process

from ..errors import InputError
from ..files import write_text
from ..mm.config import task_of
from ..mm.drawing import DrawPredictionsHook
from ..mm.runner import GVTRunner
from ..mm.tta import enable_tta
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument('checkpoint')
    options.add_launch(parser)
    parser.add_argument('--tta', action='store_true', help='test over several scales and flips')
    parser.add_argument('--show-dir', help='draw the predictions into this folder')
    parser.add_argument('--out', help='save the predictions: a .pkl file, or for segmentation a folder of label maps')


def run(args: argparse.Namespace) -> None:
    cfg = options.launch_config(args)
    cfg.load_from, cfg.resume = args.checkpoint, False
    if args.out:
        _save_predictions(cfg, args.out)
    if args.tta:
        enable_tta(cfg)
    runner = GVTRunner.from_cfg(cfg)
    if args.show_dir:
        runner.register_hook(DrawPredictionsHook(Path(args.show_dir), task_of(cfg)))
    metrics = runner.test()
    if is_main_process():
        write_text(Path(runner.log_dir, 'metrics.json'), json.dumps(metrics, indent=2, default=lambda x: x.tolist()))


def _save_predictions(cfg: Config, out: str) -> None:
    task = task_of(cfg)
    evaluators = cfg.test_evaluator if isinstance(cfg.test_evaluator, list) else [cfg.test_evaluator]
    if task == 'segmentation':
        evaluators[0]['output_dir'] = out
    elif out.endswith(('.pkl', '.pickle')):
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        dump = dict(type='DumpDetResults' if task == 'detection' else 'DumpResults', out_file_path=out)
        cfg.test_evaluator = [*evaluators, dump]
    else:
        raise InputError(f'--out must name a .pkl file for {task}')
