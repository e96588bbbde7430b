"""`mmgvt publish`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..weights.publish import publish


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('checkpoint')
    parser.add_argument('out', nargs='?', type=Path, help="default: the checkpoint's name with .safetensors")


def run(args: argparse.Namespace) -> None:
    target = args.out or Path(args.checkpoint).with_suffix('.safetensors')
    print(f'Wrote {publish(args.checkpoint, target)} tensors to {target}')
