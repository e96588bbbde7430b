"""The flags of `mmgvt convert`."""

import argparse

from ..api.defaults import CONVERT_ITERS
from . import options


def _count(text: str) -> int:
    return 0 if text == '0' else options.positive(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument('--student', default='tiny', help="the new backbone's preset (default: tiny)")
    options.add_settings(parser)
    text = 'the most channels that the neck and heads keep (default: 64 for nano, and otherwise all)'
    parser.add_argument('--head-width', type=options.positive, metavar='N', help=text)
    parser.add_argument(
        '--data', help="images, with labels of the model's classes or with none (default: its own data)"
    )
    options.add_data_layout(parser)
    parser.add_argument('--ignore-label', help="as for train (default: the run's)")
    text = f'0 takes no gradient step (default: {CONVERT_ITERS})'
    parser.add_argument('--iters', type=_count, default=CONVERT_ITERS, help=text)
    parser.add_argument('--batch-size', type=options.positive, help="per process (default: the model's own)")
    parser.add_argument('--resume', action='store_true', help='continue from the last whole checkpoint')
    parser.add_argument('--print-config', action='store_true', help='print the config that would run, and stop')
    options.add_launch(parser)
    options.add_amp(parser)
