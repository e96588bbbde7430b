"""Arguments that several commands share. This file needs no OpenMMLab until one of its arguments does."""

from __future__ import annotations

import argparse
import ast
import os
from pathlib import Path
from typing import Any


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'{text!r} is not a positive integer')
    return int(text)


def size(text: str) -> tuple[int, int]:
    """'512' or '800x1344', height first."""
    height, _, width = text.lower().partition('x')
    return positive(height), positive(width or height)


def setting(text: str) -> tuple[str, Any]:
    """'groups=8' or 'block=swin'."""
    name, equals, value = text.partition('=')
    if not equals:
        raise argparse.ArgumentTypeError(f'{text!r} is not NAME=VALUE')
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _label(text: str) -> str:
    if text.lower() != 'none' and not text.isdecimal():
        raise argparse.ArgumentTypeError(f'{text!r} is neither a label nor "none"')
    return text.lower()


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help="a config file, or a shipped config's name")
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    from mmengine.config import DictAction

    parser.add_argument('--cfg-options', nargs='+', action=DictAction, help='overrides, such as randomness.seed=0')


def add_launch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', help='for logs and checkpoints (default: work_dirs/CONFIG)')
    parser.add_argument('--launcher', choices=['none', 'pytorch', 'slurm', 'mpi'], default='none')
    parser.add_argument('--local-rank', '--local_rank', type=int, default=0, help=argparse.SUPPRESS)


def add_data_reading(parser: argparse._ActionsContainer) -> None:
    parser.add_argument('--ignore-label', type=_label, help='the masks\' void label, or "none" (default: 255)')
    parser.add_argument('--channels', type=positive, help="the model's input channels (default: the images')")


def launch_config(args: argparse.Namespace) -> Any:
    """The config, with the arguments of `add_config` and `add_launch` applied."""
    from ..mm.config import load_config

    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    cfg = load_config(args.config, args.cfg_options)
    cfg.launcher = args.launcher
    cfg.work_dir = args.work_dir or cfg.get('work_dir') or str(Path('work_dirs', Path(cfg.filename).stem))
    return cfg


def add_settings(parser: argparse.ArgumentParser) -> None:
    text = "a preset's arguments (block=swin) or a config's (model.backbone.groups=2)"
    parser.add_argument('--set', nargs='+', type=setting, default=[], metavar='NAME=VALUE', help=text)
