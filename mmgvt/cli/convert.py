"""The flags of `mmgvt convert`."""

import argparse

from ..api.convert import ITERS
from . import options


def _count(text: str) -> int:
    return 0 if text == '0' else options.positive(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument('--student', default='tiny', help="the new backbone's preset (default: tiny)")
    options.add_settings(parser)
    parser.add_argument('--data', help="labelled data with the model's classes (default: the model's own)")
    parser.add_argument('--ignore-label', help="as for train (default: the run's)")
    parser.add_argument('--iters', type=_count, default=ITERS, help=f'0 takes no gradient step (default: {ITERS})')
    parser.add_argument('--batch-size', type=options.positive, help="per process (default: the model's own)")
    parser.add_argument('--resume', action='store_true', help='continue from the last whole checkpoint')
    parser.add_argument('--print-config', action='store_true', help='print the config that would run, and stop')
    options.add_launch(parser)
    options.add_amp(parser)
