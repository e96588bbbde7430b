"""`mmgvt demo`."""

import argparse

from .. import api
from ..api.demo import ITERS
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', help='default: work_dirs/demo_DATE_TIME')
    parser.add_argument('--iters', type=options.positive, default=ITERS, help='for each model (default: %(default)s)')


def run(args: argparse.Namespace) -> None:
    api.demo(**vars(args))
