"""`mmgvt predict`."""

from __future__ import annotations

import argparse
import sys

from .. import api
from ..data.drawing import SCORE_THRESHOLD
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's flags."""
    options.add_config(parser)
    parser.add_argument('checkpoint')
    parser.add_argument('images', nargs='+', help='files and folders')
    parser.add_argument('--out', default='predictions', help='folder (default: %(default)s)')
    parser.add_argument(
        '--score-thr', type=float, default=SCORE_THRESHOLD, help='for detections (default: %(default)s)'
    )
    parser.add_argument('--device', help='default: a GPU if there is one')


def run(args: argparse.Namespace) -> int:
    """The exit status is 1 if an image failed."""
    written, failed = api.predict(**vars(args))
    for path, reason in failed.items():
        print(f'FAILED {path}: {reason}', file=sys.stderr)
    print(f'Wrote predictions for {len(written)} of {len(written) + len(failed)} images to {args.out}')
    return 1 if failed else 0
