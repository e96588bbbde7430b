"""`mmgvt check`."""

from __future__ import annotations

import argparse

from ..mm.config import TASKS
from ..mm.data.check import take_inventory
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('data', help='a folder of COCO annotations, of images and masks, or of class folders')
    parser.add_argument('--task', choices=list(TASKS.values()), help='default: told from the layout')
    options.add_data_reading(parser)


def run(args: argparse.Namespace) -> int:
    inventory = take_inventory(args.data, args.task, args.channels, args.ignore_label)
    print(inventory.report())
    return 1 if inventory.problems else 0
