"""The flags of `mmgvt train` and tools/train.py."""

import argparse

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    options.add_training(parser)
    text = "start from a whole trained model: a run, a file, a URL, or a name in the toolbox's model index"
    parser.add_argument('--from', dest='source', metavar='SOURCE', help=text)
    options.add_size(parser)
    parser.add_argument('--auto-scale-lr', action='store_true', help='scale the learning rate to the total batch size')
    parser.add_argument('--print-config', action='store_true', help='print the config that would run, and stop')
    data = parser.add_argument_group('your own data')
    data.add_argument('--data', help='a folder as your labelling tool wrote it')
    options.add_data_layout(data)
    options.add_data_reading(data)
    data.add_argument('--no-tiles', dest='tiles', action='store_false', help='resize even if objects become too small')
