"""`mmgvt test` and tools/test.py."""

from __future__ import annotations

import argparse

from .. import api
from ..data.formats.base import CROWDS
from ..data.splits.evaluation import CHOICES
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's flags."""
    options.add_model(parser)
    options.add_launch(parser)
    options.add_amp(parser)
    parser.add_argument('--tta', action='store_true', help='test over several scales and flips')
    parser.add_argument('--show-dir', help='draw the predictions into this folder')
    text = "save the predictions: a .pkl file, a .json file of COCO results, or a segmentor's folder of label maps"
    parser.add_argument('--out', help=text)
    own = parser.add_argument_group('your own data')
    own.add_argument('--data', help="a folder as your labelling tool wrote it (default with --split: the run's)")
    own.add_argument('--split', choices=CHOICES, help='default: val')
    own.add_argument('--ignore-label', help="as for train (default: the run's)")
    own.add_argument('--crowds', choices=CROWDS, help="as for train (default: the run's)")


def run(args: argparse.Namespace) -> None:
    """The log has the scores."""
    api.test(**vars(args))
