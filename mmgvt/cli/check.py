"""The flags and the output of `mmgvt check`."""

import argparse
import json

from .. import api
from ..data.check import TASKS
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('folder', help='a folder as your labelling tool wrote it')
    parser.add_argument('--task', choices=TASKS, help='default: inferred from the format')
    parser.add_argument('--json', action='store_true', help='print the report as JSON')
    parser.add_argument('--show-dir', metavar='DIR', help='draw the labels of some images, as training will see them')
    options.add_data_layout(parser)
    options.add_data_reading(parser)


def run(args: argparse.Namespace) -> int:
    settings = vars(args)
    as_json = settings.pop('json')
    index = api.check(**settings)
    print(json.dumps(index.to_dict(), indent=1) if as_json else index.report())
    return 1 if index.problems else 0
