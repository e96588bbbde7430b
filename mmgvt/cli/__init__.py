"""The `mmgvt` command. Each subcommand is a module that parses its flags and calls `mmgvt.api`.

Such a module is imported only when its command is called. Its `add_arguments` declares the flags, if there are any. Its
`run` prints the result and may return an exit status. Without `run`, the flags go straight to the function in `api`.
Neither the module nor `add_arguments` imports torch, so that `--help` answers at once.
"""

from __future__ import annotations

import argparse
import io
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Sequence

from .. import api
from ..errors import BackendError, InputError
from ..registration import register
from ..utils.remedies import core_problem, import_problem
from ..version import __version__

_EXIT_INTERRUPTED = 130  # the exit status after Ctrl-C, as a shell gives
_EXIT_BAD_INPUT = 2  # the exit status for bad input, as argparse gives
_WITHOUT_TORCH = ('check', 'doctor')  # these use no registry, and run even if torch is broken
COMMANDS = {
    'demo': 'train a small detector and segmentor on generated images',
    'inherit': 'make GVT weights from a pretrained Swin or NAT, in minutes',
    'distill': 'pretrain a GVT further on unlabelled images, by copying a teacher',
    'train': 'train a config, on its own data or on yours',
    'convert': 'give a trained Swin or NAT model a GVT backbone',
    'test': 'score a checkpoint',
    'predict': 'write overlays and JSON for images and videos, or pre-label images',
    'check': 'find the problems in a data folder',
    'export': 'write a model as ONNX and verify it',
    'publish': 'write a trained model as one file to share',
    'configs': 'list the shipped configs',
    'cost': 'count parameters and MACs',
    'diversity': 'measure and draw the diversity of feature maps',
    'benchmark': 'time GVT beside other backbones',
    'doctor': 'examine this installation',
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser('mmgvt', description='The Group Vision Transformer for OpenMMLab')
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(required=True, metavar='COMMAND')
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()}
    if not argv or argv[0] not in COMMANDS:
        parser.epilog = None if find_spec('torch') else core_problem()
        parser.parse_args(argv or ['--help'])
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may have letters that the terminal lacks
        sys.stdout.reconfigure(errors='backslashreplace')
    try:
        command = import_module(f'.{argv[0]}', __name__)
        if hasattr(command, 'add_arguments'):
            command.add_arguments(parsers[argv[0]])
        args = parser.parse_args(argv)
        if argv[0] not in _WITHOUT_TORCH:
            if problem := core_problem():
                raise InputError(problem)
            register(defer_timm=True)
        if hasattr(command, 'run'):
            return command.run(args) or 0
        getattr(api, argv[0])(**vars(args))
        return 0
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except Exception as error:
        problem = _message_for(error)
        if problem is None:
            raise
    print(f'mmgvt {argv[0]}: error: {problem}', file=sys.stderr)
    return _EXIT_BAD_INPUT


def _message_for(error: Exception) -> str | None:
    """Returns what to tell the user about an error that they can fix. Any other error keeps its traceback."""
    if isinstance(error, (InputError, BackendError)):
        return str(error)
    if problem := import_problem(error):
        if 'torch' in sys.modules:  # an unfit torch breaks the packages that import it
            problem = core_problem() or problem
        return f'{problem}. `mmgvt doctor` says what else is wrong.'
    return f'{error}. `mmgvt doctor` says what to do.' if isinstance(error, ImportError) else None
