"""The flags and the output of `mmgvt inherit`."""

import argparse
import shlex

from .. import api
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_pretraining(parser)
    text = "a pretrained Swin or NAT: a path, a URL or hf-hub:OWNER/NAME (default: a Swin of the student's size)"
    parser.add_argument('--donor', metavar='SOURCE', help=text)
    parser.add_argument('--out', metavar='FILE', required=True, help='the weights, as .pth or .safetensors')
    parser.add_argument('--size', type=options.positive, default=224, help='of the square crops (default: 224)')
    parser.add_argument('--effort', type=float, default=1.0, help='multiplies the crops, the time and the memory')
    parser.add_argument('--device', type=options.device, help='default: a GPU if there is one')
    parser.add_argument('--seed', type=int, default=0)


def run(args: argparse.Namespace) -> None:
    result = api.inherit(**vars(args))
    stages = ', '.join(f'{value:.2f}' for value in result.agreement)
    mean = sum(result.agreement) / len(result.agreement)
    print(f'Held-out agreement with the donor: {mean:.3f} (by stage: {stages})')
    if result.top1:
        print(f'Through its classifier, {result.top1}')
    print(f'Wrote {result.path}. The licence of its donor may apply: {result.donor}')
    print(f'Fine-tune with: mmgvt train CONFIG --pretrained {shlex.quote(str(result.path))}')
