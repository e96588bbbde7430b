"""`mmgvt configs`, which prints the folder of the shipped configs, and their names."""

import argparse

from ..mm.config import SHIPPED, shipped_configs


def run(args: argparse.Namespace) -> None:
    print('\n  '.join([f'In {SHIPPED}:', *(str(path.relative_to(SHIPPED)) for path in shipped_configs())]))
