"""Arguments that several commands share. torch or OpenMMLab is imported only to parse one that needs it."""

from __future__ import annotations

import argparse
import ast
import os
from typing import TYPE_CHECKING, Sequence

if TYPE_CHECKING:
    import torch


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'{text!r} is not a positive integer')
    return int(text)


def size(text: str) -> tuple[int, int]:
    """Parses '512' or '800x1344', which has the height first."""
    height, _, width = text.lower().partition('x')
    return positive(height), positive(width or height)


def setting(text: str) -> tuple[str, object]:
    """Parses 'groups=8' or 'block=swin'."""
    name, equals, value = text.partition('=')
    if not equals:
        raise argparse.ArgumentTypeError(f'{text!r} is not NAME=VALUE')
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def device(text: str) -> torch.device:
    """Parses 'cpu', 'cuda' or 'cuda:1'."""
    import torch

    try:
        return torch.device(text)
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _resume(text: str) -> bool | str:
    return text == 'auto' or text  # mmdet's word for the last checkpoint


class _AsDict(argparse.Action):
    def __call__(self, parser: object, args: argparse.Namespace, pairs: Sequence | None, flag: object = None) -> None:
        setattr(args, self.dest, {**(getattr(args, self.dest) or {}), **dict(pairs or ())})


class _Overrides(argparse.Action):
    """Parses KEY=VALUE words as the toolboxes' scripts do, but a repeated flag adds to the earlier ones."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, words: Sequence | None, flag: object = None
    ) -> None:
        from mmengine.config import DictAction

        earlier = getattr(args, self.dest) or {}
        DictAction(self.option_strings, self.dest)(parser, args, words)
        setattr(args, self.dest, {**earlier, **getattr(args, self.dest)})


class _LocalRank(argparse.Action):
    """torch.distributed.launch gives the rank as a flag, and mmengine reads it from the environment."""

    def __call__(self, parser: object, args: argparse.Namespace, rank: object, flag: object = None) -> None:
        os.environ.setdefault('LOCAL_RANK', str(rank))


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'config', help="a config file, a shipped config's name, a run's work folder, or a published model"
    )
    add_overrides(parser)


def add_model(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments that name a trained model: a work folder, or a config and a checkpoint."""
    add_config(parser)
    parser.add_argument('checkpoint', nargs='?', help="default: the work folder's best")


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--cfg-options', nargs='+', action=_Overrides, help='overrides, such as randomness.seed=0')


def add_launch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', help='for logs and checkpoints (default: work_dirs/CONFIG)')
    parser.add_argument('--launcher', choices=['none', 'pytorch', 'slurm', 'mpi'], default='none')
    parser.add_argument(
        '--local-rank', '--local_rank', action=_LocalRank, default=argparse.SUPPRESS, help=argparse.SUPPRESS
    )


def add_data_layout(parser: argparse._ActionsContainer) -> None:
    """Adds the flags that say what is where in a data folder."""
    from ..data.check import FORMAT_NAMES

    text = f'one of {", ".join(FORMAT_NAMES)} (default: recognised from the files)'
    parser.add_argument('--format', choices=FORMAT_NAMES, metavar='NAME', help=text)
    for what in 'images', 'labels':
        text = f"where the {what} are, within the data folder; may be repeated, and may hold a *, as in '*/{what}'"
        parser.add_argument(f'--{what}', action='append', metavar='DIR', help=text)


def add_data_reading(parser: argparse._ActionsContainer) -> None:
    """Adds the flags that say how to read a data folder."""
    text = "the masks' void: a value, a class's name, #rrggbb, or none (default: 255)"
    parser.add_argument('--ignore-label', help=text)
    text = "whether COCO's iscrowd objects are learned (default: only brush masks that a tool marked so)"
    parser.add_argument('--crowds', choices=['auto', 'ignore', 'train'], default='auto', help=text)
    parser.add_argument('--channels', type=positive, help="the model's input channels (default: the images')")


def add_size(parser: argparse.ArgumentParser) -> None:
    text = 'the shorter side that the model sees; crops, scales and tiles follow'
    parser.add_argument('--size', type=positive, metavar='N', help=text)


def add_amp_switch(parser: argparse.ArgumentParser) -> None:
    """Adds --amp and --no-amp. With neither, `amp` is None."""
    either = parser.add_mutually_exclusive_group()
    text = 'mixed precision, which the fused GPU kernels need (default: on a GPU, with the shipped configs)'
    either.add_argument('--amp', action='store_true', default=None, help=text)
    either.add_argument('--no-amp', dest='amp', action='store_false', default=None, help='float32 throughout')


def add_amp(parser: argparse.ArgumentParser) -> None:
    add_amp_switch(parser)
    text = "default: the config's, or float16; bfloat16 on a CPU"
    parser.add_argument('--amp-dtype', choices=['float16', 'bfloat16'], help=text)


def add_training(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `train` and `distill` share."""
    add_launch(parser)
    parser.add_argument('--pretrained', help="backbone weights: a path, a URL, hf-hub:OWNER/NAME, 'inherit' or 'none'")
    text = 'from this checkpoint, or the last whole one'
    parser.add_argument('--resume', nargs='?', type=_resume, const=True, default=False, help=text)
    add_amp(parser)
    parser.add_argument('--batch-size', type=positive, help="per process; turns on the config's auto_scale_lr")
    length = parser.add_mutually_exclusive_group()
    length.add_argument('--epochs', type=positive, help='stretch the whole schedule to this many epochs')
    length.add_argument('--iters', type=positive, help='stretch the whole schedule to this many iterations')


def add_pretraining(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `inherit` and `distill` share."""
    parser.add_argument('--images', metavar='DIR', required=True, help='any folder; labels are not read')
    parser.add_argument('--student', default='tiny', help='a preset, or the config to be fine-tuned (default: tiny)')
    add_settings(parser)
    parser.add_argument('--top1', metavar='DIR', help='ImageNet class folders, on which to score the result')


def add_settings(parser: argparse.ArgumentParser) -> None:
    text = "a preset's arguments (block=swin) or a config's (model.backbone.groups=2)"
    parser.add_argument(
        '--set', dest='settings', nargs='+', type=setting, action=_AsDict, metavar='NAME=VALUE', help=text
    )
