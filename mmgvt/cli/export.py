"""The flags and the output of `mmgvt export`."""

import argparse

from .. import api
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        '--out', help="default: the checkpoint's name with .onnx, or .backbone.onnx beside a whole model's export"
    )
    parser.add_argument('--backbone', action='store_true', help='export the backbone alone')
    text = 'of a detector that predicts in tiles, export the detector that sees one tile'
    parser.add_argument('--one-tile', action='store_true', help=text)
    text = 'HEIGHTxWIDTH at which to compare and time the export (default: 224)'
    parser.add_argument('--size', type=options.size, default=argparse.SUPPRESS, help=text)


def run(args: argparse.Namespace) -> None:
    path, metadata, comparisons = api.export(**vars(args))
    print(*comparisons, f'Wrote {path}, which takes any height and width.', sep='\n')
    if 'mean' in metadata:
        print(f'Its input is (image - {metadata["mean"]}) / {metadata["std"]}, channels {metadata["channel_order"]}.')
    else:
        dtype, channels = metadata['tensor']['dtype'], metadata['input']['channels']
        print(f"Its input is one image's raw pixels, as (height, width, {channels}) {dtype}. Colours are in RGB order.")
        print(f'Predictor keeps the objects with a score of at least {metadata["score_thr"]:g}.')
    if 'tiles' in metadata:
        print(f'The model was trained on tiles. Give it one at a time: {metadata["tiles"]}.')
