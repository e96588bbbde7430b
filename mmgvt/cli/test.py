"""The flags of `mmgvt test` and tools/test.py."""

import argparse

from ..data.formats.base import CROWDS
from ..data.splits.evaluation import SPLIT_CHOICES
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_launch(parser)
    options.add_amp(parser)
    options.add_size(parser)
    parser.add_argument('--tta', action='store_true', help='test over several scales and flips')
    parser.add_argument('--show-dir', help='draw the predictions into this folder')
    text = "save the predictions: a .pkl file, a .json file of COCO results, or a segmentor's folder of label maps"
    parser.add_argument('--out', help=text)
    data = parser.add_argument_group('your own data')
    data.add_argument('--data', help="a folder as your labelling tool wrote it (default with --split: the run's)")
    data.add_argument('--split', choices=SPLIT_CHOICES, help='default: val')
    options.add_data_layout(data)
    data.add_argument('--ignore-label', help="as for train (default: the run's)")
    data.add_argument('--crowds', choices=CROWDS, help="as for train (default: the run's)")
