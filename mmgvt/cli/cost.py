"""The flags and the output of `mmgvt cost`."""

import argparse

from .. import api
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('model', nargs='?', help='a preset or a config; without one, the table of all presets')
    parser.add_argument('--size', type=options.size, help='HEIGHTxWIDTH (default: 224, 800x1280 or 512x2048 by task)')
    options.add_settings(parser)


def run(args: argparse.Namespace) -> None:
    from ..analysis.cost import NOT_COUNTED
    from ..api.cost import preset_table
    from ..network.presets import is_preset

    if args.model is None:
        print(preset_table())
        return
    cost, size = api.cost(**vars(args))
    what = f'{args.model} with a 1000-class head' if is_preset(args.model) else args.model
    print(f'{what}: {cost.parameters:,} parameters, {cost.macs / 1e9:.2f} GMACs at {size[0]}x{size[1]}')
    print(f'Not counted: {"; ".join([NOT_COUNTED, *cost.unknown])}.')
