"""`mmgvt configs`."""

import argparse

from ..mm.config import SHIPPED, shipped_configs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no flags."""


def run(args: argparse.Namespace) -> None:
    """Prints the folder of the shipped configs, and their names."""
    print('\n  '.join([f'In {SHIPPED}:', *(str(path.relative_to(SHIPPED)) for path in shipped_configs())]))
