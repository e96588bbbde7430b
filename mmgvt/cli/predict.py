"""The flags and the output of `mmgvt predict`."""

import argparse
import sys

from .. import api
from ..errors import InputError
from ..results.datasets import WRITERS
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument('images', nargs='+', help='the checkpoint, after a config; then images, videos and folders')
    parser.add_argument('--out', default='predictions', help='folder (default: %(default)s)')
    parser.add_argument(
        '--save-as', choices=WRITERS, help='write the images and their labels as a data set, in place of overlays'
    )
    parser.add_argument(
        '--score-thr', type=float, help="for detections (default: the model's best on validation, or else 0.3)"
    )
    options.add_size(parser)
    parser.add_argument('--device', type=options.device, help='default: a GPU if there is one')
    options.add_amp_switch(parser)


def run(args: argparse.Namespace) -> int:
    from ..weights.work_dir import is_model_file, is_run

    has_checkpoint = not (is_run(args.config) or is_model_file(args.config)) or is_model_file(args.images[0])
    if has_checkpoint and len(args.images) == 1:
        raise InputError(
            f'Give a run or a .safetensors model and then the images, or a config, a checkpoint and the images. '
            f'Got only {args.config} and {args.images[0]}'
        )
    checkpoint = args.images.pop(0) if has_checkpoint else None
    written, failed = api.predict(checkpoint=checkpoint, **vars(args))
    for path, reason in failed.items():
        print(f'FAILED {path}: {reason}', file=sys.stderr)
    print(f'Wrote {len(written):,} file(s) to {args.out}' + f'; {len(failed):,} input(s) failed' * bool(failed))
    return 1 if failed else 0
