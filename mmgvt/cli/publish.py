"""The flags and the output of `mmgvt publish`."""

import argparse

from .. import api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('checkpoint', help="a file, or a run's work folder")
    parser.add_argument('out', nargs='?', help="default: the checkpoint's name with .safetensors")
    parser.add_argument('--config', help="default: the run's, or the one that the checkpoint records")


def run(args: argparse.Namespace) -> None:
    print(f'Wrote {api.publish(args.checkpoint, args.out, config=args.config)}')
