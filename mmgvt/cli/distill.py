"""The flags and the output of `mmgvt distill`."""

import argparse
import shlex

from .. import api
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_pretraining(parser)
    parser.add_argument('--teacher', help="a hierarchical timm model (default: a Swin of the student's size)")
    text = 'a path, a URL or hf-hub:OWNER/NAME: the weights of --teacher, or without it any Swin or NAT'
    parser.add_argument('--teacher-weights', help=text)
    parser.add_argument('--size', type=options.positive, help='of the square crops (default: 224)')
    options.add_overrides(parser)
    options.add_training(parser)


def run(args: argparse.Namespace) -> None:
    from mmengine.dist import is_main_process

    _, checkpoint, top1 = api.distill(**vars(args))
    if top1:
        print(f"Through the teacher's classifier, {top1}")
    if checkpoint and is_main_process():
        print(f'Fine-tune with: mmgvt train CONFIG --pretrained {shlex.quote(str(checkpoint))}')
