"""The flags of `mmgvt demo`."""

import argparse

from ..api.defaults import DEMO_ITERS
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', help='default: work_dirs/demo_DATE_TIME')
    text = 'for each model (default: %(default)s)'
    parser.add_argument('--iters', type=options.positive, default=DEMO_ITERS, help=text)
