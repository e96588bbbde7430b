"""The flags and the output of `mmgvt diversity`."""

import argparse

from .. import api
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('model', help='a preset, a config, or timm:NAME for a pretrained baseline')
    parser.add_argument('images', help='a folder')
    parser.add_argument('--checkpoint', help='for a preset or a config')
    text = 'of the central crop (default: 224)'
    parser.add_argument('--size', type=options.size, default=argparse.SUPPRESS, help=text)
    parser.add_argument('--out', default='diversity', help='folder (default: %(default)s)')
    options.add_settings(parser)


def run(args: argparse.Namespace) -> None:
    for number, stage in enumerate(api.diversity(**vars(args)), 1):
        by_group = f'; by group: {", ".join(f"{x:.3f}" for x in stage.groups)}' if len(stage.groups) > 1 else ''
        print(f'stage {number}: {stage.all:.3f}{by_group}')
    print(f'Wrote the results and their plots to {args.out}')
