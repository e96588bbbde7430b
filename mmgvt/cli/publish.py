"""`mmgvt publish`."""

from __future__ import annotations

import argparse

from .. import api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's flags."""
    parser.add_argument('checkpoint', help="a file, or a run's work folder")
    parser.add_argument('out', nargs='?', help="default: the checkpoint's name with .safetensors")


def run(args: argparse.Namespace) -> None:
    """Prints the new file's name."""
    print(f'Wrote {api.publish(args.checkpoint, args.out)}')
