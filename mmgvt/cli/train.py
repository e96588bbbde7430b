"""`mmgvt train` and tools/train.py."""

from __future__ import annotations

import argparse

from .. import api
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's flags."""
    options.add_config(parser)
    options.add_training(parser)
    parser.add_argument('--auto-scale-lr', action='store_true', help='scale the learning rate to the total batch size')
    own = parser.add_argument_group('your own data')
    own.add_argument('--data', help='a folder as your labelling tool wrote it')
    options.add_data_reading(own)
    own.add_argument('--no-tiles', dest='tiles', action='store_false', help='resize even if objects become too small')


def run(args: argparse.Namespace) -> None:
    """The log has the progress."""
    api.train(**vars(args))
