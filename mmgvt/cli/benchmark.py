"""The flags of `mmgvt benchmark`."""

import argparse

from ..api.defaults import BENCHMARK_CASES, BENCHMARK_ROUNDS, COMPILED, INTERFACES, START_UP, WHOLE_MODELS
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = ', '.join([*WHOLE_MODELS, *(f'train-{name}' for name in WHOLE_MODELS), *INTERFACES])
    text = f'default: %(default)s; in place of infer or train, also {kinds}; or {START_UP} alone'
    parser.add_argument('--cases', nargs='+', default=BENCHMARK_CASES, help=text)
    text = f'default: each backend and each peer, also with +{COMPILED}, +onnxruntime and +openvino where they run'
    parser.add_argument('--models', nargs='+', help=text)
    parser.add_argument('--no-compile', action='store_true', help='leave out torch.compile, which takes minutes')
    parser.add_argument('--device', type=options.device, help='default: a GPU if there is one')
    parser.add_argument('--dtype', choices=['float32', 'bfloat16', 'float16'], default='float32', help='by autocast')
    text = 'timed runs (default: %(default)s)'
    parser.add_argument('--rounds', type=options.positive, default=BENCHMARK_ROUNDS, help=text)
    parser.add_argument('--json', dest='json_file', metavar='FILE', help='save the results')
    parser.add_argument('--plot', metavar='FILE', help='draw the times')
