"""The `mmgvt` command. Each subcommand is a file with `add_arguments` and `run`, imported only when called."""

from __future__ import annotations

import argparse
import sys
from importlib import import_module
from typing import Sequence

from ..errors import InputError
from ..ops import BackendError
from ..version import __version__

COMMANDS = {
    'demo': 'train a small detector and segmentor on generated pictures',
    'distill': 'pretrain a GVT on unlabelled images, by copying a timm model',
    'train': 'train a config, on its own data or on yours',
    'test': 'score a checkpoint',
    'predict': 'write overlays and JSON for images',
    'check': 'find the problems in a data folder',
    'export': 'write a model as ONNX and verify it',
    'publish': 'strip a checkpoint to safetensors',
    'configs': 'list the shipped configs',
    'cost': 'count parameters and MACs',
    'diversity': 'measure and draw the diversity of feature maps',
    'benchmark': 'time GVT beside other backbones',
    'doctor': 'examine this installation',
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser('mmgvt', description='The Group Vision Transformer for OpenMMLab')
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(dest='command', required=True, metavar='COMMAND')
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()}
    if not argv or argv[0] not in COMMANDS:
        parser.parse_args(argv or ['--help'])
    try:
        command = import_module(f'.{argv[0]}', __name__)
        command.add_arguments(parsers[argv[0]])
        return command.run(parser.parse_args(argv)) or 0
    except (InputError, BackendError) as error:
        print(f'mmgvt {argv[0]}: error: {error}', file=sys.stderr)
    except ModuleNotFoundError as error:
        print(f'mmgvt {argv[0]}: error: {error}. `mmgvt doctor` says what to install.', file=sys.stderr)
    return 2
