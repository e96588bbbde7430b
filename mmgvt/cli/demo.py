"""The flags of `mmgvt demo`."""

import argparse

from ..api.demo import ITERS
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', help='default: work_dirs/demo_DATE_TIME')
    parser.add_argument('--iters', type=options.positive, default=ITERS, help='for each model (default: %(default)s)')
